"""The checkpoints of the AttMPTI, QGE and COSeg releases, read as they are and renamed to our keys."""

import hashlib
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastproto.coseg import convert_state
from fastproto.data.pickles import load_plain
from fastproto.encoders.dgcnn import DGCNN
from fastproto.methods import build_method

State = dict[str, Tensor]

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


class Published(NamedTuple):
    backbone: State  # for the encoder's `backbone`
    encoder_features: str | None  # None in a pre-training file, as are the next three
    encoder: State | None  # for the encoder with those features
    method: str | None
    method_state: State | None
    method_options: dict[str, Any]
    dataset: str | None  # None for a file that is not known by its hash, as is the fold
    fold: int | None  # in the standard numbering
    notes: list[str]  # what was assumed, for the user to read
    kind: str = "dgcnn"  # of encoder
    classifier: State | None = None  # of the base classes, in COSeg's files


def read_published(path: str | Path, dataset: str | None = None) -> Published:
    """Read a pre-training or an episodic checkpoint. No code in it can run.

    Args:
        dataset: what the user says the file was trained on. It sets sigma for a file that is not known by its hash.
    """
    data = Path(path).read_bytes()
    content = load_plain(path, data)
    if isinstance(content, dict) and isinstance(content.get("state_dict"), dict):
        return _coseg(path, content["state_dict"])
    known, fold = _KNOWN.get(hashlib.sha256(data).hexdigest()[:16], (None, None))
    notes = [f"{path} is QGE's published file for {known} S{fold}"] if known else []
    if known == "scannet" and fold is not None:
        fold = 1 - fold
        notes.append(f"QGE numbers the ScanNet folds the other way round, so this is fold {fold} here")
    episodic, weights = _weights(path, content)
    if not episodic:
        with torch.device("meta"):
            backbone = DGCNN().backbone
        (state,) = _rename(path, weights, _BACKBONE, backbone)
        return Published(state, None, None, None, None, {}, known, fold, notes)

    features = "linear" if "linear_mapper.weight" in weights else "attention"
    method = "attmpti-qge" if any(key.startswith("cross_") for key in weights) else "attmpti"
    options: dict[str, Any] = {"sigma": 5.0 if (known or dataset) == "scannet" else 1.0}
    notes.append(f"sigma is {options['sigma']:g}: the file does not hold it; 1 is used on S3DIS and 5 on ScanNet")
    if method == "attmpti":
        notes.append("read as AttMPTI; a ProtoNet file of that release has the same keys and cannot be told from it")
    else:
        options["hr_loss"] = "release"
    with torch.device("meta"):
        modules = DGCNN(features), build_method(method, DGCNN.dim)
    encoder, state = _rename(path, weights, _EPISODIC, *modules)
    shared = {key.removeprefix("backbone."): value for key, value in encoder.items() if key.startswith("backbone.")}
    return Published(shared, features, encoder, method, state, options, known, fold, notes)


def _coseg(path: str | Path, state: State) -> Published:
    release = convert_state(state, path)
    file = Published(release.backbone, None, None, None, None, {}, None, None, [], "stratified", release.classifier)
    if release.model is None:
        return file
    encoder, head = (
        {key.removeprefix(part): value for key, value in release.model.items() if key.startswith(part)}
        for part in ("encoder.", "head.")
    )
    return file._replace(
        encoder_features="joined", encoder=encoder, method="coseg", method_state=head, method_options=release.settings
    )


def _weights(path: str | Path, content: Any) -> tuple[bool, State]:
    """Return whether the file is an episodic one, and its tensors."""
    entries = content if isinstance(content, dict) else {}
    weights = entries.get("model_state_dict", entries.get("params"))
    if not isinstance(weights, dict):
        found = _some(list(entries)) if entries else f"a {type(content).__name__}"
        wanted = "'params', 'model_state_dict' or 'state_dict'"
        raise ValueError(f"{path} is not AttMPTI's or QGE's, nor COSeg's: it holds {found}, and no {wanted}")
    return "model_state_dict" in entries, {str(key): value for key, value in weights.items()}


def _rename(path: str | Path, weights: State, names: dict[str, str], *modules: nn.Module) -> list[State]:
    """Return a state dict for each module. Between them they must use every tensor of the file."""
    unused, missing, faults = dict(weights), [], []
    states: list[State] = [{} for _ in modules]
    for module, state in zip(modules, states, strict=True):
        for key, wanted in module.state_dict().items():
            owner, _, entry = key.rpartition(".")
            theirs = f"{names[owner]}.{entry}"
            value = unused.pop(theirs, None)
            if not isinstance(value, Tensor):
                missing.append(theirs)
            elif value.shape[:2] != wanted.shape or value.numel() != wanted.numel():
                faults.append(f"{theirs} is {tuple(value.shape)} where {tuple(wanted.shape)} is needed")
            elif not value.isfinite().all():
                raise ValueError(f"{path} is damaged: {theirs} is not finite")
            else:
                state[key] = value.reshape(wanted.shape)
    kinds = (("wrong shapes", faults), ("missing", missing), ("unexpected", list(unused)))
    if mismatch := "; ".join(f"{kind}: {_some(keys)}" for kind, keys in kinds if keys):
        raise ValueError(f"{path} is not the DGCNN model of AttMPTI or QGE; {mismatch}")
    return states


def _some(items: list[Any]) -> str:
    return ", ".join(map(str, items[:3])) + (f" and {len(items) - 3} more" if len(items) > 3 else "")
