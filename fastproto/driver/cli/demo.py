"""`fastproto demo`."""

import argparse
from pathlib import Path
from typing import Any

from fastproto.driver.cli import options

SUMMARY = "train and compare two methods on generated rooms"
EXAMPLE = "--output my-demo"
FOLDER = Path("fastproto-demo")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_device(parser)
    parser.add_argument("--output", type=Path, default=FOLDER, metavar="DIR", help=f"(default: {FOLDER})")


def run(**arguments: Any) -> None:
    from fastproto.driver.demo import demo

    demo(**arguments)
