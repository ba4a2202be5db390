from functools import partial

import pytest
import torch

from bench import plain
from fastproto import ops
from tests.numerics import assert_like_float64, wide

pytestmark = pytest.mark.usefixtures("device")


def graph(nodes, k, classes):
    """Column 0 holds self edges."""
    distances, neighbours = plain.knn(torch.randn(nodes, 4), k)
    return neighbours, torch.exp(-distances.square() / 2), torch.eye(nodes, classes)


@pytest.mark.parametrize(("sizes", "alpha"), [((12, 3, 1), 0.5), ((40, 9, 2), 0.99), ((25, 20, 5), 0.9)])
def test_values_and_gradients_match_a_dense_solve(sizes, alpha):
    assert_like_float64(
        partial(ops.propagate_labels, alpha=alpha),
        *graph(*sizes),
        oracle=partial(plain.propagate_labels, alpha=alpha),
        tolerance=1e-4,
    )


def test_the_residual_tells_whether_it_converged():
    arguments = graph(40, 6, 2)
    assert ops.propagate_labels(*arguments).residual <= 1e-7
    assert ops.propagate_labels(*arguments, max_iterations=2).residual > 1e-2


def test_missing_edges_isolated_nodes_and_unseeded_classes_are_legal():
    neighbours, weights, seeds = graph(20, 4, 3)
    missing = (neighbours == 0) | (torch.arange(20) == 0)[:, None]
    seeds[:, 2] = 0
    expected = plain.propagate_labels(*wide(neighbours, weights.masked_fill(missing, 0), seeds), alpha=0.8)
    scores, residual = ops.propagate_labels(
        neighbours.masked_fill(missing, -1), weights.masked_fill(missing, torch.nan), seeds, alpha=0.8
    )
    torch.testing.assert_close(scores, expected.float())
    assert scores[0].tolist() == pytest.approx([1, 0, 0])
    assert residual <= 1e-7


def test_nan_shows_in_the_residual_and_the_scores():
    neighbours, weights, seeds = graph(20, 4, 2)
    weights[3, 2] = torch.nan
    scores, residual = ops.propagate_labels(neighbours, weights, seeds, alpha=0.5)
    assert residual.isnan()
    assert scores.isnan().all()


def test_a_large_graph_matches_a_dense_solve(full_size):
    assert_like_float64(ops.propagate_labels, *graph(900, 200, 3), oracle=plain.propagate_labels, tolerance=1e-4)
