"""The published recipes, and the other defaults that the command line shows. It imports no torch, for quick help."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

PRECISIONS = ("float32", "bfloat16")
PRETRAINING_EPOCHS = 100
UNCALIBRATED = 0.01  # the fraction of its run in which COSeg only gathers base prototypes: one epoch in 100
TRAINING_CACHE_GB = 2.0
EVALUATION_CACHE_GB = 0.5  # evaluation takes the classes in turn, so few blocks are in use at a time

# The factor on the rate at a fraction of the run, so that a schedule scales with the number of steps.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "tenths": lambda done: 0.1 ** ((done >= 0.6) + (done >= 0.8)),
    "halve-once": lambda done: 0.5 ** math.floor(2 * done),
    "halving": lambda done: 0.5 ** math.floor(8 * done),
    "waves": lambda done: (1 + math.cos(4 * math.pi * done)) / 2,
    "constant": lambda done: 1.0,
}


@dataclass(frozen=True)
class Recipe:
    optimiser: str  # "adam" or "adamw"
    rate: float
    encoder_rate: float | None  # of the pre-trained backbone; None means `rate`
    weight_decay: float
    schedule: str
    steps: int
    train_encoder: bool
    augment: bool
    batch_size: int = 1  # episodes or clouds in a step, over all processes
    block_factor: float = 1.0  # on the rate inside transformer blocks


RECIPES = {
    "warm": Recipe("adamw", 1e-4, None, 0.01, "tenths", 4000, train_encoder=False, augment=False),
    "episodic": Recipe("adam", 1e-3, 1e-4, 0.0, "halving", 40_000, train_encoder=True, augment=True),
    "coseg": Recipe("adamw", 5e-5, None, 0.01, "tenths", 10_000, train_encoder=True, augment=True, batch_size=4),
}

# Every method of the command line, with its recipe.
METHODS = {
    **dict.fromkeys(("warm", "discriminant", "warm-qge", "fps"), "warm"),
    **dict.fromkeys(("protonet", "protonet-qge", "attmpti", "attmpti-qge"), "episodic"),
    "coseg": "coseg",
}
DATASET_OPTIONS: dict[str, dict[str, Any]] = {"scannet": {"sigma": 5.0, "layers": 4}}


class EncoderDefaults(NamedTuple):
    protocol: str
    features: tuple[str, ...]  # the first is a frozen encoder's
    learning_features: str
    pretraining: Recipe  # its steps follow from the size of the data


ENCODERS = {
    "dgcnn": EncoderDefaults(
        "uniform",
        ("edges", "attention", "linear"),
        "attention",
        Recipe("adam", 1e-3, None, 1e-4, "halve-once", 0, True, True, batch_size=16),
    ),
    "stratified": EncoderDefaults(
        "corrected",
        ("upsampled", "coarse", "joined"),
        "upsampled",
        Recipe("adamw", 6e-3, None, 0.01, "tenths", 0, True, True, batch_size=8, block_factor=0.1),
    ),
}


def published_recipe(method: str, shots: int, name: str | None = None) -> Recipe:
    """Return the named recipe, or the one that the method was published with."""
    name = name or METHODS[method]
    recipe = RECIPES[name]
    return replace(recipe, steps=2 * recipe.steps) if name == "warm" and shots > 1 else recipe


def adjusted(recipe: Recipe, changes: Mapping[str, Any], processes: int, items: int | None = None) -> Recipe:
    """Return the recipe with the changes. Unless they say otherwise, it sees `items` episodes or clouds, by default as
    many as before, in batches that the processes can share evenly."""
    size = changes.get("batch_size", math.ceil(recipe.batch_size / processes) * processes)
    if size < processes:
        raise ValueError(f"--batch-size {size} counts over all processes, and cannot be shared by {processes}")
    steps = math.ceil((items or recipe.steps * recipe.batch_size) / size)
    return replace(recipe, **{"batch_size": size, "steps": steps, **changes})


def published_repeats(protocol: str, ways: int) -> int:
    """Return the number of test episodes for each combination of classes."""
    return 1000 if (protocol, ways) == ("corrected", 1) else 100
