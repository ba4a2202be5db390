"""`fastproto evaluate`: the one evaluation loop, and its report."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from fastproto import __version__
from fastproto.data.blocks import Blocks
from fastproto.data.datasets import Dataset
from fastproto.data.episodes import EvaluationEpisodes, Sampler
from fastproto.data.saved import SavedEpisodes
from fastproto.driver.checkpoints import Weights, read_weights
from fastproto.driver.files import atomic_write, require_writable
from fastproto.driver.metric import Tally
from fastproto.driver.models import (
    NUMERICAL_ERRORS,
    EpisodeError,
    FewShot,
    choose_device,
    load_encoder,
    load_state,
    method_options,
)
from fastproto.driver.recipes import EVALUATION_CACHE_GB, REPEATS
from fastproto.methods import build_method

Episodes = EvaluationEpisodes | SavedEpisodes


class Evaluation(NamedTuple):
    report: dict[str, Any]  # what --json holds
    predictions: dict[str, np.ndarray]  # by episode: (ways, points), 0 for background and n for way n
    episodes: Episodes


def evaluate(
    *,
    checkpoint: Path | None = None,
    method: str | None = None,
    encoder_weights: Path | None = None,
    options: Mapping[str, Any] = {},
    features: str | None = None,
    data: Path | None = None,
    episodes: Path | None = None,
    dataset: str | None = None,
    fold: int | None = None,
    device: str | None = None,
    cache_gb: float = EVALUATION_CACHE_GB,
    json_file: Path | None = None,
    predictions_file: Path | None = None,
    **sampling: Any,
) -> Evaluation:
    """Score a checkpoint, or a method without weights, on episodes drawn from `data` or saved in `episodes`.

    `sampling` is `repeats` and the keywords of `Sampler`. Ways and shots default to those of the checkpoint.
    """
    source = checkpoint or encoder_weights
    if source is None or (any([method, encoder_weights]) if checkpoint else not method):
        raise ValueError("give either --checkpoint, or --method with --encoder-weights")
    target, weights = choose_device(device), read_weights(source, dataset)
    outputs = [path for path in (json_file, predictions_file) if path]
    for index, path in enumerate(outputs):
        require_writable(path, weights.path, *outputs[:index])
    benchmark, fold, seen = weights.benchmark(dataset, fold)
    model, report = _load_model(weights, benchmark, method, options, features, cache_gb)

    tests: Episodes
    if data and not episodes:
        weights.refuse_seen(benchmark.names(benchmark.test_classes(fold)), seen)
        repeats = sampling.pop("repeats", REPEATS)
        trained_as: dict[str, Any] = {"ways": weights.ways, "shots": weights.shots} if checkpoint else {}
        sampler = Sampler(Blocks(data, benchmark), **trained_as | sampling)
        tests = EvaluationEpisodes(sampler, fold, repeats)
        report |= {"protocol": sampler.protocol, "leak": sampler.protocol == "classic", "fold": fold}
        report |= {"ways": sampler.ways, "shots": sampler.shots, "points": sampler.points, "seed": sampler.seed}
    elif episodes and not data:
        tests = SavedEpisodes(episodes, benchmark)
        weights.refuse_seen(benchmark.names(tests.classes), seen)
        weights.notes += [f"--{name} has no effect on saved episodes" for name in sampling]
        report |= {"protocol": "from file", "leak": tests.leaking, "fold": None}
        report |= {"ways": tests.ways, "shots": tests.shots, "points": tests.points, "seed": None}
    else:
        raise ValueError("give either --data or --episodes")

    weights.notes += [f"--set makes {name} {value}" for name, value in options.items()]
    for note in weights.notes:
        print(f"note: {note}")
    tally, predictions = run_episodes(model.to(target), tests, benchmark)
    mean, each = tally.scores()
    report |= {"dataset": benchmark.name, "episodes": len(tests), "miou": mean.iou, "interval": mean.interval}
    report["classes"] = {benchmark.class_names[index]: score._asdict() for index, score in each.items()}
    report |= {"weights": str(weights.path), "notes": weights.notes, "version": __version__}

    if json_file:
        with atomic_write(json_file) as file:
            file.write(f"{json.dumps(report, indent=2)}\n".encode())
    if predictions_file:
        with atomic_write(predictions_file) as file:
            np.savez_compressed(file, allow_pickle=False, **predictions)
    return Evaluation(report, predictions, tests)


def run_episodes(model: FewShot, episodes: Episodes, dataset: Dataset) -> tuple[Tally, dict[str, np.ndarray]]:
    model.eval()
    tally, predictions = Tally(episodes.classes), {}
    for episode in tqdm(episodes, "evaluating", unit="episode", leave=False, disable=None):
        try:
            predicted = model.predict(episode)
        except NUMERICAL_ERRORS as error:
            raise EpisodeError(f"evaluation stopped at {episode.describe(dataset)}: {error}") from error
        tally.add(episode.classes, predicted, np.concatenate([cloud.labels for cloud in episode.query]))
        predictions[episode.name] = predicted.astype(np.int8).reshape(len(episode.query), -1)
    return tally, predictions


def _load_model(
    weights: Weights,
    dataset: Dataset,
    method: str | None,
    options: Mapping[str, Any],
    features: str | None,
    cache_gb: float,
) -> tuple[FewShot, dict[str, Any]]:
    """Return the file's own method, or the named one on the file's encoder, and a description of it."""
    state = None
    if method is None:
        if weights.method is None:
            raise ValueError(f"{weights.path} holds only an encoder; give it as --encoder-weights, with a --method")
        if features not in (None, weights.features):
            raise ValueError(f"{weights.path} was trained on {weights.features} features, not {features}")
        method, state, options = weights.method, weights.method_state, {**weights.options, **options}
    options = method_options(method, dataset, options)
    encoder, features = load_encoder(weights, features, learning=False)
    head = build_method(method, encoder.dim, **options)
    if state is not None:
        load_state(head, state, weights.path)
    elif head.state_dict():
        raise ValueError(f"{method} has weights of its own; train it, and give the run as --checkpoint")
    model = FewShot(encoder, head, frozen=True, cache_gb=cache_gb)
    return model, {"method": method, "options": options, "features": features}


def format_scores(*reports: Mapping[str, Any]) -> str:
    """Return a table with a column for each report. They must be of the same episodes."""

    def row(name: str, scores: list[tuple[float, Any]]) -> str:
        cells = [f"{iou:6.2f}" + (" ({:.1f} to {:.1f})".format(*bounds) if bounds else "") for iou, bounds in scores]
        return f"{name:<16}" + "".join(f"{cell:<26}" for cell in cells).rstrip()

    first = reports[0]
    lines = [f"{'IoU % (95 % CI)':<17}" + "".join(f"{report['method']:<26}" for report in reports).rstrip()]
    lines += [row(name, [tuple(report["classes"][name].values()) for report in reports]) for name in first["classes"]]
    lines.append(row("mIoU", [(report["miou"], report["interval"]) for report in reports]))
    fold = "" if first["fold"] is None else f" fold {first['fold']}"
    episodes = "{ways}-way {shots}-shot, {episodes} episodes, {points} points, protocol {protocol}".format_map(first)
    lines.append(f"{first['dataset']}{fold} classes, {episodes}")
    if first["leak"]:
        lines.append("These episodes show the foreground leak: point density gives labels away, which inflates scores.")
    return "\n".join(lines)
