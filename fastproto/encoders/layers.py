"""Layers over concatenated clouds. Their batch norms are folded into the weights at inference."""

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, leaky_relu, linear, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from fastproto import ops
from fastproto.ops.arguments import full_precision

SLOPE = 0.2
_STORED_SCORES = 1 << 24


class BatchNorm(nn.BatchNorm1d):
    """A batch norm that can also be applied as a scale and a shift, from statistics found elsewhere."""

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor
    momentum: float

    def coefficients(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scale and the shift that normalise values of this mean and variance."""
        scale = self.weight * (variance + self.eps).rsqrt()
        return scale, self.bias - scale * mean

    def folded(self) -> tuple[Tensor, Tensor]:
        """Return the scale and the shift of inference."""
        return self.coefficients(self.running_mean, self.running_var)

    @torch.no_grad()
    def track(self, mean: Tensor, variance: Tensor, count: Tensor) -> None:
        """Move the running statistics towards a batch's mean and biased variance."""
        self.running_mean.lerp_(mean, self.momentum)
        self.running_var.lerp_(variance * count / (count - 1).clamp_min(1), self.momentum)
        self.num_batches_tracked += 1


class Pointwise(nn.Module):
    """Linear, batch norm, leaky ReLU. A slope of 0 is a plain ReLU, and one of 1 is no activation."""

    def __init__(self, inputs: int, outputs: int, *, bias: bool = False, slope: float = SLOPE) -> None:
        super().__init__()
        self.linear, self.norm, self.slope = nn.Linear(inputs, outputs, bias=bias), BatchNorm(outputs), slope

    def forward(self, features: Tensor) -> Tensor:
        if self.norm.training:
            features = self.norm(self.linear(features))
        else:
            scale, shift = self.norm.folded()
            bias = shift if self.linear.bias is None else shift + scale * self.linear.bias
            features = linear(features, scale[:, None] * self.linear.weight, bias)
        return features if self.slope == 1 else leaky_relu(features, self.slope, inplace=True)


class EdgeConv(nn.Module):
    """Two pointwise layers on the edge vectors [h_j - h_i; h_i], then the maximum over each point's k nearest j.

    No per-edge tensor exists, in training either, where both batch norms use the exact statistics of all edges.
    """

    def __init__(self, inputs: int, outputs: int, k: int) -> None:
        super().__init__()
        self.first, self.first_norm = nn.Linear(2 * inputs, outputs, bias=False), BatchNorm(outputs)
        self.second, self.second_norm = nn.Linear(outputs, outputs, bias=False), BatchNorm(outputs)
        self.k = k

    def forward(self, features: Tensor, offsets: Tensor) -> Tensor:
        neighbours = ops.knn(features.detach(), self.k, offsets=offsets).indices
        with full_precision(features):
            terms = self._first_layer(features, neighbours)
            return leaky_relu(self._second_layer(*terms, neighbours), SLOPE, inplace=True)

    def _first_layer(self, features: Tensor, neighbours: Tensor) -> tuple[Tensor, Tensor]:
        """Return per-point terms a and b such that the normalised first layer is a_j + b_i on the edge (i, j)."""
        for_neighbour, own = self.first.weight.chunk(2, 1)
        for_centre = own - for_neighbour
        if not self.first_norm.training:
            scale, shift = self.first_norm.folded()
            scale = scale[:, None]
            return linear(features, scale * for_neighbour), linear(features, scale * for_centre, shift)
        live, ends = (neighbours >= 0).to(features.dtype), neighbours.clamp_min(0)
        edges = (neighbours >= 0).sum()
        # The share of all edges that end at each point, and the share that start there.
        arriving = live.new_zeros(len(live)).index_add_(0, ends.flatten(), live.flatten()) / edges.clamp_min(1)
        leaving = live.sum(1) / edges.clamp_min(1)
        neighbour_mean, centre_mean = arriving @ features, leaving @ features
        a, b = linear(features - neighbour_mean, for_neighbour), linear(features - centre_mean, for_centre)
        cross = (b * embedding_bag(ends, a, mode="sum", per_sample_weights=live)).sum(0) / edges.clamp_min(1)
        variance = (arriving @ a.square() + leaving @ b.square() + 2 * cross).clamp_min(0)
        self.first_norm.track(for_neighbour @ neighbour_mean + for_centre @ centre_mean, variance, edges)
        scale, shift = self.first_norm.coefficients(torch.zeros_like(variance), variance)
        return scale * a, torch.addcmul(shift, scale, b)

    def _second_layer(self, a: Tensor, b: Tensor, neighbours: Tensor) -> Tensor:
        """Return the maximum of the normalised second layer. The activation rises, so it can follow the maximum."""
        if not self.second_norm.training:
            scale, shift = self.second_norm.folded()
            return ops.edge_conv(a, b, neighbours, scale[:, None] * self.second.weight, slope=SLOPE) + shift
        # The scale needs the statistics, but its sign does not, and only the sign decides which edge wins.
        sign = torch.where(self.second_norm.weight < 0, -1, 1)
        weight = sign[:, None] * self.second.weight
        maximum, mean, variance = ops.edge_conv_statistics(a, b, neighbours, weight, slope=SLOPE)
        self.second_norm.track(sign * mean, variance, (neighbours >= 0).sum())
        scale, shift = self.second_norm.coefficients(sign * mean, variance)
        return torch.addcmul(shift, sign * scale, maximum)


class SelfAttention(nn.Module):
    """One head over all points of each cloud, in memory that grows with the points and not with their pairs."""

    def __init__(self, inputs: int, outputs: int, dropout: float = 0.1) -> None:
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(inputs, outputs, bias=False) for _ in range(3))
        self.dropout = dropout

    def forward(self, features: Tensor, offsets: Tensor) -> Tensor:
        # The fused kernels take only (batch, heads, points, channels).
        parts = (
            layer(features)[None, None].split(offsets.diff().tolist(), 2)
            for layer in (self.query, self.key, self.value)
        )
        return torch.cat([self._attend(*cloud)[0, 0] for cloud in zip(*parts, strict=True)])

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        dropout, points = self.dropout if self.training else 0.0, keys.shape[2]
        if not (dropout and keys.is_cpu and points**2 > _STORED_SCORES):
            return scaled_dot_product_attention(queries, keys, values, dropout_p=dropout)
        # The CPU's fused kernel has no dropout, so a large cloud's scores are made a slab at a time, twice.
        slabs = [
            checkpoint(scaled_dot_product_attention, slab, keys, values, dropout_p=dropout, use_reentrant=False)
            for slab in queries.split(max(_STORED_SCORES // points, 1), 2)
        ]
        return torch.cat(slabs, 2)
