"""The Stratified Transformer as COSeg and WARM use it: a KPConv stem and three stages of window attention.

Modules are named as in COSeg's checkpoints.
"""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, leaky_relu

from fastproto import ops
from fastproto.checks import check_choice
from fastproto.encoders.kpconv import KPConv
from fastproto.encoders.layers import SLOPE
from fastproto.encoders.stratified_levels import Level, interpolate, partitions, sample_levels
from fastproto.ops.arguments import as_float, as_offsets, check_offsets

__all__ = [
    "FEATURES",
    "Backbone",
    "Sampled",
    "StratifiedSegmenter",
    "StratifiedTransformer",
    "base_classifier",
    "carry",
    "interpolate",
]

FEATURES = ("coarse", "upsampled", "joined")
CHANNELS, HEAD, BINS, POOLED = 6, 16, 64, 16
WIDTHS, DEPTHS, WINDOWS = (48, 96, 192), (2, 2, 6), (0.16, 0.32, 0.64)


class Sampled(NamedTuple):
    """Values on a subset of the input's points."""

    features: Tensor  # (kept, dim)
    rows: Tensor  # (kept,): the input rows that they belong to
    offsets: Tensor  # (clouds + 1,) of the subset, on the CPU


def _linear(inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=bias)
    nn.init.normal_(layer.weight, std=0.02)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


class Stem(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.kpconv, self.norm = KPConv(CHANNELS, WIDTHS[0], reach=0.04), nn.BatchNorm1d(WIDTHS[0], momentum=0.02)

    def forward(self, features: Tensor, level: Level, neighbours: Tensor | None) -> Tensor:
        return leaky_relu(self.norm(self.kpconv(features, level.xyz, level.offsets, neighbours)), SLOPE, inplace=True)


class Attention(nn.Module):
    def __init__(self, width: int, window: float) -> None:
        super().__init__()
        self.window, self.qkv, self.proj = window, _linear(width, 3 * width), _linear(width, width)
        self.relative_pos_query_table, self.relative_pos_key_table, self.relative_pos_value_table = (
            nn.Parameter(0.02 * torch.randn(BINS, width // HEAD, HEAD, 3)) for _ in range(3)
        )

    def forward(self, features: Tensor, level: Level, partition: tuple[Tensor, Tensor]) -> Tensor:
        qkv = self.qkv(features).unflatten(1, (3, -1, HEAD))
        tables = torch.stack(
            [self.relative_pos_query_table, self.relative_pos_key_table, self.relative_pos_value_table]
        )
        return self.proj(ops.window_attention(qkv, tables, level.xyz, *partition, level.sparse, self.window).flatten(1))


class MLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc1, self.fc2 = _linear(width, 4 * width), _linear(4 * width, width)

    def forward(self, features: Tensor) -> Tensor:
        return self.fc2(gelu(self.fc1(features)))


class Block(nn.Module):
    """Attention, then an MLP. In training each point skips either with probability `drop`."""

    def __init__(self, width: int, window: float, drop: float) -> None:
        super().__init__()
        self.norm1, self.attn = nn.LayerNorm(width), Attention(width, window)
        self.norm2, self.mlp, self.drop = nn.LayerNorm(width), MLP(width), drop

    def forward(self, features: Tensor, level: Level, partition: tuple[Tensor, Tensor]) -> Tensor:
        features = self._add(features, self.attn(self.norm1(features), level, partition))
        return self._add(features, self.mlp(self.norm2(features)))

    def _add(self, features: Tensor, branch: Tensor) -> Tensor:
        if not (self.training and self.drop):
            return features + branch
        kept = features.new_empty(len(features), 1).bernoulli_(1 - self.drop) / (1 - self.drop)
        return torch.addcmul(features, branch, kept)


class Downsample(nn.Module):
    """A linear layer, then the maximum over each coarse point's 16 nearest fine ones."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(width), _linear(width, 2 * width, bias=False)

    def forward(self, features: Tensor, fine: Level, coarse: Level) -> Tensor:
        nearest = ops.knn(fine.xyz, POOLED, queries=coarse.xyz, offsets=fine.offsets, query_offsets=coarse.offsets)
        return ops.neighbour_max(self.linear(self.norm(features)), nearest.indices)


class Stage(nn.Module):
    def __init__(self, width: int, window: float, numbers: range, last: bool) -> None:
        super().__init__()
        self.window = window
        self.blocks = nn.ModuleList(Block(width, window, drop=0.3 * number / 11) for number in numbers)
        if not last:
            self.downsample = Downsample(width)

    def forward(self, features: Tensor, level: Level, coupled: bool) -> Tensor:
        both = partitions(level, self.window, coupled)
        for number, block in enumerate(self.blocks):
            features = block(features, level, both[number % 2])
        return features


class Backbone(nn.Module):
    """The part that pre-training trains. `StratifiedTransformer` describes the arguments."""

    def __init__(self, coupled: bool = False) -> None:
        super().__init__()
        self.coupled, self.stem = coupled, Stem()
        self.layers = nn.ModuleList(
            Stage(width, window, range(end - depth, end), last=width == WIDTHS[-1])
            for width, window, depth, end in zip(WIDTHS, WINDOWS, DEPTHS, accumulate(DEPTHS), strict=True)
        )

    def forward(
        self, points: Tensor, offsets: Tensor | None = None, neighbours: Tensor | None = None
    ) -> tuple[Sampled, Sampled]:
        """Return the outputs of the last two stages: 96 wide on a quarter of the points, 192 wide on a sixteenth."""
        points = as_float("points", points)
        if points.ndim != 2 or points.shape[1] != CHANNELS:
            raise ValueError(
                f"points must have shape (points, {CHANNELS}), that is xyz in metres and rgb in [0, 1], "
                f"not {tuple(points.shape)}"
            )
        offsets = as_offsets("offsets", offsets, points)
        check_offsets("offsets", offsets, len(points))
        levels = sample_levels(points[:, :3].detach().contiguous(), offsets, self.coupled)
        features, outputs = self.stem(points.roll(3, 1), levels[0], neighbours), []  # Colour comes first.
        for number, (stage, level) in enumerate(zip(self.layers, levels, strict=True)):
            features = stage(features, level, self.coupled)
            if number:
                outputs.append(Sampled(features, level.rows, level.offsets))
            if isinstance(downsample := getattr(stage, "downsample", None), Downsample):
                features = downsample(features, level, levels[number + 1])
        return outputs[0], outputs[1]


def carry(source: Sampled, target: Sampled, points: Tensor) -> Tensor:
    """Return the source's features on the target's points. Both are subsets of `points`."""
    return interpolate(
        source.features, points[source.rows, :3], points[target.rows, :3], source.offsets, target.offsets
    )


class StratifiedTransformer(nn.Module):
    """Features on a subset of the points.

    Args:
        features: "coarse" gives the last stage's output, 192 wide, on a sixteenth of the points. "upsampled"
            interpolates it to a quarter of them. "joined" puts the stage before in front of that: 288 wide.
        coupled: lay one grid of windows over the whole batch and round the sample sizes across it, as COSeg's release
            does. By default a cloud's features do not depend on its batch, and equal the release's for a batch of one.
    """

    def __init__(self, features: str = "upsampled", *, coupled: bool = False) -> None:
        super().__init__()
        check_choice("features", features, FEATURES)
        self.features, self.backbone = features, Backbone(coupled)
        self.dim = WIDTHS[2] + (WIDTHS[1] if features == "joined" else 0)

    def forward(self, points: Tensor, offsets: Tensor | None = None, *, neighbours: Tensor | None = None) -> Sampled:
        """Encode concatenated clouds (points, 6), xyz in metres and rgb in [0, 1], with offsets on the CPU.

        `neighbours` (points, k) replaces the stem's ball query, whose choice follows the order of the points.
        """
        fine, coarse = self.backbone(points, offsets, neighbours)
        return self.select(fine, coarse, points)

    def select(self, fine: Sampled, coarse: Sampled, points: Tensor) -> Sampled:
        """Return the chosen features, given the backbone's two results."""
        if self.features == "coarse":
            return coarse
        upsampled = carry(coarse, fine, points)
        return fine._replace(
            features=upsampled if self.features == "upsampled" else torch.cat([fine.features, upsampled], 1)
        )


def base_classifier(classes: int) -> nn.Sequential:
    """Return the pre-training head, which reads the last stage."""
    width = WIDTHS[2]
    return nn.Sequential(_linear(width, width), nn.BatchNorm1d(width), nn.ReLU(), _linear(width, classes))


class StratifiedSegmenter(nn.Module):
    """The backbone under its pre-training head. `classes` counts the background."""

    def __init__(self, classes: int, *, coupled: bool = False) -> None:
        super().__init__()
        self.backbone = Backbone(coupled)
        self.classifier = base_classifier(classes)

    def forward(self, points: Tensor, offsets: Tensor | None = None) -> Sampled:
        """Return logits (kept, classes) on a sixteenth of the points."""
        coarse = self.backbone(points, offsets)[1]
        return coarse._replace(features=self.classifier(coarse.features))
