"""The two baselines: farthest points with the nearest one deciding, and one mean prototype per class."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fastproto import ops
from fastproto.checks import check_choice, check_positive
from fastproto.method import Clouds, occupied
from fastproto.ops.arguments import as_float, full_precision
from fastproto.prototypes import Classifier, farthest_rows, group_means, pack, sort_by_group


class FarthestPoints(Classifier):
    """FPS + min-dist: a class's prototypes are its farthest points in feature space.

    Args:
        prototypes: how many to take; a smaller class gives all its points.
        start: the first pick, counted within each class and wrapping round at its end.
        pool_shots: take them from all support clouds together, and not from each cloud in turn.
    """

    def __init__(self, prototypes: int = 100, start: int = 0, pool_shots: bool = False) -> None:
        super().__init__()
        check_positive(prototypes=prototypes)
        self.count, self.start, self.pool_shots = prototypes, start, pool_shots

    def prototypes(self, support: Clouds) -> Tensor:
        classes = support.ways + 1
        offsets, clouds = (None, 1) if self.pool_shots else (support.offsets, len(support.offsets) - 1)
        groups = ops.cloud_groups(support.features, support.labels, classes, offsets)
        rows, sizes = sort_by_group(support.features, groups, clouds * classes)
        if self.start:
            rows = torch.cat([group.roll(-self.start, 0) for group in rows.split(sizes)])
        picks = farthest_rows(rows, sizes, [min(size, self.count) for size in sizes])
        return pack([rows[torch.cat(picks[label::classes])] for label in range(classes)])

    def logits(self, prototypes: Tensor, query: Tensor) -> Tensor:
        return -ops.min_distance(query, prototypes).distances


class ProtoNet(Classifier):
    """A class's prototype is its mean in each support cloud, averaged over the clouds that hold it.

    Args:
        metric: logits are `scale` times the cosine ("cosine"), or the negated squared distance ("euclidean").
    """

    def __init__(self, metric: str = "cosine", scale: float = 15.0) -> None:
        super().__init__()
        check_choice("metric", metric, ("cosine", "euclidean"))
        check_positive(scale=scale)
        self.metric, self.scale = metric, scale

    def prototypes(self, support: Clouds) -> Tensor:
        shape = (len(support.offsets) - 1, support.ways + 1)
        groups = ops.cloud_groups(support.features, support.labels, shape[1], support.offsets)
        means, sizes = group_means(support.features, groups, shape[0] * shape[1])
        holders = (sizes > 0).view(shape).sum(0)[:, None]
        return torch.where(holders > 0, means.unflatten(0, shape).sum(0) / holders.clamp_min(1), torch.inf)[:, None]

    def logits(self, prototypes: Tensor, query: Tensor) -> Tensor:
        present, query = occupied(prototypes), as_float("query", query)
        means = torch.where(present[..., None], prototypes, 0)
        if self.metric == "euclidean":
            logits = -ops.min_distance(query, means).distances.square()
        else:
            with full_precision(query):
                logits = self.scale * normalize(query, dim=1) @ normalize(means[:, 0], dim=1).T
        return torch.where(present[:, 0], logits, -torch.inf)
