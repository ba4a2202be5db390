"""EdgeConv's second layer and maximum, one column of neighbours at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu


def edge_conv(neighbour_term: Tensor, centre_term: Tensor, neighbours: Tensor, weight: Tensor, slope: float) -> Tensor:
    """Return the maximum (points, outputs). NaN on any edge shows in it."""
    return edge_conv_statistics(neighbour_term, centre_term, neighbours, weight, slope)[0]


def edge_conv_statistics(
    neighbour_term: Tensor, centre_term: Tensor, neighbours: Tensor, weight: Tensor, slope: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the maximum, the mean and variance over edges (zero with none), and the first winning column, or -1."""
    maximum = weight.new_full((len(neighbours), len(weight)), -torch.inf)
    winners = torch.full_like(maximum, -1, dtype=torch.int64)
    edges = (neighbours >= 0).sum().clamp_min(1)
    mean, variance = weight.new_zeros(len(weight)), weight.new_zeros(len(weight))
    for column, live, sums in _columns(neighbour_term, centre_term, neighbours):
        values = leaky_relu(sums, slope) @ weight.T
        wins = live & ((values > maximum) | values.isnan())
        maximum, winners = torch.where(wins, values, maximum), torch.where(wins, column, winners)
        mean += torch.where(live, values, 0).sum(0) / edges
    for _, live, sums in _columns(neighbour_term, centre_term, neighbours):
        variance += torch.where(live, leaky_relu(sums, slope) @ weight.T - mean, 0).square().sum(0) / edges
    return maximum, mean, variance, winners


def edge_conv_backward(
    neighbour_term: Tensor,
    centre_term: Tensor,
    neighbours: Tensor,
    weight: Tensor,
    slope: float,
    winners: Tensor,
    grad: Tensor,
    mean: Tensor,
    gain: Tensor,
    shift: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of both terms and of the weight.

    An edge's value y has the gradient gain * (y - mean) + shift, plus `grad` where the edge is the winner.
    """
    grad_neighbour, grad_centre, grad_weight = map(torch.zeros_like, (neighbour_term, centre_term, weight))
    for column, live, sums in _columns(neighbour_term, centre_term, neighbours):
        hidden = leaky_relu(sums, slope)
        grad_values = gain * (hidden @ weight.T - mean) + shift + torch.where(winners == column, grad, 0)
        grad_values = torch.where(live, grad_values, 0)
        grad_hidden = grad_values @ weight
        grad_sums = torch.where(live, torch.where(sums > 0, grad_hidden, slope * grad_hidden), 0)
        grad_weight += grad_values.T @ hidden
        grad_centre += grad_sums
        grad_neighbour.index_add_(0, neighbours[:, column].clamp_min(0), grad_sums)
    return grad_neighbour, grad_centre, grad_weight


def _columns(neighbour_term: Tensor, centre_term: Tensor, neighbours: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Yield each column's number, which of its edges exist (points, 1), and their sums (points, hidden)."""
    for column, rows in enumerate(neighbours.T):
        live = rows[:, None] >= 0
        yield column, live, torch.where(live, neighbour_term[rows] + centre_term, 0)
