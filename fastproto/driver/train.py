"""`fastproto pretrain` and `fastproto train`: each sets up a model and its batches for the one loop."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastproto.data.blocks import Blocks
from fastproto.data.datasets import DATASETS, POINTS, PROTOCOLS
from fastproto.data.episodes import PretrainingBatches, Sampler, TrainingEpisodes
from fastproto.driver.checkpoints import read_weights
from fastproto.driver.loop import fit, require_run_folder, seed_torch
from fastproto.driver.models import FewShot, Pretraining, choose_device, load_encoder, method_options
from fastproto.driver.recipes import PRETRAINING_BATCH, TRAINING_CACHE_GB, pretraining_recipe, published_recipe
from fastproto.methods import build_method


def pretrain(
    data: Path,
    output: Path,
    *,
    dataset: str,
    fold: int,
    encoder: str = "dgcnn",
    batch_size: int = PRETRAINING_BATCH,
    augment: bool = True,
    points: int = POINTS,
    seed: int = 0,
    device: str | None = None,
    resume: bool = False,
    **changes: Any,
) -> None:
    """Train an encoder to segment the fold's base classes. `changes` replace fields of the published `Recipe`."""
    require_run_folder(output, resume=resume)
    target, benchmark = choose_device(device), DATASETS[dataset]
    base_classes = benchmark.names(benchmark.base_classes(fold))
    blocks = Blocks(data, benchmark)
    batches = PretrainingBatches(blocks, fold, size=batch_size, points=points, seed=seed, augment=augment)
    recipe = replace(pretraining_recipe(batches.steps_per_epoch), augment=augment, **changes)

    settings = {"encoder": encoder, "dataset": dataset, "fold": fold, "base_classes": base_classes}
    settings |= {"data": blocks.fingerprint(), "batch_size": batch_size, "points": points, "seed": seed}
    print(f"pre-training {encoder} on {', '.join(base_classes)}: {recipe.steps} steps of {batch_size}, on {target}")
    seed_torch(seed)
    fit(Pretraining(len(base_classes) + 1).to(target), batches, recipe, settings, output, resume=resume)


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
    protocol: str = PROTOCOLS[0],
    points: int = POINTS,
    recipe: str | None = None,
    seed: int = 0,
    device: str | None = None,
    cache_gb: float = TRAINING_CACHE_GB,
    resume: bool = False,
    **changes: Any,
) -> None:
    """Train a method on episodes of the fold's base classes. `changes` replace fields of the published `Recipe`."""
    require_run_folder(output, resume=resume)
    target, plan = choose_device(device), replace(published_recipe(method, shots, recipe), **changes)
    weights = read_weights(encoder_weights, dataset)
    benchmark, fold, seen = weights.benchmark(dataset, fold)
    weights.refuse_seen(benchmark.names(benchmark.test_classes(fold)), seen)
    base_classes = benchmark.names(benchmark.base_classes(fold))

    seed_torch(seed)
    options = method_options(method, benchmark, options)
    encoder, features = load_encoder(weights, features, learning=plan.train_encoder)
    head = build_method(method, encoder.dim, **options)
    model = FewShot(encoder, head, frozen=not plan.train_encoder, cache_gb=cache_gb).to(target)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError(f"{method} has nothing to learn on a frozen encoder; use `evaluate --method {method}`")

    blocks = Blocks(data, benchmark)
    sampling: dict[str, Any] = {"ways": ways, "shots": shots, "protocol": protocol, "points": points, "seed": seed}
    episodes = TrainingEpisodes(Sampler(blocks, **sampling, augment=plan.augment, fixed=model.frozen), fold)
    settings = {"method": method, "options": options, "encoder": "dgcnn", "features": features, **sampling}
    settings |= {"dataset": benchmark.name, "fold": fold, "base_classes": list(dict.fromkeys(base_classes + seen))}
    settings |= {"data": blocks.fingerprint(), "encoder_weights": weights.digest()}

    for note in weights.notes:
        print(f"note: {note}")
    print(
        f"training {method} on {', '.join(base_classes)}: {plan.steps} episodes, {ways}-way {shots}-shot, "
        f"protocol {protocol}, {'frozen' if model.frozen else 'learning'} {features} features, on {target}"
    )
    fit(model, episodes, plan, settings, output, resume=resume)
