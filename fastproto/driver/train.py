"""`fastproto pretrain` and `fastproto train`: each sets up a model and its batches for the one loop."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fastproto.data.blocks import Blocks
from fastproto.data.description import find_dataset
from fastproto.data.episodes import PretrainingClouds, Sampler, TrainingEpisodes
from fastproto.data.protocols import Protocol
from fastproto.driver import distributed
from fastproto.driver.building import build_model
from fastproto.driver.checkpoints import read_weights
from fastproto.driver.features import FeatureCache
from fastproto.driver.loop import fit, seed_torch
from fastproto.driver.machine import choose_precision, choose_workers
from fastproto.driver.models import COSegFewShot, Pretraining
from fastproto.driver.recipes import ENCODERS, PRETRAINING_EPOCHS, TRAINING_CACHE_GB, adjusted, published_recipe
from fastproto.driver.runs import require_run_folder
from fastproto.methods import default_options


def pretrain(
    data: Path,
    output: Path,
    *,
    fold: int,
    dataset: str | None = None,
    encoder: str = "dgcnn",
    points: int | None = None,
    seed: int = 0,
    device: str | None = None,
    precision: str | None = None,
    workers: int | None = None,
    resume: bool = False,
    **changes: Any,
) -> None:
    """Train an encoder to segment the fold's base classes. `changes` replace fields of the published `Recipe`."""
    target = distributed.join(device)
    distributed.from_main(lambda: require_run_folder(output, resume=resume))
    if (benchmark := find_dataset(dataset, data)) is None:
        raise ValueError(f"{data} does not say whose classes it has; give --dataset")
    base_classes = benchmark.names(benchmark.base_classes(fold))
    defaults = ENCODERS[encoder]
    augment = changes.get("augment", defaults.pretraining.augment)
    protocol = Protocol.of(defaults.protocol, points, augment=augment, dataset=benchmark.name)
    clouds = PretrainingClouds(Blocks(data, benchmark), fold, protocol, seed)
    recipe = adjusted(defaults.pretraining, changes, distributed.processes(), PRETRAINING_EPOCHS * clouds.epoch)

    seed_torch(seed)
    model = Pretraining(encoder, len(base_classes) + 1).to(target)
    model.precision = choose_precision(precision, target, learning=True)
    settings = {"encoder": encoder, "dataset": benchmark.name, "fold": fold, "base_classes": base_classes}
    settings |= _identity(clouds.blocks) | {"points": protocol.points, "seed": seed}
    distributed.say(
        f"pre-training {encoder} on {', '.join(base_classes)}: {recipe.steps} steps of {recipe.batch_size} "
        f"out of {clouds.epoch} blocks, {_place(target, model.precision)}"
    )
    fit(model, clouds, recipe, settings, output, resume=resume, workers=choose_workers(workers, target))


def train(
    data: Path,
    output: Path,
    *,
    encoder_weights: Path,
    method: str = "warm",
    options: Mapping[str, Any] = {},
    features: str | None = None,
    dataset: str | None = None,
    fold: int | None = None,
    ways: int = 1,
    shots: int = 1,
    protocol: str | None = None,
    points: int | None = None,
    recipe: str | None = None,
    seed: int = 0,
    device: str | None = None,
    precision: str | None = None,
    workers: int | None = None,
    cache_gb: float = TRAINING_CACHE_GB,
    cache: FeatureCache | None = None,
    blocks: Blocks | None = None,
    resume: bool = False,
    **changes: Any,
) -> None:
    """Train a method on episodes of the fold's base classes. `changes` replace fields of the published `Recipe`.

    Calls can share a `cache`, and the `blocks` of `data`.
    """
    target = distributed.join(device)
    distributed.from_main(lambda: require_run_folder(output, resume=resume))
    plan = adjusted(published_recipe(method, shots, recipe), changes, distributed.processes())
    weights = read_weights(encoder_weights, dataset)
    benchmark, fold, seen = weights.benchmark(dataset, fold, data)
    weights.refuse_seen(benchmark.names(benchmark.test_classes(fold)), seen)
    base_classes = benchmark.names(benchmark.base_classes(fold))

    seed_torch(seed)
    frozen, cache = not plan.train_encoder, cache or FeatureCache(cache_gb)
    counts = {"base_classes": len(base_classes), "ways": ways}
    options = {**options, **{name: count for name, count in counts.items() if name in default_options(method)}}
    model = build_model(weights, method, options, features, dataset=benchmark.name, frozen=frozen, cache=cache)
    if isinstance(model, COSegFewShot):
        model.take_classifier(weights, same_classes=seen == base_classes)
    model.to(target).precision = choose_precision(precision, target, learning=not frozen)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError(f"{method} has nothing to learn on a frozen encoder; use `evaluate --method {method}`")

    blocks, protocol = blocks or Blocks(data, benchmark), protocol or weights.protocol
    sampling: dict[str, Any] = {"ways": ways, "shots": shots, "protocol": protocol, "points": points, "seed": seed}
    episodes = TrainingEpisodes(Sampler(blocks, **sampling, augment=plan.augment, fixed=frozen), fold)
    settings = model.settings | episodes.sampler.settings()
    settings |= {"dataset": benchmark.name, "fold": fold, "base_classes": list(dict.fromkeys(base_classes + seen))}
    settings |= _identity(blocks) | {"encoder_weights": weights.digest()}

    drawn = benchmark.names(episodes.classes)
    if scarce := [name for name in base_classes if name not in drawn]:
        weights.notes.append(f"{data} has too few blocks for episodes of {', '.join(scarce)}")
    for note in weights.notes:
        distributed.say(f"note: {note}")
    distributed.say(
        f"training {method} on {', '.join(drawn)}: {plan.steps * plan.batch_size} episodes, {ways}-way {shots}-shot, "
        f"protocol {protocol}, {'frozen' if frozen else 'learning'} {settings['features']} features, "
        f"{_place(target, model.precision)}"
    )
    fit(model, episodes, plan, settings, output, resume=resume, workers=choose_workers(workers, target))


def _identity(blocks: Blocks) -> dict[str, Any]:
    return {"data": blocks.fingerprint(), "data_checksum": blocks.checksum()}


def _place(device: object, precision: str) -> str:
    others = distributed.processes() - 1
    return f"in {precision} on {device}" + (f" and {others} more" if others else "")
