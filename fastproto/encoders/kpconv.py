"""Rigid kernel point convolution."""

import math

import torch
from torch import Tensor, nn

from fastproto import ops
from fastproto.ops.arguments import as_float, full_precision

KERNELS, NEIGHBOURS = 15, 34


def kernel_points(reach: float) -> Tensor:
    """Return the origin, two poles and two staggered rings of six at 1.5 `reach`, turned at random and jittered."""
    angles, heights = torch.arange(12) * math.pi / 6, 0.45 * (-1) ** torch.arange(12)
    rings = torch.stack([angles.cos(), angles.sin(), heights / (1 - heights**2).sqrt()], 1)
    poles = torch.tensor([[0.0, 0, 0], [0, 0, 1], [0, 0, -1]])
    points = torch.cat([poles, nn.functional.normalize(rings)]) @ nn.init.orthogonal_(torch.empty(3, 3))
    return reach * (1.5 * points + 0.015 * torch.randn(KERNELS, 3))


class KPConv(nn.Module):
    """A convolution over the 34 lowest rows within 2.5 `reach`. Its kernel points are fixed, and saved with it."""

    K_points: Tensor

    def __init__(self, inputs: int, outputs: int, reach: float) -> None:
        super().__init__()
        self.reach = reach
        self.register_buffer("K_points", kernel_points(reach))
        self.weight = nn.Parameter(nn.init.xavier_normal_(torch.empty(KERNELS, inputs, outputs)))

    def forward(
        self, features: Tensor, xyz: Tensor, offsets: Tensor | None = None, neighbours: Tensor | None = None
    ) -> Tensor:
        if neighbours is None:
            neighbours = ops.ball_query(xyz, NEIGHBOURS, 2.5 * self.reach, offsets=offsets)
        sums = ops.kernel_point_sums(features, xyz, neighbours, self.K_points, self.reach)
        # The stem's features are coordinates, whose centimetres half precision would lose.
        with full_precision(features):
            return sums.flatten(1) @ as_float("weight", self.weight).transpose(0, 1).flatten(0, 1)
