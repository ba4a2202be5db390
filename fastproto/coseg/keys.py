"""The state dicts of COSeg's release, checked strictly and renamed to our keys."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastproto.coseg.head import SLOTS
from fastproto.coseg.layers import DIM
from fastproto.coseg.model import COSeg
from fastproto.encoders.stratified import Downsample, StratifiedSegmenter
from fastproto.states import State, check_state, under

# Applied in turn to our keys, they give the release's.
_RENAMES = (
    (r"backbone\.stem\.norm", "stem_layer.0.bn.batch_norm"),
    (r"backbone\.stem", "stem_layer.0"),
    (r"backbone\.", ""),
    (r"^head\.classifier", "encoder.classifier"),
    (r"^head\.projection", "bk_ffn"),
    (r"^head\.reduce_background\.0", "bg_proto_reduce.fc1"),
    (r"^head\.reduce_background\.3", "bg_proto_reduce.fc2"),
    (r"^head\.embedding", "lin1.0"),
    (r"^head\.layers\.(\d+)\.across_points", r"agglayers.\1.spatial_attention"),
    (r"^head\.layers\.(\d+)\.across_classes", r"agglayers.\1.class_attention"),
    (r"^head\.layers\.(\d+)\.norm", r"agglayers.\1.class_attention.norm_xbg"),
    (r"^head\.layers\.(\d+)\.merge", r"agglayers.\1.class_attention.base_merge"),
    (r"\.mlp\.0", ".MLP.0"),
    (r"\.mlp\.3", ".MLP.2"),
    (r"^head\.decoder\.merge\.1\.0", "class_reduce.fc1"),
    (r"^head\.decoder\.merge\.1\.3", "class_reduce.fc2"),
    (r"^head\.decoder\.merge", "class_reduce"),
    (r"^head\.decoder\.narrow", "kpconv.unary_1"),
    (r"^head\.decoder\.widen", "kpconv.unary_2"),
    (r"(unary_\d\.1)", r"\1.batch_norm"),
    (r"^head\.decoder\.kpconv", "kpconv.kpconv"),
    (r"^head\.decoder\.classifier", "cls"),
    (r"^head\.", ""),
)


class Release(NamedTuple):
    backbone: State  # for the `backbone` of a StratifiedTransformer or a StratifiedSegmenter
    classifier: State  # for the `classifier` of a StratifiedSegmenter or of COSeg's head
    base_classes: int  # 6 on S3DIS and 10 on ScanNet
    model: State | None  # for COSeg(**settings); None in a pre-training file
    settings: dict[str, Any]


def convert_state(state: Mapping[str, Any], source: object = "the checkpoint") -> Release:
    """Convert the `state_dict` entry of a pre-training or few-shot file, whose keys may all begin with "module.".

    A ValueError that names `source` lists what is missing, unexpected or of the wrong shape.
    """
    theirs = {str(key): value for key, value in state.items()}
    if all(key.startswith("module.") for key in theirs):
        theirs = {key.removeprefix("module."): value for key, value in theirs.items()}
    prefix = "encoder." if any(key.startswith("encoder.") for key in theirs) else ""
    base_classes = _classes(theirs, f"{prefix}classifier.3.bias", source) - 1
    settings: dict[str, Any] = {}
    with torch.device("meta"):
        unused = Downsample(DIM).state_dict(prefix=f"{prefix}layers.2.downsample.")
        if prefix:
            layers = {key.split(".")[1] for key in theirs if key.startswith("agglayers.")}
            ways = _classes(theirs, "cls.3.bias", source) - 1
            settings = {"ways": ways, "base_classes": base_classes, "layers": len(layers) or 1, "coupled": True}
            wanted, unused = COSeg(**settings).state_dict(), unused | _unused_in_head(ways)
        else:
            wanted = StratifiedSegmenter(base_classes + 1).state_dict()
    names = {key: _their_key(key) for key in wanted}
    expected = {names[key]: value for key, value in wanted.items()} | unused
    check_state(theirs, expected, f"{source} is not a sound model of COSeg's")
    ours = {key: theirs[name] for key, name in names.items()}
    parts = under(f"{prefix}backbone", ours), under("head.classifier" if prefix else "classifier", ours)
    return Release(*parts, base_classes, ours if prefix else None, settings)


def _classes(state: Mapping[str, Any], key: str, source: object) -> int:
    bias = state.get(key)
    if not isinstance(bias, Tensor) or bias.ndim != 1 or len(bias) < 2:
        raise ValueError(f"{source} is not a model of COSeg's: it has no {key} for two or more classes")
    return len(bias)


def _unused_in_head(ways: int) -> State:
    unused = {"criterion.weight": torch.empty(ways + 1)}
    unused |= nn.BatchNorm1d(DIM).state_dict(prefix="kpconv.bn.batch_norm.")
    if ways == 1:
        unused |= nn.Linear(SLOTS, 4 * SLOTS).state_dict(prefix="bg_proto_reduce.fc1.")
        unused |= nn.Linear(4 * SLOTS, SLOTS).state_dict(prefix="bg_proto_reduce.fc2.")
    return unused


def _their_key(key: str) -> str:
    for pattern, replacement in _RENAMES:
        key = re.sub(pattern, replacement, key)
    return key
