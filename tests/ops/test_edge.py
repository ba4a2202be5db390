import pytest
import torch

from bench import plain
from fastproto import ops
from tests.numerics import assert_like_float64

pytestmark = pytest.mark.usefixtures("device")


def inputs(points, k, hidden, outputs):
    neighbours = torch.rand(points, points).argsort(1)[:, :k]
    return torch.randn(points, hidden), torch.randn(points, hidden), neighbours, torch.randn(outputs, hidden)


def dense(neighbour_term, centre_term, neighbours, weight):
    values, live = plain.edge_values(neighbour_term, centre_term, neighbours, weight), neighbours >= 0
    maximum = values.masked_fill(~live[..., None], -torch.inf).amax(1)
    return maximum, values[live].mean(0), values[live].var(0, correction=0)


@pytest.mark.parametrize("sizes", [(9, 1, 1, 1), (50, 5, 7, 19), (40, 20, 64, 64), (70, 66, 5, 3), (20, 3, 70, 90)])
def test_values_and_gradients_match_float64(sizes):
    arguments = inputs(*sizes)
    assert_like_float64(ops.edge_conv_statistics, *arguments, oracle=dense)
    assert_like_float64(ops.edge_conv, *arguments, oracle=lambda *parts: dense(*parts)[0])
    torch.testing.assert_close(ops.edge_conv(*arguments), dense(*arguments)[0], rtol=1e-4, atol=1e-4)


def test_missing_neighbours_are_skipped():
    arguments = inputs(30, 6, 8, 5)
    arguments[2][torch.rand(30, 6) < 0.3] = -1
    arguments[2][0] = -1
    assert_like_float64(ops.edge_conv_statistics, *arguments, oracle=dense)
    assert (ops.edge_conv(*arguments)[0] == -torch.inf).all()


def test_a_large_mean_does_not_cancel_the_variance():
    neighbour_term, centre_term, neighbours, _ = inputs(60, 8, 4, 4)
    arguments = neighbour_term, centre_term + 1e4, neighbours, torch.eye(4)
    torch.testing.assert_close(ops.edge_conv_statistics(*arguments).variance, dense(*arguments)[2], rtol=1e-3, atol=0)


def test_nan_reaches_the_points_that_see_it():
    arguments = inputs(30, 4, 8, 5)
    arguments[0][3, 2] = torch.nan
    assert torch.equal(ops.edge_conv(*arguments).isnan(), (arguments[2] == 3).any(1, keepdim=True).expand(-1, 5))


def test_many_points_match_float64(full_size):
    assert_like_float64(ops.edge_conv_statistics, *inputs(1700, 20, 24, 8), oracle=dense)
