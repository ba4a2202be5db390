"""One view of the weights in our checkpoints and in published files, and of the classes that they have seen."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fastproto.data.datasets import DATASETS, Dataset, shared_classes
from fastproto.data.description import find_dataset
from fastproto.driver.recipes import ENCODERS
from fastproto.states import State


@dataclass
class Weights:
    """What a file holds. After pre-training that is the backbone alone."""

    path: Path
    backbone: State
    kind: str = "dgcnn"  # of encoder
    encoder_features: str | None = None
    encoder: State | None = None
    method: str | None = None
    method_state: State | None = None
    classifier: State | None = None  # a Stratified Transformer's, of the base classes
    method_options: dict[str, Any] = field(default_factory=dict)
    dataset: str | None = None
    fold: int | None = None  # in our numbering
    base_classes: list[str] | None = None  # the names of all classes that were trained on
    ways: int = 1
    shots: int = 1
    points: int | None = None  # per cloud in training, if the file says
    notes: list[str] = field(default_factory=list)  # what was assumed, for the user to read

    @property
    def protocol(self) -> str:
        """The protocol that this kind of encoder is used with by default."""
        return ENCODERS[self.kind].protocol

    def digest(self) -> str:
        """Return a digest of the encoder's values."""
        digest = hashlib.sha256()
        for _, tensor in sorted((self.encoder or self.backbone).items()):
            digest.update(tensor.numpy().tobytes())
        return digest.hexdigest()[:16]

    def benchmark(
        self, dataset: str | None, fold: int | None, data: Path | None = None
    ) -> tuple[Dataset, int, list[str]]:
        """Return the data set and fold, by default the folder's or the weights' own, and the classes trained on."""
        benchmark = find_dataset(dataset, data, self.dataset)
        if fold is None and benchmark and benchmark.name == self.dataset:
            fold = self.fold
        if benchmark is None or fold is None:
            reason = f"is for {self.dataset}" if self.dataset else "does not say which classes it was trained on"
            raise ValueError(f"{self.path} {reason}; give --dataset and --fold")
        if self.base_classes:
            return benchmark, fold, self.base_classes
        supposed = benchmark.names(benchmark.base_classes(fold))
        count = len(self.classifier["3.bias"]) - 1 if self.classifier else len(supposed)
        if benchmark.name in DATASETS and count != len(supposed):
            raise ValueError(
                f"{self.path} was trained on {count} base classes, so not on the {len(supposed)} of {benchmark.name} "
                f"fold {fold}, and it may have seen the test classes; give its own --dataset and --fold"
            )
        return benchmark, fold, supposed

    def refuse_seen(self, test_classes: list[str], base_classes: list[str]) -> None:
        if seen := shared_classes(test_classes, base_classes):
            own = f"; these weights are for --dataset {self.dataset} --fold {self.fold}" if self.dataset else ""
            raise ValueError(f"{self.path} was trained on {', '.join(seen)}, which cannot also be test classes{own}")
