import pytest
import torch

from fastproto import ops
from tests.numerics import assert_like_float64, with_gradients


@pytest.mark.parametrize(("queries", "k", "dim"), [(20, 16, 96), (150, 3, 21), (1, 1, 1)])
def test_values_and_gradients_equal_a_gather_and_a_maximum(device, queries, k, dim):
    neighbours = torch.randint(-1, 40, (queries, k))
    neighbours[:, -1] = torch.randint(40, (queries,))
    assert_like_float64(
        lambda features: ops.neighbour_max(features, neighbours),
        torch.randn(40, dim),
        oracle=lambda features: features[neighbours].masked_fill(neighbours[..., None] < 0, -torch.inf).amax(1),
    )


def test_the_first_of_equals_takes_the_gradient_once(device):
    neighbours = torch.tensor([[-1, 2, 0, 2], [-1] * 4])
    maximum, grad = with_gradients(lambda features: ops.neighbour_max(features, neighbours), torch.ones(3, 1))
    assert maximum.tolist() == [[1], [-torch.inf]]
    assert (grad[:, 0] != 0).tolist() == [False, False, True]


def test_a_nan_wins_wherever_it_is_listed(device):
    features = torch.tensor([[1.0], [torch.nan], [2.0]])
    assert ops.neighbour_max(features, torch.tensor([[1, 0, 2], [0, 1, 2], [0, 2, 1]])).isnan().all()
