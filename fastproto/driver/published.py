"""The checkpoints of the AttMPTI, QGE and COSeg releases, read as they are and renamed to our keys."""

import hashlib
from pathlib import Path
from textwrap import shorten
from typing import Any

import torch
from torch import Tensor, nn

from fastproto.coseg import convert_state
from fastproto.data.datasets import DATASETS
from fastproto.data.pickles import load_plain
from fastproto.driver.building import method_options
from fastproto.driver.weights import Weights
from fastproto.encoders.dgcnn import DGCNN
from fastproto.methods import build_method
from fastproto.states import State, check_state, under

# SHA-256 prefixes of QGE's files, with the data set and the fold in the file's name.
_KNOWN = {
    "facf22799c31bc9c": ("s3dis", 0),
    "00122addfd0ca03d": ("s3dis", 1),
    "bd71824a4a84a971": ("scannet", 0),
    "1e5b7325490bdf0c": ("scannet", 1),
    "cac524145ed40d77": ("s3dis", 0),
    "bf7039b8330c108f": ("s3dis", 1),
    "5516ee95172e53d7": ("scannet", 0),
    "63b274a2ffc8ae90": ("scannet", 1),
}

# Our modules and the releases' names for them. In an episodic file the backbone's follow "encoder.".
_BACKBONE = {
    **{
        f"stages.{stage}.{part}": f"edge_convs.{stage}.layer.{slot}"
        for stage in range(3)
        for part, slot in (("first", 0), ("first_norm", 1), ("second", 3), ("second_norm", 4))
    },
    "mlp.0.linear": "conv.layer.0",
    "mlp.0.norm": "conv.layer.1",
    "mlp.1.linear": "conv.layer.3",
    "mlp.1.norm": "conv.layer.4",
}
_EPISODIC = {
    **{f"backbone.{ours}": f"encoder.{theirs}" for ours, theirs in _BACKBONE.items()},
    **{f"base.{layer}.linear": f"base_learner.convs.{layer}.0" for layer in range(2)},
    **{f"base.{layer}.norm": f"base_learner.convs.{layer}.1" for layer in range(2)},
    **{f"attention.{part}": f"att_learner.{part[0]}_map" for part in ("query", "key", "value")},
    "linear": "linear_mapper",
    **{f"adaptation.attention.shared.{part}": f"cross_align.{part[0]}_map" for part in ("query", "key", "value")},
    "adaptation.attention.shared.output.down": "cross_align.proj.0",
    "adaptation.attention.shared.output.up": "cross_align.proj.3",
    "adaptation.gate.down": "cross_bg_proj.0",
    "adaptation.gate.up": "cross_bg_proj.3",
}


def read_published(path: str | Path, dataset: str | None = None) -> Weights:
    """Read a pre-training or an episodic checkpoint. No code in it can run.

    Args:
        dataset: what the user says the file was trained on. It sets sigma for a file that is not known by its hash.
    """
    path = Path(path)
    data = path.read_bytes()
    content = load_plain(path, data)
    if isinstance(content, dict) and isinstance(content.get("state_dict"), dict):
        return _coseg(path, content["state_dict"])
    weights, (episodic, tensors) = Weights(path, {}), _tensors(path, content)
    if known := _KNOWN.get(hashlib.sha256(data).hexdigest()[:16]):
        _identify(weights, *known)
    if episodic:
        _add_episodic(weights, tensors, weights.dataset or dataset)
    else:
        with torch.device("meta"):
            backbone = DGCNN().backbone
        (weights.backbone,) = _rename(path, tensors, _BACKBONE, backbone)
    return weights


def _identify(weights: Weights, dataset: str, fold: int) -> None:
    weights.notes.append(f"{weights.path} is QGE's published file for {dataset} S{fold}")
    if dataset == "scannet":
        fold = 1 - fold
        weights.notes.append(f"QGE numbers the ScanNet folds the other way round, so this is fold {fold} here")
    weights.dataset, weights.fold = dataset, fold
    weights.base_classes = DATASETS[dataset].names(DATASETS[dataset].base_classes(fold))


def _add_episodic(weights: Weights, tensors: State, dataset: str | None) -> None:
    weights.encoder_features = "linear" if "linear_mapper.weight" in tensors else "attention"
    weights.method = "attmpti-qge" if any(key.startswith("cross_") for key in tensors) else "attmpti"
    sigma = weights.method_options["sigma"] = method_options("attmpti", dataset, {})["sigma"]
    weights.notes.append(f"sigma is {sigma:g}: the file does not hold it; 1 is used on S3DIS and 5 on ScanNet")
    if weights.method == "attmpti":
        weights.notes.append("read as AttMPTI; a ProtoNet file of that release has the same keys, and looks alike")
    else:
        weights.method_options["hr_loss"] = "release"
    with torch.device("meta"):
        modules = DGCNN(weights.encoder_features), build_method(weights.method, DGCNN.dim)
    weights.encoder, weights.method_state = _rename(weights.path, tensors, _EPISODIC, *modules)
    weights.backbone = under("backbone", weights.encoder)


def _coseg(path: Path, state: State) -> Weights:
    release = convert_state(state, path)
    weights = Weights(path, release.backbone, "stratified", classifier=release.classifier)
    if release.model is not None:
        weights.encoder_features, weights.encoder = "joined", under("encoder", release.model)
        weights.method, weights.method_state = "coseg", under("head", release.model)
        weights.method_options, weights.ways = release.settings, release.settings["ways"]
    return weights


def _tensors(path: Path, content: Any) -> tuple[bool, State]:
    """Return whether the file is an episodic one, and its tensors."""
    entries = content if isinstance(content, dict) else {}
    tensors = entries.get("model_state_dict", entries.get("params"))
    if not isinstance(tensors, dict):
        found = shorten(", ".join(map(str, entries)), 80) if entries else f"a {type(content).__name__}"
        wanted = "'params', 'model_state_dict' or 'state_dict'"
        raise ValueError(f"{path} is not AttMPTI's or QGE's, nor COSeg's: it holds {found}, and no {wanted}")
    # Their linear layers are convolutions of size one.
    return "model_state_dict" in entries, {
        str(key): value.squeeze(tuple(range(2, value.ndim))) if isinstance(value, Tensor) else value
        for key, value in tensors.items()
    }


def _rename(path: Path, tensors: State, names: dict[str, str], *modules: nn.Module) -> list[State]:
    """Return a state dict for each module. Between them they must use every tensor of the file."""

    def theirs(key: str) -> str:
        owner, _, entry = key.rpartition(".")
        return f"{names[owner]}.{entry}"

    states = [module.state_dict() for module in modules]
    wanted = {theirs(key): value for state in states for key, value in state.items()}
    check_state(tensors, wanted, f"{path} is not a sound DGCNN model of AttMPTI's or QGE's")
    return [{key: tensors[theirs(key)] for key in state} for state in states]
