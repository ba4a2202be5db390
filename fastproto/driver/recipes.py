"""The published training recipes, and the other defaults that the command line shows."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

REPEATS = 100  # test episodes per combination of classes
PRETRAINING_EPOCHS = 100
PRETRAINING_BATCH = 16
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


RECIPES = {
    "warm": Recipe("adamw", 1e-4, None, 0.01, "tenths", 4000, train_encoder=False, augment=False),
    "episodic": Recipe("adam", 1e-3, 1e-4, 0.0, "halving", 40_000, train_encoder=True, augment=True),
}


def published_recipe(method: str, shots: int, name: str | None = None) -> Recipe:
    """Return the named recipe, or the one that the method was published with."""
    name = name or ("warm" if method.startswith(("warm", "fps")) else "episodic")
    recipe = RECIPES[name]
    return replace(recipe, steps=2 * recipe.steps) if name == "warm" and shots > 1 else recipe


def pretraining_recipe(steps_per_epoch: int) -> Recipe:
    steps = PRETRAINING_EPOCHS * steps_per_epoch
    return Recipe("adam", 1e-3, None, 1e-4, "halve-once", steps, train_encoder=True, augment=True)
