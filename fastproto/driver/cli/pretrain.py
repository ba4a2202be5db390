"""`fastproto pretrain`."""

import argparse
from typing import Any

from fastproto.driver import recipes
from fastproto.driver.cli import options

SUMMARY = "train an encoder on a fold's base classes"
EXAMPLE = "--data S3DIS --dataset s3dis --fold 0 --output runs/encoder"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_compute(parser, "bfloat16 on a GPU, else float32")
    options.add_run(parser)
    parser.add_argument("--encoder", choices=recipes.ENCODERS, help="(default: dgcnn)")
    options.add_benchmark(parser.add_argument_group("data"), required=True)
    group = parser.add_argument_group("recipe")
    options.add_recipe(group, _default)


def run(**arguments: Any) -> None:
    from fastproto.driver.train import pretrain

    pretrain(**arguments)


def _default(name: str) -> object:
    shown = {"steps": f"{recipes.PRETRAINING_EPOCHS} epochs", "train_encoder": None, "encoder_rate": None}
    table = {kind: own.pretraining for kind, own in recipes.ENCODERS.items()}
    return shown.get(name, options.defaults_of(table, name))
