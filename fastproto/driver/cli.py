"""The command line. A command imports its work only when it runs, so that help is instant."""

import argparse
import json
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from fastproto import __version__
from fastproto.data.datasets import DATASETS, POINTS, PROTOCOLS
from fastproto.driver import recipes

METHODS = ("warm", "warm-qge", "fps", "protonet", "protonet-qge", "attmpti", "attmpti-qge")
DEMO_FOLDER = Path("fastproto-demo")
DATA_HELP = "folder with scenes/data/*.npy or blocks_bs1_s1/data/*.npy"
WEIGHTS_HELP = "run folder or file, ours or published, to take the encoder from"
FROM_WEIGHTS = "(default: that of the weights)"

Options = argparse._ActionsContainer


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}; see `{self.prog} --help`\n")


def _at_least(least: float, kind: Callable[[str], float] = int) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"must be {least} or more, not {text}")
        return kind(text)

    return number


def _folder(text: str) -> Path:
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a folder")
    return Path(text)


def _option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text}")
    try:
        return name.replace("-", "_"), json.loads({"True": "true", "False": "false"}.get(value, value))
    except json.JSONDecodeError:
        return name.replace("-", "_"), value


def _add_benchmark(group: Options, *, required: bool) -> None:
    default = "" if required else FROM_WEIGHTS
    group.add_argument("--dataset", choices=DATASETS, required=required, help=f"whose classes the data has {default}")
    group.add_argument("--fold", type=int, choices=(0, 1), required=required, help=f"the test classes {default}")
    group.add_argument("--points", type=_at_least(64), metavar="N", help=f"points per cloud (default: {POINTS})")
    group.add_argument("--seed", type=_at_least(0), metavar="N", help="of all random choices (default: 0)")


def _add_episodes(group: Options, default: str) -> None:
    group.add_argument("--ways", type=_at_least(1), metavar="N", help=f"classes per episode (default: {default})")
    group.add_argument("--shots", type=_at_least(1), metavar="K", help=f"support clouds per class (default: {default})")
    group.add_argument(
        "--protocol", choices=PROTOCOLS, help=f"classic leaks labels through density (default: {PROTOCOLS[0]})"
    )


def _add_model(group: Options, cache_gb: float) -> None:
    group.add_argument(
        "--set",
        dest="options",
        action="append",
        type=_option,
        metavar="NAME=VALUE",
        help="an option of the method, such as tokens=50; repeatable",
    )
    group.add_argument(
        "--features",
        choices=("edges", "attention", "linear"),
        help="of the encoder (default: those of the weights; else edges if it is frozen, attention if it learns)",
    )
    group.add_argument(
        "--cache-gb", type=_at_least(0, float), metavar="GB", help=f"for frozen features (default: {cache_gb})"
    )


def _add_run(parser: Options) -> None:
    parser.add_argument("--data", type=_folder, required=True, help=DATA_HELP)
    parser.add_argument("--output", type=Path, required=True, metavar="RUN", help="folder for checkpoint and metrics")
    parser.add_argument("--resume", action="store_true", help="continue the run in --output, if there is one")


def _add_recipe(group: Options, default: Callable[[str], object]) -> None:
    number, switch = _at_least(0, float), argparse.BooleanOptionalAction
    flags: dict[str, tuple[str, dict[str, Any]]] = {
        "steps": ("the schedule scales with it", {"type": _at_least(1), "metavar": "N"}),
        "optimiser": ("", {"choices": ("adam", "adamw")}),
        "rate": ("learning rate", {"type": number, "metavar": "X"}),
        "weight_decay": ("", {"type": number, "metavar": "X"}),
        "schedule": ("of the rate", {"choices": recipes.SCHEDULES}),
        "augment": ("rotate and jitter the clouds", {"action": switch}),
        "train_encoder": ("let the encoder learn", {"action": switch}),
        "encoder_rate": ("learning rate of its backbone", {"type": number, "metavar": "X"}),
    }
    for name, (text, keywords) in flags.items():
        if (value := default(name)) is not None:
            group.add_argument(f"--{name.replace('_', '-')}", help=f"{text} (default: {value})".strip(), **keywords)


def _pretraining_default(name: str) -> object:
    shown = {"steps": f"{recipes.PRETRAINING_EPOCHS} epochs", "train_encoder": None}
    return shown.get(name, getattr(recipes.pretraining_recipe(1), name))


def _training_default(name: str) -> str:
    values = {key: getattr(recipe, name) for key, recipe in recipes.RECIPES.items()}
    return ", ".join(f"{key} {'as --rate' if value is None else value}" for key, value in values.items())


def build_parser() -> argparse.ArgumentParser:
    """Options that are not given stay out of the result, so that the commands' own defaults apply."""
    parser = _Parser(
        prog="fastproto", description="Few-shot 3D point cloud segmentation.", epilog="example: fastproto demo"
    )
    parser.add_argument("--version", action="version", version=f"fastproto {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, example: str, *, computes: bool = True) -> argparse.ArgumentParser:
        child = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            epilog=f"example:\n  fastproto {name} {example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        child.add_argument("--debug", action="store_true", help="show the traceback of an error")
        if computes:
            child.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
        return child

    demo = command("demo", "train and compare two methods on generated rooms", "--output my-demo")
    demo.add_argument("--output", type=Path, default=DEMO_FOLDER, metavar="DIR", help=f"(default: {DEMO_FOLDER})")

    example = "--data S3DIS --dataset s3dis --fold 0 --output runs/encoder"
    pretrain = command("pretrain", "train an encoder on a fold's base classes", example)
    _add_run(pretrain)
    pretrain.add_argument("--encoder", choices=("dgcnn",), help="(default: dgcnn)")
    _add_benchmark(pretrain.add_argument_group("data"), required=True)
    group = pretrain.add_argument_group("recipe")
    group.add_argument("--batch-size", type=_at_least(1), metavar="N", help=f"(default: {recipes.PRETRAINING_BATCH})")
    _add_recipe(group, _pretraining_default)

    example = "--data S3DIS --method warm --encoder-weights runs/encoder --output runs/warm"
    train = command("train", "train a few-shot method on episodes of the base classes", example)
    _add_run(train)
    group = train.add_argument_group("model")
    group.add_argument("--method", choices=METHODS, metavar="NAME", help=f"{', '.join(METHODS)} (default: warm)")
    group.add_argument("--encoder-weights", type=Path, required=True, metavar="RUN|FILE", help=WEIGHTS_HELP)
    _add_model(group, recipes.TRAINING_CACHE_GB)
    group = train.add_argument_group("episodes")
    _add_benchmark(group, required=False)
    _add_episodes(group, "1")
    group = train.add_argument_group("recipe")
    group.add_argument(
        "--recipe",
        choices=recipes.RECIPES,
        help="sets the defaults below; warm doubles its steps above one shot "
        "(default: warm for warm and warm-qge, else episodic)",
    )
    _add_recipe(group, _training_default)

    example = "--checkpoint runs/warm --data S3DIS --json warm.json"
    evaluate = command("evaluate", "score a method on classes that it was not trained on", example)
    evaluate.add_argument("--json", dest="json_file", type=Path, metavar="FILE", help="write the scores and settings")
    evaluate.add_argument(
        "--predictions", dest="predictions_file", type=Path, metavar="FILE.npz", help="write each episode's labels"
    )
    group = evaluate.add_argument_group("model: --checkpoint, or --method with --encoder-weights")
    group.add_argument("--checkpoint", type=Path, metavar="RUN|FILE", help="run folder or file, ours or published")
    group.add_argument("--method", choices=METHODS, metavar="NAME", help="one without weights: fps, protonet, attmpti")
    group.add_argument("--encoder-weights", type=Path, metavar="RUN|FILE", help=WEIGHTS_HELP)
    _add_model(group, recipes.EVALUATION_CACHE_GB)
    group = evaluate.add_argument_group("episodes: --data or --episodes")
    group.add_argument("--data", type=_folder, help=DATA_HELP)
    group.add_argument("--episodes", type=_folder, metavar="DIR", help="folder of AttMPTI's or QGE's .h5 episodes")
    _add_benchmark(group, required=False)
    _add_episodes(group, "the checkpoint's, else 1")
    group.add_argument(
        "--repeats", type=_at_least(1), metavar="N", help=f"episodes per class combination (default: {recipes.REPEATS})"
    )

    command("doctor", "show the back ends and check each against the reference", "", computes=False)
    return parser


def _run(command: str, arguments: dict[str, Any]) -> bool:
    if command == "doctor":
        from fastproto.driver import doctor

        return doctor.run()
    if command == "demo":
        from fastproto.driver.demo import demo

        demo(**arguments)
    elif command == "evaluate":
        from fastproto.driver.evaluate import evaluate, format_scores

        print(format_scores(evaluate(**arguments).report))
    else:
        from fastproto.driver.train import pretrain, train

        (pretrain if command == "pretrain" else train)(**arguments)
    return True


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(build_parser().parse_args(argv))
    command, debug = arguments.pop("command"), arguments.pop("debug", False)
    if "options" in arguments:
        arguments["options"] = dict(arguments["options"])
    try:
        return 0 if _run(command, arguments) else 1
    except KeyboardInterrupt:
        hint = "; add --resume to the same command to continue" if command.endswith("train") else ""
        print(f"fastproto {command}: interrupted{hint}", file=sys.stderr)
        return 130
    except (ValueError, OSError, RuntimeError, ImportError, MemoryError) as error:
        if debug:
            raise
        cause = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error)
        print(f"fastproto {command}: error: {' '.join(cause.split()) or type(error).__name__}", file=sys.stderr)
        return 1
