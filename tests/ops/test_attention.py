from functools import partial

import pytest
import torch

from bench import plain
from fastproto import ops
from tests.numerics import anisotropic, assert_like_float64, error, wide, with_gradients

pytestmark = pytest.mark.usefixtures("device")


def inputs(points, classes, tokens, dim):
    """The inverse roots are not symmetric, so that a transposed one shows."""
    labels, inverse_root = torch.randint(-1, classes, (points,)), torch.randn(classes, dim, dim) / dim**0.5
    return (
        torch.randn(classes, tokens, dim),
        torch.randn(points, dim) + 3,
        labels,
        torch.randn(classes, dim) + 3,
        inverse_root,
    )


@pytest.mark.parametrize("sizes", [(30, 1, 1, 1), (200, 3, 7, 5), (330, 2, 20, 67), (70, 2, 35, 193)])
@pytest.mark.parametrize("scale", [None, 0.5])
def test_values_and_gradients_match_float64(sizes, scale):
    oracle = partial(plain.whitened_attention, scale=scale or sizes[3] ** -0.5)
    assert_like_float64(partial(ops.whitened_attention, scale=scale), *inputs(*sizes), oracle=oracle, tolerance=5e-5)


@pytest.mark.parametrize("direction", [1, -1])
def test_huge_scores_pick_the_extreme_point(direction):
    features = torch.arange(1.0, 301)[:, None]
    arguments = features, torch.zeros(300, dtype=torch.int64), torch.zeros(1, 1), torch.ones(1, 1, 1)
    assert ops.whitened_attention(torch.full((1, 1, 1), 1e4 * direction), *arguments).item() == (
        300 if direction > 0 else 1
    )


def test_an_empty_class_gives_zeros_and_ignored_rows_are_never_read():
    queries, features, labels, mean, inverse_root = inputs(60, 3, 4, 6)
    labels[labels == 1] = -1
    clean = with_gradients(ops.whitened_attention, queries, features, labels, mean, inverse_root)
    features[labels == -1] = torch.nan
    results = with_gradients(ops.whitened_attention, queries, features, labels, mean, inverse_root)
    assert all(torch.equal(a, b) for a, b in zip(results, clean, strict=True))
    attended, grad_queries, _, grad_mean, grad_root = results
    assert not any(part[1].any() for part in (attended, grad_queries, grad_mean, grad_root))


def test_nan_shows_in_its_own_class_only():
    queries, features, labels, mean, inverse_root = inputs(60, 2, 4, 6)
    features[7, 2], labels[7] = torch.nan, 1
    attended = ops.whitened_attention(queries, features, labels, mean, inverse_root)
    assert attended[0].isfinite().all()
    assert attended[1].isnan().all()


def test_long_classes_match_float64_in_their_gradients(full_size):
    assert_like_float64(ops.whitened_attention, *inputs(6000, 2, 100, 40))


@pytest.mark.parametrize("points", [300, 20_480])
def test_folding_an_ill_conditioned_whitening_costs_no_accuracy(full_size, points):
    features, labels = anisotropic(points, 192), (torch.rand(points) < 0.3).long()
    mean, covariance, _ = ops.class_moments(features, labels, 2)
    arguments = torch.randn(2, 100, 192), features, labels, mean, ops.matrix_roots(covariance).inverse_root
    expected = plain.whitened_attention(*wide(*arguments), 192**-0.5)
    rival = error(plain.whitened_attention(*arguments, 192**-0.5), expected)
    assert error(ops.whitened_attention(*arguments), expected) < 2 * rival
