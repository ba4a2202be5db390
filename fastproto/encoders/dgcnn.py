"""DGCNN as AttMPTI and QGE use it: three EdgeConv stages with no spatial transformer."""

import torch
from torch import Tensor, nn

from fastproto.checks import check_choice
from fastproto.encoders.layers import EdgeConv, Pointwise, SelfAttention
from fastproto.ops.arguments import as_float, as_offsets

FEATURES = ("edges", "attention", "linear")
CHANNELS, WIDTH, CONTEXT, NEIGHBOURS = 9, 64, 256, 20


class Backbone(nn.Module):
    """The part that pre-training trains. Its `mlp` takes the result of `forward`, and runs only where it is needed."""

    def __init__(self) -> None:
        super().__init__()
        self.stages = nn.ModuleList(EdgeConv(inputs, WIDTH, NEIGHBOURS) for inputs in (CHANNELS, WIDTH, WIDTH))
        self.mlp = nn.Sequential(Pointwise(3 * WIDTH, 512), Pointwise(512, CONTEXT))

    def forward(self, points: Tensor, offsets: Tensor) -> Tensor:
        """Return the stages' outputs side by side, (points, 192)."""
        features, levels = as_float("points", points), []
        if features.ndim != 2 or features.shape[1] != CHANNELS:
            raise ValueError(
                f"points must have shape (points, {CHANNELS}), that is xyz, rgb and xyz scaled to [0, 1], "
                f"not {tuple(points.shape)}"
            )
        for stage in self.stages:
            features = stage(features, offsets)
            levels.append(features)
        return torch.cat(levels, 1)


class DGCNN(nn.Module):
    """Per-point features, 192 wide.

    Args:
        features: "edges" gives the three EdgeConv outputs, and needs nothing but a pre-trained backbone. "attention"
            gives AttMPTI's few-shot feature: the first EdgeConv output, self-attention and a base learner. "linear"
            has a linear map in place of the attention.
    """

    dim = 3 * WIDTH

    def __init__(self, features: str = "edges") -> None:
        super().__init__()
        check_choice("features", features, FEATURES)
        self.features, self.backbone = features, Backbone()
        if features == "attention":
            self.attention = SelfAttention(CONTEXT, WIDTH)
        if features == "linear":
            self.linear = nn.Linear(CONTEXT, WIDTH, bias=False)
        if features != "edges":
            self.base = nn.Sequential(
                Pointwise(CONTEXT, 128, bias=True, slope=0), Pointwise(128, WIDTH, bias=True, slope=1)
            )

    def forward(self, points: Tensor, offsets: Tensor | None = None) -> Tensor:
        """Return features (points, 192) for concatenated clouds (points, 9) with offsets (clouds + 1,) on the CPU."""
        offsets = as_offsets("offsets", offsets, points)
        edges = self.backbone(points, offsets)
        if self.features == "edges":
            return edges
        context = self.backbone.mlp(edges)
        mapped = self.attention(context, offsets) if self.features == "attention" else self.linear(context)
        return torch.cat([edges[:, :WIDTH], mapped, self.base(context)], 1)


class DGCNNSegmenter(nn.Module):
    """The backbone under its pre-training head. `classes` counts the background."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.backbone = Backbone()
        self.head = nn.Sequential(
            Pointwise(3 * WIDTH + CONTEXT, 256),
            Pointwise(256, 128, bias=True),
            nn.Dropout(0.3),
            nn.Linear(128, classes),
        )

    def forward(self, points: Tensor, offsets: Tensor | None = None) -> Tensor:
        """Return logits (points, classes), from each point's EdgeConv outputs and its cloud's largest context."""
        offsets = as_offsets("offsets", offsets, points)
        edges = self.backbone(points, offsets)
        clouds = self.backbone.mlp(edges).split(offsets.diff().tolist())
        pooled = [cloud.max(0).values.expand_as(cloud) if len(cloud) else cloud for cloud in clouds]
        return self.head(torch.cat([edges, torch.cat(pooled)], 1))
