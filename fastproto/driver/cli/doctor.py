"""`fastproto doctor`."""

import argparse

SUMMARY = "show the back ends and check each against the reference"
EXAMPLE = ""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run() -> None:
    from fastproto.driver.doctor import doctor

    doctor()
