"""Our checkpoints, and one view of the weights in ours and in published files.

A checkpoint is a safetensors file. Its metadata entry "fastproto" is JSON: {"format", "version", "step", "settings"}.
Its tensors are named encoder.*, method.* and optimiser.<parameter>.<moment>.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
from torch import Tensor

from fastproto import __version__
from fastproto.data.datasets import DATASETS, Dataset, shared_classes
from fastproto.data.description import find_dataset
from fastproto.driver.files import atomic_write
from fastproto.driver.published import read_published
from fastproto.driver.recipes import DEFAULT_PROTOCOLS

FORMAT = 1
CHECKPOINT = "checkpoint.safetensors"
PUBLISHED_CHECKPOINTS = ("checkpoint.tar", "model/model_best.pth")  # in the run folders of AttMPTI, QGE and COSeg

State = dict[str, Tensor]


class Checkpoint(NamedTuple):
    tensors: State
    step: int
    settings: dict[str, Any]


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    header = {"format": FORMAT, "version": __version__, "step": checkpoint.step, "settings": checkpoint.settings}
    tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in checkpoint.tensors.items()}
    with atomic_write(path) as file:
        file.write(safetensors.torch.save(tensors, {"fastproto": json.dumps(header)}))


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file: {error}") from error
    if "fastproto" not in metadata:
        raise ValueError(f"{path} is a safetensors file that fastproto did not write")
    header = json.loads(metadata["fastproto"])
    if header["format"] > FORMAT:
        raise ValueError(f"{path} has format {header['format']} and this release reads {FORMAT}; upgrade fastproto")
    return Checkpoint(tensors, header["step"], header["settings"])


def under(prefix: str, tensors: Mapping[str, Tensor]) -> State:
    """Return the tensors whose names start with `prefix` and a dot, without it."""
    return {name[len(prefix) + 1 :]: tensor for name, tensor in tensors.items() if name.startswith(f"{prefix}.")}


@dataclass
class Weights:
    """What a file holds. After pre-training that is the backbone alone."""

    path: Path
    backbone: State
    kind: str = "dgcnn"  # of encoder
    features: str | None = None
    encoder: State | None = None
    method: str | None = None
    method_state: State | None = None
    classifier: State | None = None  # a Stratified Transformer's, of the base classes
    options: dict[str, Any] = field(default_factory=dict)
    dataset: str | None = None
    fold: int | None = None
    base_classes: list[str] | None = None  # the names of all classes that were trained on
    ways: int = 1
    shots: int = 1
    points: int | None = None  # per cloud in training, if the file says
    notes: list[str] = field(default_factory=list)

    @property
    def protocol(self) -> str:
        """The protocol that this kind of encoder is used with by default."""
        return DEFAULT_PROTOCOLS[self.kind]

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


def read_weights(path: Path, dataset: str | None = None) -> Weights:
    """Read a run folder, one of our checkpoints or a published file. `dataset` is for a file that names none."""
    if path.is_dir():
        files = [path / name for name in (CHECKPOINT, *PUBLISHED_CHECKPOINTS) if (path / name).exists()]
        if not files:
            raise ValueError(f"{path} is not a run folder: it has no {CHECKPOINT}")
        path = files[0]
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    return _our_weights(path) if is_safetensors else _published_weights(path, dataset)


def _our_weights(path: Path) -> Weights:
    tensors, step, settings = read_checkpoint(path)
    weights = Weights(path, under("encoder.backbone", tensors), settings["encoder"], points=settings["points"])
    weights.dataset, weights.fold = settings["dataset"], settings["fold"]
    weights.base_classes = settings["base_classes"]
    if weights.kind == "stratified":
        weights.classifier = under("encoder.classifier", tensors) or under("method.classifier", tensors)
    if "method" in settings:
        weights.features, weights.encoder = settings["features"], under("encoder", tensors)
        weights.method, weights.method_state = settings["method"], under("method", tensors)
        weights.options, weights.ways, weights.shots = settings["options"], settings["ways"], settings["shots"]
    if step < settings["steps"]:
        weights.notes.append(f"{path} is unfinished: step {step} of {settings['steps']}")
    return weights


def _published_weights(path: Path, dataset: str | None) -> Weights:
    file = read_published(path, dataset)
    weights = Weights(path, file.backbone, file.kind, file.encoder_features, file.encoder, file.method)
    weights.method_state, weights.classifier = file.method_state, file.classifier
    weights.ways = file.method_options.get("ways", 1)
    weights.options, weights.notes = dict(file.method_options), list(file.notes)
    if file.dataset is not None and file.fold is not None:
        benchmark = DATASETS[file.dataset]
        weights.dataset, weights.fold = file.dataset, file.fold
        weights.base_classes = benchmark.names(benchmark.base_classes(file.fold))
    return weights
