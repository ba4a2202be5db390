"""`fastproto evaluate`."""

import argparse
from pathlib import Path
from typing import Any

from fastproto.driver import recipes
from fastproto.driver.cli import options

SUMMARY = "score a method on classes that it was not trained on"
EXAMPLE = "--checkpoint runs/warm --data S3DIS --json warm.json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_compute(parser, "float32")
    parser.add_argument("--json", dest="json_file", type=Path, metavar="FILE", help="write the scores and settings")
    parser.add_argument(
        "--predictions", dest="predictions_file", type=Path, metavar="FILE.npz", help="write each episode's labels"
    )
    group = parser.add_argument_group("model: --checkpoint, or --method with --encoder-weights")
    group.add_argument("--checkpoint", type=Path, metavar="RUN|FILE", help="run folder or file, ours or published")
    group.add_argument(
        "--method", choices=recipes.METHODS, metavar="NAME", help="one without weights: fps, protonet, attmpti"
    )
    group.add_argument("--encoder-weights", type=Path, metavar="RUN|FILE", help=options.WEIGHTS_HELP)
    options.add_model(group, recipes.EVALUATION_CACHE_GB)
    group = parser.add_argument_group("episodes: --data or --episodes")
    group.add_argument("--data", type=options.folder, help=options.DATA_HELP)
    group.add_argument(
        "--episodes",
        type=options.folder,
        metavar="DIR",
        help="folder of AttMPTI's or QGE's .h5, or COSeg's .pt episodes",
    )
    options.add_benchmark(group, required=False)
    options.add_episodes(group, "the checkpoint's, else 1")
    options.add_repeats(group)


def run(**arguments: Any) -> None:
    from fastproto.driver.distributed import say
    from fastproto.driver.evaluate import evaluate, format_scores

    say(format_scores(evaluate(**arguments).report))
