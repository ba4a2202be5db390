"""Our stages against what the authors' code gives for real episodes and the published weights."""

from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import torch

from fastproto import ops
from fastproto.driver.published import read_published
from fastproto.encoders.dgcnn import DGCNN
from fastproto.method import Clouds, occupied
from fastproto.methods import build_method
from fastproto.qge import teacher_support

pytestmark = pytest.mark.realdata

# A teacher's one-point cluster is a twin of its query point, and we list the lower twin first. In these few rows of
# the teacher's graph, out of about 200 twins, rounding gave the authors the other order. Found by search.
REVERSED_TWINS = {"1way_1shot": [27], "2way_2shot": [1, 312, 377, 1022]}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def published_model(real_data, fold):
    file = read_published(real_data / f"checkpoints/qge_s3dis_S{fold}.tar")
    encoder, method = DGCNN(file.encoder_features), build_method(file.method, DGCNN.dim, **file.method_options)
    encoder.load_state_dict(file.encoder)
    method.load_state_dict(file.method_state)
    return encoder.eval(), method.eval()


def clouds(values, labels, ways):
    offsets = torch.arange(0, labels.numel() + 1, labels.shape[-1])
    return Clouds(values.flatten(0, -2), labels.flatten().long(), offsets, ways)


def episode(arrays, kind):
    ways = len(arrays["query_labels"])
    masks = arrays["support_masks"] * torch.arange(1, ways + 1)[:, None, None]
    return clouds(arrays[f"support_{kind}"], masks, ways), clouds(arrays[f"query_{kind}"], arrays["query_labels"], ways)


@pytest.fixture(scope="module", params=["1way_1shot", "2way_2shot"])
def stage(request, real_data):
    arrays = {k: torch.from_numpy(v) for k, v in np.load(real_data / f"golden/stages_{request.param}.npz").items()}
    (encoder, qge), (support, query) = published_model(real_data, 0), episode(arrays, "features")
    return SimpleNamespace(name=request.param, arrays=arrays, encoder=encoder, qge=qge, support=support, query=query)


def error(ours, theirs):
    return (ours - (theirs.mT.flatten(0, 1) if theirs.ndim == 3 else theirs)).abs().max()


def test_features(stage):
    for points, expected in zip(episode(stage.arrays, "ptclouds"), (stage.support, stage.query), strict=True):
        gaps = (stage.encoder(points.features, points.offsets) - expected.features).abs()
        assert gaps.median() <= 1e-6
        assert gaps.max() <= 2e-3


def test_prototypes_before_and_after_adaptation(stage):
    before = stage.qge.prototypes(stage.support)
    assert error(before[0][occupied(before)[0]], stage.arrays["background_before_bpa"]) <= 4e-6
    after = stage.qge.adapt(before, stage.query.features)
    assert torch.equal(occupied(after).nonzero()[:, 0], stage.arrays["prototype_labels"])
    assert error(after[occupied(after)], stage.arrays["prototypes"]) <= 4e-6


def test_student_logits(stage):
    assert error(stage.qge(stage.support, stage.query.features), stage.arrays["qge_logits"]) <= 2e-4


def order_twins_like_the_authors(stage, monkeypatch):
    knn, rows = ops.knn, REVERSED_TWINS[stage.name]

    def reordered(nodes, k):
        distances, indices = knn(nodes, k)
        if torch.equal(nodes[0], teacher[0, 0]):
            assert not distances[rows, :2].any()
            indices[rows, :2] = indices[rows, :2].flip(1)
        return distances, indices

    teacher = stage.qge.prototypes(teacher_support(stage.query))
    monkeypatch.setattr(ops, "knn", reordered)


def test_teacher_logits(stage, monkeypatch):
    teacher, expected = teacher_support(stage.query), stage.arrays["teacher_logits"].mT.flatten(0, 1)
    assert torch.equal(stage.qge.method(teacher, stage.query.features).argmax(1), expected.argmax(1))
    order_twins_like_the_authors(stage, monkeypatch)
    gaps = (stage.qge.method(teacher, stage.query.features) - expected).abs()
    assert gaps.quantile(0.99) <= 2e-4
    # On these graphs a dense float32 inverse, such as the authors', is itself up to 1e-3 from the float64 solution.
    assert gaps.max() <= 1e-3


def test_released_loss_of_the_authors_logits(stage, monkeypatch):
    logits = (stage.arrays[name].mT.flatten(0, 1) for name in ("qge_logits", "teacher_logits"))
    monkeypatch.setattr(stage.qge.method, "logits", lambda *_: next(logits))
    assert error(stage.qge.episode_loss(stage.support, stage.query), stage.arrays["hr_loss"]) <= 4e-6


def test_released_loss_of_our_logits_is_as_close_as_they_are(stage, monkeypatch):
    order_twins_like_the_authors(stage, monkeypatch)
    assert error(stage.qge.episode_loss(stage.support, stage.query), stage.arrays["hr_loss"]) <= 2e-4


def test_attmpti_logits(stage):
    logits = build_method("attmpti", 192)(stage.support, stage.query.features)
    assert error(logits, stage.arrays["attmpti_logits"]) <= 2e-4


def test_protonet_logits(stage):
    logits = build_method("protonet", 192, scale=10)(stage.support, stage.query.features)
    assert error(logits, stage.arrays["protonet_cosine10_logits"]) <= 8e-5


@pytest.mark.parametrize("fold", [0, 1])
def test_labels_equal_the_authors(real_data, fold):
    encoder, method = published_model(real_data, fold)
    equal = []
    for number, expected in enumerate(np.load(real_data / f"golden/classic_S{fold}_qge_labels.npz")["labels"]):
        with h5py.File(real_data / f"golden/classic_S{fold}/{number}.h5") as file:
            arrays = {name: torch.from_numpy(file[name][:]) for name in file}
        support, query = (c._replace(features=encoder(c.features, c.offsets)) for c in episode(arrays, "ptclouds"))
        equal.append(method(support, query.features).argmax(1).numpy() == expected.ravel())
    assert np.mean(equal) >= 0.995
