"""The maximum over neighbours."""

import torch
from torch import Tensor


def neighbour_max(features: Tensor, neighbours: Tensor) -> tuple[Tensor, Tensor]:
    """Return the maximum and its row, (queries, dim). The first NaN wins, or else the first of equals."""
    maximum = features.new_full((len(neighbours), features.shape[1]), -torch.inf)
    winners = torch.full_like(maximum, -1, dtype=torch.int64)
    for rows in neighbours.T.flip(0) if len(features) else ():
        values = features[rows]
        wins = ((values >= maximum) | values.isnan()) & (rows >= 0)[:, None]
        maximum, winners = torch.where(wins, values, maximum), torch.where(wins, rows[:, None], winners)
    return maximum, winners


def neighbour_max_backward(grad: Tensor, neighbours: Tensor, winners: Tensor, points: int) -> Tensor:
    """Return the gradient of the features. Each winner is among its query's neighbours."""
    return grad.new_zeros(points + 1, grad.shape[1]).scatter_add_(0, winners + 1, grad)[1:].clone()
