"""`fastproto evaluate`: the one evaluation loop, and its report."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastproto import __version__
from fastproto.data.blocks import Blocks
from fastproto.data.datasets import Dataset
from fastproto.data.episodes import EvaluationEpisodes, Sampler
from fastproto.data.loading import ahead
from fastproto.data.saved import SavedEpisodes
from fastproto.driver import distributed
from fastproto.driver.building import load_model
from fastproto.driver.checkpoints import read_weights
from fastproto.driver.features import FeatureCache
from fastproto.driver.files import atomic_write, require_writable
from fastproto.driver.machine import choose_precision, choose_workers
from fastproto.driver.metric import Tally
from fastproto.driver.models import NUMERICAL_ERRORS, EpisodeError, FewShot
from fastproto.driver.recipes import EVALUATION_CACHE_GB, published_repeats

Episodes = EvaluationEpisodes | SavedEpisodes


class Evaluation(NamedTuple):
    report: dict[str, Any]  # what --json holds
    predictions: dict[str, np.ndarray]  # by episode: 0 for background and n for way n; see `run_episodes`
    episodes: Episodes
    tally: Tally
    model: FewShot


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
    precision: str | None = None,
    workers: int | None = None,
    cache_gb: float = EVALUATION_CACHE_GB,
    cache: FeatureCache | None = None,
    blocks: Blocks | None = None,
    json_file: Path | None = None,
    predictions_file: Path | None = None,
    **sampling: Any,
) -> Evaluation:
    """Score a checkpoint, or a method without weights, on episodes drawn from `data` or saved in `episodes`.

    `sampling` is `repeats` and the keywords of `Sampler`. Ways and shots default to those of the checkpoint.
    Calls can share a `cache`, and the `blocks` of `data`.
    """
    source = checkpoint or encoder_weights
    if source is None or (any([method, encoder_weights]) if checkpoint else not method):
        raise ValueError("give either --checkpoint, or --method with --encoder-weights")
    target, weights = distributed.join(device), read_weights(source, dataset)
    workers = choose_workers(workers, target)
    distributed.from_main(lambda: require_writable(json_file, predictions_file, inputs=[weights.path]))
    benchmark, fold, seen = weights.benchmark(dataset, fold, data)
    cache = cache or FeatureCache(cache_gb)
    model = load_model(weights, method, options, features, dataset=benchmark.name, cache=cache).to(target)
    model.precision = choose_precision(precision, target, learning=False)
    report = model.settings | {"precision": model.precision, "dataset": benchmark.name}

    tests: Episodes
    if data and not episodes:
        weights.refuse_seen(benchmark.names(benchmark.test_classes(fold)), seen)
        repeats = sampling.pop("repeats", None)
        trained_as: dict[str, Any] = {"ways": weights.ways, "shots": weights.shots} if checkpoint else {}
        sampling.setdefault("protocol", weights.protocol)
        sampler = Sampler(blocks or Blocks(data, benchmark), **trained_as | sampling)
        tests = EvaluationEpisodes(sampler, fold, repeats or published_repeats(sampler.protocol.name, sampler.ways))
        report |= sampler.settings() | {"leak": sampler.protocol.name == "classic", "fold": fold}
        report["left_out"] = benchmark.names(
            index for index in benchmark.test_classes(fold) if index not in tests.classes
        )
    elif episodes and not data:
        tests = SavedEpisodes(episodes, benchmark, workers)
        weights.refuse_seen(benchmark.names(tests.classes), seen)
        weights.notes += [f"--{name} has no effect on saved episodes" for name in sampling]
        report |= {"protocol": "from file", "leak": tests.leaking, "fold": None, "left_out": []}
        report |= {"ways": tests.ways, "shots": tests.shots, "points": tests.points, "seed": None}
    else:
        raise ValueError("give either --data or --episodes")

    weights.notes += [f"--set makes {name} {value}" for name, value in options.items()]
    for note in weights.notes:
        distributed.say(f"note: {note}")
    tally, predictions = run_episodes(model, tests, benchmark, workers)
    mean, each = tally.scores()
    report |= {"episodes": len(tests), "miou": mean.iou, "interval": mean.interval}
    report["classes"] = {benchmark.class_names[index]: score._asdict() for index, score in each.items()}
    report |= {"weights": str(weights.path), "notes": weights.notes, "version": __version__}

    if json_file and distributed.is_main():
        with atomic_write(json_file) as file:
            file.write(f"{json.dumps(report, indent=2)}\n".encode())
    if predictions_file and distributed.is_main():
        with atomic_write(predictions_file) as file:
            np.savez_compressed(file, allow_pickle=False, **predictions)
    return Evaluation(report, predictions, tests, tally, model)


def run_episodes(
    model: FewShot, episodes: Episodes, dataset: Dataset, workers: int = 0
) -> tuple[Tally, dict[str, np.ndarray]]:
    """Return the counts and the predictions of all episodes, which the processes share out.

    A prediction is (ways, points), or, where queries can differ in size, their labels one after another.
    """
    model.eval()
    tally, results, numbers = Tally(episodes.classes), [], distributed.share(len(episodes))
    for episode in distributed.progress(
        ahead(episodes.__getitem__, numbers, workers), "evaluating", len(numbers), "episode"
    ):
        try:
            predicted = model.predict(episode).astype(np.min_scalar_type(-len(episode.classes) - 1))
        except NUMERICAL_ERRORS as error:
            raise EpisodeError(f"evaluation stopped at {episode.describe(dataset)}: {error}") from error
        counts = tally.count(episode.classes, predicted, np.concatenate([cloud.labels for cloud in episode.query]))
        if not episodes.ragged:
            predicted = predicted.reshape(len(episode.query), -1)
        results.append((episode.name, predicted, episode.classes, counts))
    predictions = {}
    for name, predicted, classes, counts in distributed.gather(results):
        predictions[name] = predicted
        tally.record(classes, counts)
    return tally, predictions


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
    if missing := first["left_out"]:
        lines.append(
            f"This mIoU covers {len(first['classes'])} of the fold's {len(first['classes']) + len(missing)} classes "
            f"and is no benchmark score: the data has too few blocks of {', '.join(missing)}."
        )
    if first["leak"]:
        lines.append("These episodes show the foreground leak: point density gives labels away, which inflates scores.")
    return "\n".join(lines)
