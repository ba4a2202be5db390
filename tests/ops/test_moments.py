import pytest
import torch

from bench import plain
from fastproto import ops
from tests.numerics import anisotropic, assert_like_float64, error, with_gradients

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize(("points", "dim", "classes"), [(40, 1, 2), (300, 7, 3), (150, 67, 2), (90, 193, 2)])
def test_values_and_gradients_match_float64(points, dim, classes):
    labels = torch.randint(-1, classes, (points,))
    assert_like_float64(
        lambda features: ops.class_moments(features, labels, classes),
        anisotropic(points, dim),
        oracle=lambda features: plain.class_moments(features, labels, classes),
        tolerance=2e-6,
    )


def test_a_large_mean_does_not_cancel_the_variance():
    moments = ops.class_moments(torch.tensor([[10000.0], [10001], [10002]]), torch.zeros(3, dtype=torch.int64), 1)
    assert [part.item() for part in moments] == [10001, 1, 3]


def test_degenerate_classes_have_zero_covariance():
    features = torch.randn(2, 5)[[0] + [1] * 7]
    mean, covariance, count = ops.class_moments(features, torch.tensor([0] + [2] * 7), 3)
    assert count.tolist() == [1, 0, 7]
    assert torch.equal(mean, torch.stack([features[0], torch.zeros(5), features[1]]))
    assert not covariance.any()


def test_nan_stays_in_its_class_and_ignored_rows_are_never_read():
    features, labels = torch.randn(30, 4), torch.arange(30) % 3 - 1
    clean = with_gradients(lambda rows: ops.class_moments(rows, labels, 2), features)
    features[0], features[2, 1] = torch.nan, torch.nan
    mean, covariance, gradient = with_gradients(lambda rows: ops.class_moments(rows, labels, 2), features)
    assert torch.equal(mean[0], clean[0][0])
    assert torch.equal(covariance[0], clean[1][0])
    assert mean[1, 1].isnan()
    assert covariance[1, 1].isnan().all()
    assert torch.equal(gradient[labels < 1], clean[2][labels < 1])
    assert not gradient[labels == -1].any()


@pytest.mark.parametrize("offset", [0, 1e4])
def test_many_points_are_as_accurate_as_plain_pytorch(full_size, offset):
    features, labels = anisotropic(20_480, 192, offset), (torch.rand(20_480) < 0.2).long()
    ours, theirs = ops.class_moments(features, labels, 2), plain.class_moments(features, labels, 2)
    for actual, rival, expected in zip(ours, theirs, plain.class_moments(features.double(), labels, 2), strict=False):
        assert error(actual, expected) <= max(error(rival, expected), 2**-22)
    assert torch.equal(ours.covariance, ours.covariance.mT)
