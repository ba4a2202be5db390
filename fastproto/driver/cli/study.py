"""`fastproto study`."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

from fastproto.driver import recipes
from fastproto.driver.cli import options
from fastproto.driver.studies.catalogue import STARTS, STUDIES

SUMMARY = "check a claim of the papers, and write its table and figure"
EXAMPLE = "alignment --data S3DIS --encoder-weights runs/encoder --output studies"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", choices=STUDIES, metavar="STUDY", help="one of those below")
    parser.add_argument_group("studies", "\n".join(f"{name:<16}{study.summary}" for name, study in STUDIES.items()))
    options.add_compute(parser, "bfloat16 if it learns on a GPU, else float32")
    parser.add_argument("--data", type=options.folder, required=True, help=options.DATA_HELP)
    parser.add_argument(
        "--output", type=Path, required=True, metavar="DIR", help="for tables, figures and runs; studies can share it"
    )
    group = parser.add_argument_group("models")
    group.add_argument(
        "--encoder-weights", type=Path, nargs="+", required=True, metavar="RUN|FILE", help="one for each fold"
    )
    group.add_argument(
        "--methods", choices=recipes.METHODS, nargs="+", metavar="NAME", help="only these (default: all of the study's)"
    )
    group.add_argument("--starts", type=options.at_least(1), metavar="N", help=f"of fps-start (default: {STARTS})")
    options.add_model(group, recipes.TRAINING_CACHE_GB)
    group = parser.add_argument_group("episodes")
    options.add_benchmark(group, required=False)
    options.add_episodes(group, "the study's; several can be given", nargs="+")
    options.add_repeats(group)
    group = parser.add_argument_group("recipe")
    group.add_argument(
        "--train-once", action="store_true", help="train at the first ways and shots only (default: at each)"
    )
    group.add_argument("--recipe", choices=recipes.RECIPES, help="for all methods (default: each one's own)")
    options.add_recipe(group, partial(options.defaults_of, recipes.RECIPES))


def run(**arguments: Any) -> None:
    from fastproto.driver.studies.study import study

    study(**arguments)
