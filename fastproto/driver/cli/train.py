"""`fastproto train`."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

from fastproto.driver import recipes
from fastproto.driver.cli import options

SUMMARY = "train a few-shot method on episodes of the base classes"
EXAMPLE = "--data S3DIS --method warm --encoder-weights runs/encoder --output runs/warm"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_compute(parser, "bfloat16 if it learns on a GPU, else float32")
    options.add_run(parser)
    group = parser.add_argument_group("model")
    group.add_argument(
        "--method", choices=recipes.METHODS, metavar="NAME", help=f"{', '.join(recipes.METHODS)} (default: warm)"
    )
    group.add_argument("--encoder-weights", type=Path, required=True, metavar="RUN|FILE", help=options.WEIGHTS_HELP)
    options.add_model(group, recipes.TRAINING_CACHE_GB)
    group = parser.add_argument_group("episodes")
    options.add_benchmark(group, required=False)
    options.add_episodes(group, "1")
    group = parser.add_argument_group("recipe")
    group.add_argument(
        "--recipe",
        choices=recipes.RECIPES,
        help="sets the defaults below; warm doubles its steps above one shot "
        "(default: warm for warm, warm-qge and discriminant, coseg for coseg, else episodic)",
    )
    options.add_recipe(group, partial(options.defaults_of, recipes.RECIPES))


def run(**arguments: Any) -> None:
    from fastproto.driver.train import train

    train(**arguments)
