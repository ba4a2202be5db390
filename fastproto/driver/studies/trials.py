"""One setting on one task: trained if it learns, scored, and kept so that no study repeats it."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fastproto import __version__
from fastproto.data.damage import parsing
from fastproto.driver import distributed
from fastproto.driver.building import method_options
from fastproto.driver.evaluate import Evaluation, evaluate
from fastproto.driver.files import atomic_write
from fastproto.driver.metric import Tally
from fastproto.driver.recipes import adjusted, published_recipe
from fastproto.driver.studies import probes
from fastproto.driver.studies.catalogue import Setting
from fastproto.driver.train import train
from fastproto.methods import build_method, default_options


class Task(NamedTuple):
    fold: int
    ways: int
    shots: int

    def __str__(self) -> str:
        return f"fold {self.fold}, {self.ways}-way {self.shots}-shot"


@dataclass
class Bench:
    """What all trials on one encoder share."""

    runs: Path
    encoder_weights: Path
    dataset: str
    digests: tuple[str, ...]  # of the encoder and of the data
    repeats: int | None
    options: Mapping[str, Any]  # for every method that has them
    recipe: str | None
    changes: Mapping[str, Any]  # to the recipe
    inputs: Mapping[str, Any]  # keywords of both `train` and `evaluate` that can change a result
    machine: Mapping[str, Any]  # and those that cannot


class Trial:
    """Its folder is named by a digest of all that its result depends on, so a stale one is never found."""

    def __init__(self, bench: Bench, setting: Setting, task: Task, trained_on: Task) -> None:
        self.bench, self.setting, self.task, self.trained_on = bench, setting, task, trained_on
        given = {name: value for name, value in bench.options.items() if name in default_options(setting.method)}
        self.options = method_options(setting.method, bench.dataset, given | dict(setting.options))
        recipe = published_recipe(setting.method, trained_on.shots, bench.recipe)
        recipe = adjusted(recipe, bench.changes, distributed.processes())
        has_weights = build_method(setting.method, 192, **self.options).state_dict()
        self.steps = recipe.steps if recipe.train_encoder or has_weights else 0
        numbers = {name: float(value) if type(value) is int else value for name, value in self.options.items()}
        training = (asdict(recipe), trained_on) if self.steps else None
        name = _digest(numbers, training, bench.dataset, task.fold, bench.digests, bench.inputs, __version__)
        self.folder = bench.runs / f"{setting.method}-{name}"
        self.report: dict[str, Any] = {}
        self.measures: dict[str, float] = {}
        self.tally = Tally([])

    def run(self, probe: str | None) -> None:
        path = self.folder / f"{probe or 'scores'}-{_digest(self.task, self.bench.repeats)}.json"
        text = distributed.from_main(lambda: path.read_bytes() if path.exists() else None) or self._measure(path, probe)
        with parsing(path, "is damaged (it is measured again once it is deleted)"):
            saved = json.loads(text)
            self.report, self.measures, self.tally = saved["report"], saved["measures"], Tally(saved["classes"])
            for classes, counts in saved["episodes"]:
                self.tally.record(classes, counts)

    def evaluate(self, repeats: int | None) -> Evaluation:
        model: dict[str, Any] = {"checkpoint": self.folder}
        if not self.steps:
            defaults = method_options(self.setting.method, self.bench.dataset, {})
            model = self._model() | {"options": {k: v for k, v in self.options.items() if v != defaults[k]}}
        return evaluate(**model, **self._episodes(self.task), repeats=repeats)

    def _measure(self, path: Path, probe: str | None) -> bytes:
        if self.steps:
            episodes = self._episodes(self.trained_on) | dict(self.bench.changes)
            train(output=self.folder, **self._model(), **episodes, recipe=self.bench.recipe, resume=True)
        result = self.evaluate(self.bench.repeats)
        with torch.no_grad():
            measures = getattr(probes, probe)(result) if probe else {}
        counts = {"classes": result.tally.classes, "episodes": result.tally.episodes()}
        text = json.dumps({"report": result.report, "measures": measures, **counts}).encode()
        if distributed.is_main():
            with atomic_write(path) as file:
                file.write(text)
        return text

    def _model(self) -> dict[str, Any]:
        return {"method": self.setting.method, "options": self.options, "encoder_weights": self.bench.encoder_weights}

    def _episodes(self, task: Task) -> dict[str, Any]:
        return {"dataset": self.bench.dataset, **task._asdict(), **self.bench.inputs, **self.bench.machine}


def _digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:12]
