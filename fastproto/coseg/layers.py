"""COSeg's layers. They work on one query cloud, whose correlations are (ways + 1, points, 192), background first."""

from functools import reduce

import torch
from torch import Tensor, nn
from torch.nn.functional import elu

from fastproto.encoders.kpconv import KPConv
from fastproto.encoders.layers import SLOPE
from fastproto.ops.arguments import as_float, full_precision

DIM, HEADS, DROPOUT = 192, 4, 0.1


def mlp(inputs: int, hidden: int, outputs: int, dropout: float = 0.0) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, hidden), nn.ReLU(inplace=True), nn.Dropout(dropout), nn.Linear(hidden, outputs)
    )


class LinearAttention(nn.Module):
    """Attention across the points of each class or the classes of each point, with elu + 1 in place of the softmax."""

    def __init__(self, across_points: bool) -> None:
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(DIM, DIM) for _ in range(3))
        self.across_points = across_points

    def forward(self, tokens: Tensor) -> Tensor:
        q, k, v = (as_float("tokens", layer(tokens)) for layer in (self.q, self.k, self.v))
        q, k = elu(q) + 1, elu(k) + 1
        # Sums over thousands of points need float32.
        with full_precision(tokens):
            q, k, v = (part.unflatten(2, (HEADS, -1)) for part in (q, k, v))
            if self.across_points:
                q, k, v = (part.transpose(1, 2) for part in (q, k, v))
                sums, totals = q @ (k.mT @ v), q @ k.sum(2)[..., None]
                return (sums / (totals + 1e-6)).transpose(1, 2).flatten(2)
            # There are few classes, and a batch of such small products would be slow.
            scores = [(q * key).sum(3, keepdim=True) for key in k]
            totals = torch.stack(scores).sum(0) + 1e-6
            terms = (score / totals * value for score, value in zip(scores, v, strict=True))
            return reduce(torch.add, terms).flatten(2)


class Step(nn.Module):
    """A transformer block inside a second residual connection, so that its input counts twice."""

    def __init__(self, across_points: bool) -> None:
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(DIM), LinearAttention(across_points)
        self.norm2, self.mlp = nn.LayerNorm(DIM), mlp(DIM, 4 * DIM, DIM)

    def forward(self, tokens: Tensor) -> Tensor:
        attended = tokens + self.attention(self.norm1(tokens))
        # On a matrix the in-place ReLU is not of a view, whose backward would copy it twice.
        return tokens + attended + self.mlp(self.norm2(attended).flatten(0, 1)).view_as(tokens)


class Merge(nn.Conv1d):
    """A learned weighted sum of the two slices of (points, 2, 192)."""

    def __init__(self, bias: bool) -> None:
        super().__init__(2, 1, 1, bias=bias)

    def forward(self, input: Tensor) -> Tensor:
        merged = (input * self.weight).sum(1)
        return merged if self.bias is None else merged + self.bias


class Augmentation(nn.Module):
    """One layer of hyper-correlation augmentation: across points, base prototype calibration, then across classes."""

    def __init__(self) -> None:
        super().__init__()
        self.across_points, self.across_classes = Step(across_points=True), Step(across_points=False)
        self.norm, self.merge = nn.LayerNorm([2, DIM]), Merge(bias=False)

    def forward(self, correlations: Tensor, guidance: Tensor | None) -> Tensor:
        correlations = self.across_points(correlations)
        if guidance is not None:
            background, *ways = correlations
            background = self.merge(self.norm(torch.stack([background, guidance[:, None].expand(-1, DIM)], 1)))
            correlations = torch.stack([background, *ways])
        return self.across_classes(correlations)


class Decoder(nn.Module):
    """Merges the classes, smooths over neighbours with a residual KPConv, and classifies."""

    def __init__(self, ways: int) -> None:
        super().__init__()
        flat = DIM * (ways + 1)
        self.merge = (
            nn.Sequential(nn.LayerNorm(DIM), Merge(bias=True), nn.ReLU())
            if ways == 1
            else nn.Sequential(nn.Flatten(), mlp(flat, 4 * flat, DIM))
        )
        self.narrow, self.widen = self._unary(DIM, DIM // 4), self._unary(DIM // 4, DIM)
        self.kpconv, self.classifier = KPConv(DIM // 4, DIM // 4, reach=0.08), mlp(DIM, DIM, ways + 1, DROPOUT)

    def forward(self, correlations: Tensor, xyz: Tensor) -> Tensor:
        merged = self.merge(correlations.transpose(0, 1))
        return self.classifier(merged + self.widen(self.kpconv(self.narrow(merged), xyz)))

    @staticmethod
    def _unary(inputs: int, outputs: int) -> nn.Sequential:
        norm = nn.BatchNorm1d(outputs, momentum=0.02)
        return nn.Sequential(nn.Linear(inputs, outputs, bias=False), norm, nn.LeakyReLU(SLOPE))
