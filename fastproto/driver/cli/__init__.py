"""The command line.

A command is a module here with SUMMARY, EXAMPLE, `add_arguments` and `run`. It imports its work only when it runs, so
that help is instant.
"""

import argparse
import importlib
import sys
from collections.abc import Sequence
from typing import NoReturn

from fastproto import __version__

COMMANDS = ("demo", "segment", "prepare", "pretrain", "train", "evaluate", "study", "doctor")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}; see `{self.prog} --help`\n")


def build_parser() -> argparse.ArgumentParser:
    """Options that are not given stay out of the result, so that the commands' own defaults apply."""
    parser = _Parser(
        prog="fastproto", description="Few-shot 3D point cloud segmentation.", epilog="example: fastproto demo"
    )
    parser.add_argument("--version", action="version", version=f"fastproto {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    for name in COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        child = commands.add_parser(
            name,
            help=module.SUMMARY,
            description=f"{module.SUMMARY[0].upper()}{module.SUMMARY[1:]}.",
            epilog=f"example:\n  fastproto {name} {module.EXAMPLE}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        child.add_argument("--debug", action="store_true", help="show the traceback of an error")
        module.add_arguments(child)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(build_parser().parse_args(argv))
    command, debug = arguments.pop("command"), arguments.pop("debug", False)
    if "options" in arguments:
        arguments["options"] = dict(arguments["options"])
    try:
        importlib.import_module(f"{__name__}.{command}").run(**arguments)
    except KeyboardInterrupt:
        hint = "; add --resume to the same command to continue" if command.endswith("train") else ""
        hint = "; the same command continues" if command in ("prepare", "study") else hint
        print(f"fastproto {command}: interrupted{hint}", file=sys.stderr)
        return 130
    except (ValueError, OSError, RuntimeError, ImportError, MemoryError, OverflowError) as error:
        if debug:
            raise
        cause = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error)
        print(f"fastproto {command}: error: {' '.join(cause.split()) or type(error).__name__}", file=sys.stderr)
        return 1
    return 0
