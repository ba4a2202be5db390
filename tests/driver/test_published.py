import argparse
import hashlib

import numpy as np
import pytest
import torch

from fastproto.driver import published
from fastproto.driver.published import read_published
from fastproto.driver.weights import Weights
from fastproto.encoders.dgcnn import DGCNN
from fastproto.methods import build_method


def norm(name, width):
    entries = {f"{name}.{entry}": torch.rand(width) for entry in ("weight", "bias", "running_mean", "running_var")}
    return entries | {f"{name}.num_batches_tracked": torch.tensor(7)}


def layer(name, *shape, bias=False):
    return {f"{name}.weight": torch.rand(shape)} | ({f"{name}.bias": torch.rand(shape[0])} if bias else {})


def pretrained():
    blocks = [(f"edge_convs.{stage}", inputs, 64, 64, (1, 1)) for stage, inputs in enumerate((18, 128, 128))]
    weights = {}
    for name, inputs, hidden, outputs, kernel in [*blocks, ("conv", 192, 512, 256, (1,))]:
        weights |= layer(f"{name}.layer.0", hidden, inputs, *kernel) | norm(f"{name}.layer.1", hidden)
        weights |= layer(f"{name}.layer.3", outputs, hidden, *kernel) | norm(f"{name}.layer.4", outputs)
    return weights


def episodic(features="attention", qge=True):
    weights = {f"encoder.{key}": value for key, value in pretrained().items()}
    for index, (outputs, inputs) in enumerate([(128, 256), (64, 128)]):
        name = f"base_learner.convs.{index}"
        weights |= layer(f"{name}.0", outputs, inputs, 1, bias=True) | norm(f"{name}.1", outputs)
    for name in ["linear_mapper"] if features == "linear" else [f"att_learner.{part}_map" for part in "qkv"]:
        weights |= layer(name, 64, 256, 1)
    for part in "qkv" if qge else ():
        weights |= layer(f"cross_align.{part}_map", 192, 192, bias=True)
    for name in ("cross_align.proj", "cross_bg_proj") if qge else ():
        weights |= layer(f"{name}.0", 96, 192, bias=True) | layer(f"{name}.3", 192, 96, bias=True)
    return {"iteration": 2000, "model_state_dict": weights, "loss": 0.3, "IoU": np.float64(0.7)}


@pytest.fixture
def save(tmp_path):
    def save(content, **options):
        torch.save(content, tmp_path / "checkpoint.tar", **options)
        return tmp_path / "checkpoint.tar"

    return save


def test_a_pretraining_file_gives_only_a_backbone(save):
    weights = pretrained()
    file, backbone = read_published(save({"params": weights})), DGCNN().backbone
    backbone.load_state_dict(file.backbone)
    assert torch.equal(backbone.stages[1].second.weight, weights["edge_convs.1.layer.3.weight"][..., 0, 0])
    assert file == Weights(file.path, file.backbone)


@pytest.mark.parametrize(
    ("features", "method", "archive"),
    [("attention", "attmpti-qge", True), ("attention", "attmpti", False), ("linear", "attmpti", False)],
)
def test_an_episodic_file_gives_encoder_and_method(save, features, method, archive):
    content = episodic(features, qge=method == "attmpti-qge")
    if method == "attmpti":
        content["optimizer_state_dict"] = torch.optim.Adam(DGCNN().parameters()).state_dict()
    file = read_published(save(content, _use_new_zipfile_serialization=archive))
    assert (file.encoder_features, file.method, file.dataset, file.fold) == (features, method, None, None)
    DGCNN().backbone.load_state_dict(file.backbone)
    DGCNN(features).load_state_dict(file.encoder)
    build_method(method, 192, **file.method_options).load_state_dict(file.method_state)
    assert "sigma is 1" in file.notes[0]


def test_scannet_sets_sigma_and_a_known_file_swaps_its_fold(save, monkeypatch):
    path = save(episodic())
    assert read_published(path, "scannet").method_options["sigma"] == 5
    monkeypatch.setitem(published._KNOWN, hashlib.sha256(path.read_bytes()).hexdigest()[:16], ("scannet", 0))
    file = read_published(path)
    assert (file.dataset, file.fold, file.method_options["sigma"]) == ("scannet", 1, 5)
    assert "this is fold 1" in file.notes[1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            layer("edge_convs.0.layer.0", 64, 12, 1, 1),
            r"edge_convs.0.layer.0.weight is \(64, 12\) where \(64, 18\)",
        ),
        (layer("conv.layer.0", 512, 192, 3), r"conv.layer.0.weight is \(512, 192, 3\)"),
        (layer("edge_convs.3.layer.0", 64, 128, 1, 1), r"unexpected \(1\): edge_convs.3.layer.0.weight"),
        ({"conv.layer.4.bias": None}, r"missing \(1\): conv.layer.4.bias"),
        ({"conv.layer.4.bias": torch.full((256,), torch.nan)}, r"not finite \(1\): conv.layer.4.bias"),
    ],
)
def test_a_mismatch_is_named(save, change, message):
    with pytest.raises(ValueError, match=message):
        read_published(save({"params": pretrained() | change}))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"model": {}, "epoch": 3}, "holds model, epoch, and no 'params'"),
        ({"state_dict": {}, "epoch": 3}, "not a model of COSeg's"),
        (torch.zeros(3), "holds a Tensor"),
        ({"params": {}, "args": argparse.Namespace()}, "holds argparse.Namespace, and only plain weights"),
    ],
)
def test_other_content_is_refused(save, content, message):
    with pytest.raises(ValueError, match=message):
        read_published(save(content))


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: b"<html>Not found</html>",
        lambda data: data[: len(data) // 2],
        lambda data: data[:500_000] + bytes([data[500_000] ^ 1]) + data[500_001:],
    ],
    ids=["empty", "text", "cut", "one bit"],
)
def test_a_damaged_file_is_refused(save, damage):
    path = save({"params": pretrained()})
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=r"checkpoint.tar is damaged"):
        read_published(path)


@pytest.mark.realdata
@pytest.mark.parametrize("fold", [0, 1])
@pytest.mark.parametrize(("kind", "method"), [("dgcnn", None), ("qge", "attmpti-qge")])
def test_the_published_files_are_known(real_data, kind, method, fold):
    file = read_published(real_data / f"checkpoints/{kind}_s3dis_S{fold}.tar")
    assert (file.dataset, file.fold, file.method) == ("s3dis", fold, method)
    DGCNN().backbone.load_state_dict(file.backbone)
