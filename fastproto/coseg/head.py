"""COSeg's head: prototypes, correlations, base prototypes and the losses."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize, pad

from fastproto import ops, prototypes
from fastproto.checks import check_positive
from fastproto.coseg.layers import DIM, DROPOUT, Augmentation, Decoder, mlp
from fastproto.encoders.stratified import WIDTHS, base_classifier
from fastproto.method import Clouds
from fastproto.ops.arguments import as_float, full_precision

SLOTS, MOMENTUM, BACKGROUND_WEIGHT = 100, 0.005, 0.1


class Head(nn.Module):
    """All of COSeg but its encoder. A row of its input is a point's xyz, then the encoder's 288 "joined" features.

    `COSeg` describes the arguments.
    """

    base_prototypes: Tensor

    def __init__(self, ways: int, base_classes: int, layers: int, xavier_everywhere: bool) -> None:
        super().__init__()
        check_positive(ways=ways, base_classes=base_classes, layers=layers)
        self.ways, self.projection = ways, mlp(WIDTHS[1] + WIDTHS[2], 4 * DIM, DIM, DROPOUT)
        self.reduce_background = mlp(SLOTS * ways, 4 * SLOTS * ways, SLOTS) if ways > 1 else nn.Identity()
        self.embedding = nn.Linear(SLOTS, DIM)
        self.layers, self.decoder = nn.ModuleList(Augmentation() for _ in range(layers)), Decoder(ways)
        self.register_buffer("base_prototypes", torch.zeros(base_classes, DIM))
        for name, tensor in [*self.named_parameters(), ("K_points", self.decoder.kpconv.K_points)]:
            if name.startswith("layers") and name.endswith("merge.weight"):
                tensor.detach().copy_(torch.tensor([[[1.0], [0.0]]]))
            elif tensor.ndim > 1 and (xavier_everywhere or not (".norm." in name or name == "K_points")):
                nn.init.xavier_uniform_(tensor)
        self.classifier = base_classifier(base_classes + 1)  # Pre-training's, which fine-tuning keeps training.

    def forward(self, support: Clouds, query: Tensor, offsets: Tensor) -> Tensor:
        """Return logits (points, ways + 1) for the concatenated query clouds."""
        slots, features = self.prototypes(support, self._project(support.features)), self._project(query)
        return self._logits(slots, features, query[:, :3], offsets, self.guidance(features))

    def episode_loss(self, support: Clouds, query: Clouds, *, calibrate: bool = True) -> Tensor:
        """Return the weighted cross-entropy of the query. In training mode, first update the base prototypes."""
        if support.base_labels is None or query.base_labels is None:
            raise ValueError("COSeg's loss needs the base_labels of the support and of the query")
        examples, features = self._project(support.features), self._project(query.features)
        slots, guidance = self.prototypes(support, examples), None
        if self.training:
            self.remember(features, query.base_labels, query.offsets)
            self.remember(examples, support.base_labels, support.offsets)
        if calibrate:
            classes = torch.arange(1, len(self.base_prototypes) + 1, device=features.device)
            targets = (torch.where(support.labels > 0, support.base_labels, 0)[:, None] == classes).any(0)
            guidance = self.guidance(features, targets)
        return _episode_loss(
            self._logits(slots, features, query.features[:, :3], query.offsets, guidance), query.labels
        )

    def prototypes(self, support: Clouds, features: Tensor) -> Tensor:
        """Return (ways + 1, 100, 192), background first, with zeros where a support cloud has too few points."""
        clouds = len(support.offsets) - 1
        shots, spare = divmod(clouds, self.ways)
        if support.ways != self.ways:
            raise ValueError(f"these COSeg weights serve {self.ways}-way episodes, not {support.ways}-way ones")
        if spare or not 1 <= shots <= SLOTS:
            raise ValueError(f"the support needs 1 to {SLOTS} clouds for each way alike, not {clouds}")
        numbers = ops.cloud_groups(features, support.labels, self.ways + 1, support.offsets)
        cloud, count = numbers // (self.ways + 1), SLOTS // shots
        groups = torch.where(numbers < 0, -1, (support.labels == cloud // shots + 1) * clouds + cloud)
        located = torch.cat([support.features[:, :3].detach(), features], 1)
        rows, sizes = prototypes.sort_by_group(located, groups, 2 * clouds)
        seeds = prototypes.farthest_rows(rows[:, :3], sizes, [count if size > count else 0 for size in sizes])
        sets = [
            _clustered(part, rows[picks, 3:]) if len(picks) else pad(part, (0, 0, 0, count - len(part)))
            for part, picks in zip(rows[:, 3:].split(sizes), seeds, strict=True)
        ]
        background, foreground = pad(torch.cat(sets).view(2, self.ways, -1, DIM), (0, 0, 0, SLOTS % shots))
        return torch.cat([self.reduce_background(background.flatten(0, 1).T).T[None], foreground])

    def guidance(self, features: Tensor, left_out: Tensor | None = None) -> Tensor:
        """Return each point's largest cosine to a base prototype, of those that are not `left_out` (base_classes,)."""
        cosines = _cosines(features, self.base_prototypes)
        return (cosines if left_out is None else cosines.masked_fill(left_out, -1)).amax(1)

    @torch.no_grad()
    def remember(self, features: Tensor, base_labels: Tensor, offsets: Tensor) -> None:
        """Move the base prototypes towards the class means of each cloud in turn."""
        rows, classes, clouds = self.base_prototypes, len(self.base_prototypes) + 1, len(offsets) - 1
        groups = ops.cloud_groups(features, base_labels, classes, offsets)
        means, sizes = prototypes.group_means(features, groups, clouds * classes)
        for mean, size in zip(means.view(clouds, classes, DIM), sizes.view(clouds, classes, 1), strict=True):
            moved = torch.where(rows.any(1, keepdim=True), rows.lerp(mean[1:], MOMENTUM), mean[1:])
            rows.copy_(torch.where(size[1:] > 0, moved, rows))

    def _project(self, rows: Tensor) -> Tensor:
        return as_float("features", self.projection(rows[:, 3:]))

    def _logits(self, slots: Tensor, query: Tensor, xyz: Tensor, offsets: Tensor, guidance: Tensor | None) -> Tensor:
        cosines = _cosines(query, slots.flatten(0, 1)).view(-1, self.ways + 1, SLOTS).transpose(0, 1)
        logits = [cosines[:, :0, 0].T]
        for cloud in (slice(begin, end) for begin, end in pairwise(offsets.tolist()) if end > begin):
            correlations = as_float("correlations", self.embedding(cosines[:, cloud].contiguous())).relu()
            for layer in self.layers:
                correlations = layer(correlations, None if guidance is None else guidance[cloud])
            logits.append(as_float("logits", self.decoder(correlations, xyz[cloud].detach())))
        return torch.cat(logits)


def _clustered(features: Tensor, seeds: Tensor) -> Tensor:
    means, sizes = prototypes.cluster_means(features, seeds)
    return torch.where(sizes[:, None] > 0, means, seeds)


def _cosines(features: Tensor, others: Tensor) -> Tensor:
    with full_precision(features):
        return normalize(features, eps=1e-8) @ normalize(others.to(features.dtype), eps=1e-8).T


def _episode_loss(logits: Tensor, labels: Tensor) -> Tensor:
    labels = prototypes.reachable(logits, labels)
    weights = torch.where(labels == 0, BACKGROUND_WEIGHT, (labels > 0).to(logits.dtype))
    losses = cross_entropy(logits, labels, ignore_index=-1, reduction="none")
    return (weights * losses).sum() / weights.sum().clamp_min(BACKGROUND_WEIGHT)
