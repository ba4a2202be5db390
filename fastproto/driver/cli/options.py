"""Options that several commands share."""

import argparse
import json
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastproto.data.datasets import DATASETS, PROTOCOLS, SCANS
from fastproto.driver import recipes

DATA_HELP = "folder with scenes/data/*.npy or blocks_bs1_s1/data/*.npy"
WEIGHTS_HELP = "run folder or file, ours or published, to take the encoder from"
FROM_WEIGHTS = "(default: that of the weights)"

Options = argparse._ActionsContainer


def at_least(least: float, kind: Callable[[str], float] = int, below: float = math.inf) -> Callable[[str], float]:
    def number(text: str) -> float:
        with suppress(ValueError):
            if least <= kind(text) < below:
                return kind(text)
        bounds = f"{least} or more" + (f" and below {below}" if below < math.inf else "")
        raise argparse.ArgumentTypeError(f"must be a {'whole ' * (kind is int)}number, {bounds}, not {text}")

    return number


def folder(text: str) -> Path:
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a folder")
    return Path(text)


def option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text}")
    try:
        return name.replace("-", "_"), json.loads({"True": "true", "False": "false"}.get(value, value))
    except json.JSONDecodeError:
        return name.replace("-", "_"), value


def name_list(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def label_list(text: str) -> list[int]:
    try:
        return [int(name) for name in name_list(text)]
    except ValueError:
        raise argparse.ArgumentTypeError(f"labels are whole numbers, not {text}") from None


def class_names(text: str) -> dict[int, str]:
    classes, label = {}, -1
    for entry in name_list(text):
        number, _, name = entry.rpartition("=")
        label = label_list(number)[0] if number else label + 1
        if label in classes or not name:
            raise argparse.ArgumentTypeError(f"the label {label} needs exactly one name")
        classes[label] = name.strip()
    return classes


def add_benchmark(group: Options, *, required: bool) -> None:
    """`required` is for a command that has no weights to take the fold from."""
    source = "what --data was prepared as" + ("" if required else ", else that of the weights")
    group.add_argument("--dataset", choices=[*DATASETS, SCANS], help=f"whose classes the data has (default: {source})")
    group.add_argument(
        "--fold",
        type=at_least(0),
        required=required,
        metavar="N",
        help=f"the test classes; the benchmarks have 0 and 1 {'' if required else FROM_WEIGHTS}",
    )
    points = f"{PROTOCOLS['uniform']}; at most {PROTOCOLS['corrected']} when corrected"
    group.add_argument("--points", type=at_least(64), metavar="N", help=f"points per cloud (default: {points})")
    group.add_argument("--seed", type=at_least(0), metavar="N", help="of all random choices (default: 0)")


def add_episodes(group: Options, default: str, **keywords: Any) -> None:
    for name, letter, text in (("ways", "N", "classes per episode"), ("shots", "K", "support clouds per class")):
        group.add_argument(
            f"--{name}", type=at_least(1), metavar=letter, help=f"{text} (default: {default})", **keywords
        )
    group.add_argument(
        "--protocol",
        choices=PROTOCOLS,
        help="classic leaks labels through density (default: uniform with DGCNN, else corrected)",
    )


def add_repeats(group: Options) -> None:
    text = "test episodes per class combination (default: 100; 1000 for one way when corrected)"
    group.add_argument("--repeats", type=at_least(1, below=2**31), metavar="N", help=text)


def add_model(group: Options, cache_gb: float) -> None:
    group.add_argument(
        "--set",
        dest="options",
        action="append",
        type=option,
        metavar="NAME=VALUE",
        help="an option of the method, such as tokens=50; repeatable",
    )
    offered = "; ".join(f"of {kind}: {', '.join(own.features)}" for kind, own in recipes.ENCODERS.items())
    group.add_argument(
        "--features",
        choices=[name for own in recipes.ENCODERS.values() for name in own.features],
        metavar="NAME",
        help=f"{offered} (default: those of the weights, else the first; attention for a DGCNN that learns)",
    )
    group.add_argument(
        "--cache-gb", type=at_least(0, float), metavar="GB", help=f"for frozen features (default: {cache_gb})"
    )


def add_run(parser: Options) -> None:
    parser.add_argument("--data", type=folder, required=True, help=DATA_HELP)
    parser.add_argument("--output", type=Path, required=True, metavar="RUN", help="folder for checkpoint and metrics")
    parser.add_argument("--resume", action="store_true", help="continue the run in --output, if there is one")


def add_recipe(group: Options, default: Callable[[str], object]) -> None:
    number, switch = at_least(0, float), argparse.BooleanOptionalAction
    flags: dict[str, tuple[str, dict[str, Any]]] = {
        "steps": ("the schedule scales with it", {"type": at_least(1), "metavar": "N"}),
        "batch_size": ("in a step, over all processes", {"type": at_least(1), "metavar": "N"}),
        "optimiser": ("", {"choices": ("adam", "adamw")}),
        "rate": ("learning rate", {"type": number, "metavar": "X"}),
        "block_factor": ("on the rate inside transformer blocks", {"type": number, "metavar": "X"}),
        "weight_decay": ("", {"type": number, "metavar": "X"}),
        "schedule": ("of the rate", {"choices": recipes.SCHEDULES}),
        "augment": ("rotate and jitter the clouds", {"action": switch}),
        "train_encoder": ("let the encoder learn", {"action": switch}),
        "encoder_rate": ("learning rate of its backbone", {"type": number, "metavar": "X"}),
    }
    for name, (text, keywords) in flags.items():
        if (value := default(name)) is not None:
            group.add_argument(f"--{name.replace('_', '-')}", help=f"{text} (default: {value})".strip(), **keywords)


def add_compute(parser: Options, precision: str) -> None:
    add_device(parser)
    parser.add_argument("--precision", choices=recipes.PRECISIONS, help=f"of the encoder (default: {precision})")
    parser.add_argument(
        "--workers", type=at_least(0), metavar="N", help="threads that load ahead (default: up to 8 for a GPU, else 0)"
    )


def defaults_of(table: Mapping[str, recipes.Recipe], name: str) -> str:
    """Return a field of each recipe, for help."""
    values = {key: getattr(recipe, name) for key, recipe in table.items()}
    return ", ".join(f"{key} {'as --rate' if value is None else value}" for key, value in values.items())


def add_device(parser: Options) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
