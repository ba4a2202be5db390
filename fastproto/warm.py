"""WARM: whiten each class, cross-attend to it from learned tokens, and colour the result (arXiv 2509.13907)."""

import torch
from torch import Tensor, nn

from fastproto import ops
from fastproto.checks import check_choice, check_not_negative, check_positive
from fastproto.method import Clouds, Method, occupied
from fastproto.ops.arguments import as_float, full_precision

ALIGNMENTS = ("whiten", "standardise", "centre", "none")


class WARM(nn.Module):
    """Make `tokens` prototypes for each class of a support set.

    Args:
        dim: the width of the features.
        tokens: prototypes per class. Background, class 0, has one learned set, and all other classes share another.
        classes: background included.
        alignment: what is taken out of each class before attention: its mean and covariance ("whiten"), its mean and
            variances ("standardise"), its mean ("centre"), or nothing ("none").
        restore: whether to put it back afterwards.
        ridge: added to the covariance, relative to the mean variance.
    """

    def __init__(
        self,
        dim: int = 192,
        tokens: int = 100,
        classes: int = 2,
        *,
        alignment: str = "whiten",
        restore: bool = True,
        ridge: float = 1e-4,
    ) -> None:
        super().__init__()
        check_choice("alignment", alignment, ALIGNMENTS)
        check_positive(dim=dim, tokens=tokens, classes=classes)
        self.classes, self.alignment, self.restore, self.ridge = classes, alignment, restore, ridge
        self.tokens = nn.Parameter(torch.empty(2, tokens, dim))
        # A key bias would move all of a token's scores alike, which the softmax undoes.
        self.query, self.key, self.value = nn.Linear(dim, dim), nn.Linear(dim, dim, bias=False), nn.Linear(dim, dim)
        for matrix in (*self.tokens.data, self.query.weight, self.key.weight, self.value.weight):
            nn.init.xavier_uniform_(matrix)
        for bias in (self.query.bias, self.value.bias):
            nn.init.zeros_(bias)

    def forward(
        self, features: Tensor, labels: Tensor, classes: int | None = None, *, offsets: Tensor | None = None
    ) -> Tensor:
        """Return prototypes (classes, tokens, dim); those of an empty class are +inf.

        Args:
            features: (points, dim).
            labels: (points,), in -1..classes - 1.
            classes: overrides the constructor's; no weight depends on it.
            offsets: (shots + 1,), on the CPU. Prototypes are then made per shot, and averaged over the shots that
                hold the class.
        """
        prototypes = self.per_cloud(features, labels, classes, offsets=offsets)
        if len(prototypes) == 1:
            return prototypes[0]
        present = prototypes[..., :1, :1] != torch.inf
        holders = present.sum(0)
        return torch.where(holders > 0, torch.where(present, prototypes, 0).sum(0) / holders.clamp_min(1), torch.inf)

    def per_cloud(
        self, features: Tensor, labels: Tensor, classes: int | None = None, *, offsets: Tensor | None = None
    ) -> Tensor:
        """Return each cloud's own prototypes, (clouds, classes, tokens, dim): many episodes in one call."""
        classes = self.classes if classes is None else classes
        features = as_float("features", features)
        if features.ndim != 2 or features.shape[1] != self.tokens.shape[2]:
            raise ValueError(f"features must have shape (points, {self.tokens.shape[2]}), not {tuple(features.shape)}")
        clouds = 1 if offsets is None else len(offsets) - 1
        groups = labels if offsets is None else ops.cloud_groups(features, labels, classes, offsets)
        with full_precision(features):
            prototypes, count = self._attend(features, groups, classes, clouds)
        return torch.where((count > 0)[:, None, None], prototypes, torch.inf).unflatten(0, (clouds, classes))

    def queries_and_keys(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the foreground's queries (tokens, dim) and the keys (points, dim) of one class's points."""
        moments = ops.class_moments(features, features.new_zeros(len(features), dtype=torch.int64), 1)
        mean, _, inverse_root = self._align(moments.mean, moments.covariance)
        return self.query(self.tokens[1]), self.key((features - mean) @ inverse_root[0])

    def _attend(self, features: Tensor, groups: Tensor, classes: int, shots: int) -> tuple[Tensor, Tensor]:
        """Return the prototypes and the size of each (shot, class) group."""
        mean, covariance, count = ops.class_moments(features, groups, shots * classes)
        mean, root, inverse_root = self._align(mean, covariance)
        # The key projection moves to the query side, so no per-point key is ever stored.
        tokens: Tensor = self.tokens
        queries = self.query(tokens) @ self.key.weight
        if (classes, shots) != (2, 1):
            tokens, queries = (
                torch.cat([pair[:1], pair[1:].expand(classes - 1, -1, -1)]).repeat(shots, 1, 1)
                for pair in (tokens, queries)
            )
        attended = tokens + self.value(ops.whitened_attention(queries, features, groups, mean, inverse_root))
        return torch.baddbmm(mean[:, None], attended, root) if self.restore else attended, count

    def _align(self, mean: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the shift, the scale and the inverse scale of each group."""
        if self.alignment == "whiten":
            return mean, *ops.matrix_roots(covariance, ridge=self.ridge)
        if self.alignment == "standardise":
            return mean, *ops.matrix_roots(covariance.diagonal(dim1=1, dim2=2).diag_embed(), ridge=self.ridge)
        identity = torch.ones_like(mean).diag_embed()
        return mean if self.alignment == "centre" else torch.zeros_like(mean), identity, identity


def episode_distances(prototypes: Tensor, features: Tensor, offsets: Tensor) -> Tensor:
    """Return distances (points, classes) from each query cloud to its own prototypes (clouds, classes, tokens, dim)."""
    if prototypes.ndim != 4 or len(prototypes) != len(offsets) - 1:
        wanted = f"({len(offsets) - 1} clouds, classes, tokens, dim)"
        raise ValueError(f"prototypes must have shape {wanted}, not {tuple(prototypes.shape)}")
    clouds = ops.cloud_groups(features, features.new_zeros(len(features), dtype=torch.int64), 1, offsets)
    return torch.stack([ops.two_way_distance(features, clouds, own).to_prototype for own in prototypes.unbind(1)], 1)


def margin_loss(prototypes: Tensor, features: Tensor, labels: Tensor) -> Tensor:
    """Return the sum over query points of how much farther their own class is than the nearest other.

    Ignored points, and the points of a class without prototypes, take no part.
    """
    distances = ops.min_distance(features, prototypes).distances
    labels = ops.cloud_groups(distances, labels, len(prototypes))
    column = labels.clamp_min(0)[:, None]
    own, other = distances.gather(1, column)[:, 0], distances.scatter(1, column, torch.inf).min(1).values
    counted = (labels >= 0) & occupied(prototypes).any(1)[column[:, 0]]
    return torch.where(counted, own - other, 0).relu().sum()


def simplification_loss(prototypes: Tensor, features: Tensor, labels: Tensor) -> Tensor:
    """Return how badly each class's prototypes and support points cover each other, averaged over classes.

    A class scores the mean distance from a point to its nearest prototype, plus the mean and the largest distance
    from a prototype to its nearest point. A class without points or prototypes takes no part.
    """
    nearest = ops.two_way_distance(features, labels, prototypes)
    members = torch.arange(len(prototypes), device=labels.device)[:, None] == labels
    slots = nearest.nearest_point >= 0
    from_points = torch.where(members & (nearest.nearest_prototype >= 0), nearest.to_prototype, 0).sum(1)
    from_slots = torch.where(slots, nearest.to_point, 0)
    means = from_points / members.sum(1).clamp_min(1) + from_slots.sum(1) / slots.sum(1).clamp_min(1)
    return (means + from_slots.amax(1)).sum() / slots.any(1).sum().clamp_min(1)


def warm_loss(
    prototypes: Tensor,
    support_features: Tensor,
    support_labels: Tensor,
    query_features: Tensor,
    query_labels: Tensor,
    *,
    simplification: float = 0.5,
) -> Tensor:
    """Return the margin loss on the query plus `simplification` times the simplification loss on the support."""
    margin = margin_loss(prototypes, query_features, query_labels)
    return margin + simplification * simplification_loss(prototypes, support_features, support_labels)


class WarmMethod(Method):
    """WARM's prototypes, classification by the nearest one, and WARM's loss."""

    def __init__(
        self,
        dim: int = 192,
        tokens: int = 100,
        alignment: str = "whiten",
        restore: bool = True,
        ridge: float = 1e-4,
        simplification: float = 0.5,
    ) -> None:
        super().__init__()
        check_not_negative(simplification=simplification)
        self.warm = WARM(dim, tokens, alignment=alignment, restore=restore, ridge=ridge)
        self.simplification = simplification

    def prototypes(self, support: Clouds) -> Tensor:
        offsets = support.offsets if len(support.offsets) > 2 else None
        return self.warm(support.features, support.labels, support.ways + 1, offsets=offsets)

    def logits(self, prototypes: Tensor, query: Tensor) -> Tensor:
        return -ops.min_distance(query, prototypes).distances

    def loss(self, prototypes: Tensor, support: Clouds, query: Clouds) -> Tensor:
        return warm_loss(
            prototypes,
            support.features,
            support.labels,
            query.features,
            query.labels,
            simplification=self.simplification,
        )
