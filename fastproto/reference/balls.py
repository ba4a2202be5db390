"""The ball query, and the sums of a kernel point convolution."""

from itertools import pairwise

import torch
from torch import Tensor

_SLAB = 1 << 22


def ball_query(xyz: Tensor, offsets: Tensor, k: int, radius: float) -> Tensor:
    """Return the k lowest rows (points, k) with (x^2 + y^2) + z^2 <= radius^2, each step rounded; then -1."""
    indices = torch.full((len(xyz), k), -1, device=xyz.device)
    limit = xyz.new_tensor(radius).square().clamp_max(torch.finfo(xyz.dtype).max)
    for begin, end in pairwise(offsets.tolist()):
        cloud, rows = xyz[begin:end], torch.arange(begin, end, device=xyz.device)
        step = max(_SLAB // max(end - begin, 1), 1)
        for centres, found in zip(cloud.split(step), indices[begin:end].split(step), strict=True):
            x, y, z = (cloud - centres[:, None]).square().unbind(2)
            lowest = torch.where(x + y + z <= limit, rows, end).topk(min(k, end - begin), largest=False).values
            found[:, : end - begin] = torch.where(lowest == end, -1, lowest)
    return indices


def kernel_point_sums(features: Tensor, xyz: Tensor, neighbours: Tensor, kernel_points: Tensor, reach: float) -> Tensor:
    """Return the neighbours' features, summed by each kernel point's influence: (points, dim, kernels)."""
    sums = features.new_zeros(*features.shape, len(kernel_points))
    for column in neighbours.T:
        live = column >= 0
        sums[live] += features[column[live], :, None] * _influence(xyz[column[live]] - xyz[live], kernel_points, reach)
    return sums


def kernel_point_sums_backward(
    grad: Tensor, xyz: Tensor, neighbours: Tensor, kernel_points: Tensor, reach: float
) -> Tensor:
    """Return the gradient of the features."""
    result = grad.new_zeros(grad.shape[:2])
    for column in neighbours.T:
        live = column >= 0
        terms = grad[live] * _influence(xyz[column[live]] - xyz[live], kernel_points, reach)
        result.index_add_(0, column[live], terms.sum(2))
    return result


def _influence(offsets: Tensor, kernel_points: Tensor, reach: float) -> Tensor:
    return (1 - (offsets[:, None] - kernel_points).norm(dim=2) / reach).clamp_min(0)[:, None]
