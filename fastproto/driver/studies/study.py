"""Run a study's trials, and write its table and figure."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from itertools import product
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

from fastproto.checks import check_choice
from fastproto.data.blocks import Blocks
from fastproto.driver import distributed
from fastproto.driver.checkpoints import read_weights
from fastproto.driver.features import FeatureCache
from fastproto.driver.files import atomic_write, require_writable
from fastproto.driver.recipes import TRAINING_CACHE_GB, Recipe
from fastproto.driver.studies import plots
from fastproto.driver.studies.catalogue import STARTS, STUDIES, Study
from fastproto.driver.studies.tables import Results, csv_table, markdown_table
from fastproto.driver.studies.trials import Bench, Task, Trial
from fastproto.methods import default_options


def study(
    name: str,
    data: Path,
    output: Path,
    *,
    encoder_weights: Sequence[Path],
    methods: Sequence[str] | None = None,
    starts: int = STARTS,
    options: Mapping[str, Any] = {},
    dataset: str | None = None,
    fold: int | None = None,
    ways: Sequence[int] | None = None,
    shots: Sequence[int] | None = None,
    train_once: bool = False,
    repeats: int | None = None,
    recipe: str | None = None,
    device: str | None = None,
    workers: int | None = None,
    cache_gb: float = TRAINING_CACHE_GB,
    **inputs: Any,
) -> Results:
    """Run the named study on each encoder's fold. Finished and unfinished trials in `output` are taken up again.

    `inputs` are fields of `Recipe`, and keywords that `train` and `evaluate` share.
    """
    check_choice("study", name, STUDIES)
    distributed.join(device)
    paths = {suffix: output / f"{name}.{suffix}" for suffix in ("md", "csv", "png")}
    require_writable(*paths.values())
    chosen = STUDIES[name]
    settings = [setting for setting in chosen.settings if not methods or setting.method in methods]
    settings = settings[:starts] if name == "fps-start" else settings
    if not settings:
        raise ValueError(f"the study {name} runs {chosen.settings[0].method}, which is not among --methods")
    if unknown := set(options).difference(*(default_options(setting.method) for setting in settings)):
        raise ValueError(f"--set {min(unknown)}: no method of the study {name} has that option")
    changes = {field.name: inputs.pop(field.name) for field in fields(Recipe) if field.name in inputs}
    machine = {"data": data, "device": device, "workers": workers, "cache": FeatureCache(cache_gb)}

    results: Results = {}
    for source in encoder_weights:
        weights = read_weights(source, dataset)
        benchmark, own_fold, seen = weights.benchmark(dataset, fold, data)
        weights.refuse_seen(benchmark.names(benchmark.test_classes(own_fold)), seen)
        blocks = Blocks(data, benchmark)
        bench = Bench(
            runs=output / "runs",
            encoder_weights=source,
            dataset=benchmark.name,
            digests=(weights.digest(), blocks.fingerprint(), blocks.checksum()),
            repeats=repeats,
            options=options,
            recipe=recipe,
            changes=changes,
            inputs=inputs,
            machine=machine | {"blocks": blocks},
        )
        tasks = [Task(own_fold, *pair) for pair in product(ways or chosen.ways, shots or chosen.shots)]
        if tasks[0] in results:
            raise ValueError(f"two of --encoder-weights are for fold {own_fold}; give one for each fold")
        for task in tasks:
            results[task] = [
                Trial(bench, setting, task, _training_task(setting.method, task, tasks[0]) if train_once else task)
                for setting in settings
                if setting.method != "coseg" or weights.kind == "stratified" or methods
            ]

    trials = [trial for group in results.values() for trial in group]
    for number, trial in enumerate(trials, start=1):
        distributed.say(f"[{number}/{len(trials)}] {trial.setting.label}: {trial.task}")
        trial.run(chosen.probe)
    _write(chosen, results, paths)
    return results


def _training_task(method: str, task: Task, first: Task) -> Task:
    """COSeg's weights are tied to its number of ways."""
    return first._replace(ways=task.ways) if method == "coseg" else first


def _write(chosen: Study, results: Results, paths: Mapping[str, Path]) -> None:
    figure = Figure(figsize=(9, 3.6 * len(results)), layout="constrained")
    for panel, (task, trials) in zip(figure.subfigures(len(results), squeeze=False).flat, results.items(), strict=True):
        panel.suptitle(f"{chosen.summary} ({task}, protocol {trials[0].report['protocol']})", fontsize=11)
        with torch.no_grad():
            getattr(plots, chosen.plot)(panel, trials)
    if distributed.is_main():
        table = markdown_table(chosen, results)
        for suffix, text in (("md", table), ("csv", csv_table(results))):
            with atomic_write(paths[suffix]) as file:
                file.write(text.encode())
        with atomic_write(paths["png"]) as file:
            figure.savefig(file, format="png", dpi=110)
        print(f"\n{table}\nwrote {', '.join(map(str, paths.values()))}")
