"""Our checkpoints, and the choice between them and published files.

A checkpoint is a safetensors file. Its metadata entry "fastproto" is JSON: {"format", "version", "step", "settings"}.
Its tensors are named encoder.*, method.* and optimiser.<parameter>.<moment>.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch

from fastproto import __version__
from fastproto.data.damage import parsing
from fastproto.driver.files import atomic_write
from fastproto.driver.published import read_published
from fastproto.driver.weights import Weights
from fastproto.states import State, under

FORMAT = 1
DAMAGED = "has damaged settings"
CHECKPOINT = "checkpoint.safetensors"
PUBLISHED_CHECKPOINTS = ("checkpoint.tar", "model/model_best.pth")  # in the run folders of AttMPTI, QGE and COSeg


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
    with parsing(path, "is not a whole safetensors file"), safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    if "fastproto" not in metadata:
        raise ValueError(f"{path} is a safetensors file that fastproto did not write")
    with parsing(path, DAMAGED):
        header = json.loads(metadata["fastproto"])
        if header["format"] <= FORMAT:
            return Checkpoint(tensors, header["step"], header["settings"])
    raise ValueError(f"{path} has format {header['format']} and this release reads {FORMAT}; upgrade fastproto")


def read_weights(path: Path, dataset: str | None = None) -> Weights:
    """Read a run folder, one of our checkpoints or a published file. `dataset` is for a file that names none."""
    if path.is_dir():
        files = [path / name for name in (CHECKPOINT, *PUBLISHED_CHECKPOINTS) if (path / name).exists()]
        if not files:
            raise ValueError(f"{path} is not a run folder: it has no {CHECKPOINT}")
        path = files[0]
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    if not is_safetensors:
        return read_published(path, dataset)
    checkpoint = read_checkpoint(path)
    with parsing(path, DAMAGED):
        return _our_weights(path, *checkpoint)


def _our_weights(path: Path, tensors: State, step: int, settings: dict[str, Any]) -> Weights:
    weights = Weights(path, under("encoder.backbone", tensors), settings["encoder"], points=settings["points"])
    weights.dataset, weights.fold = settings["dataset"], settings["fold"]
    weights.base_classes = settings["base_classes"]
    if weights.kind == "stratified":
        weights.classifier = under("encoder.classifier", tensors) or under("method.classifier", tensors)
    if "method" in settings:
        weights.encoder_features, weights.encoder = settings["features"], under("encoder", tensors)
        weights.method, weights.method_state = settings["method"], under("method", tensors)
        weights.method_options, weights.ways, weights.shots = settings["options"], settings["ways"], settings["shots"]
    if step < settings["steps"]:
        weights.notes.append(f"{path} is unfinished: step {step} of {settings['steps']}")
    return weights
