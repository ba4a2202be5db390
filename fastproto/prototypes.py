"""What the prototype methods share: sets of rows by class, their means, and a loss that allows for absent classes."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from fastproto import ops
from fastproto.method import Clouds, Method, occupied
from fastproto.ops.arguments import as_float


def sort_by_group(features: Tensor, groups: Tensor, count: int) -> tuple[Tensor, list[int]]:
    """Return the rows of groups 0..count - 1, each in its own order, and the groups' sizes. Group -1 is left out."""
    ignored, *sizes = torch.bincount(groups + 1, minlength=count + 1).tolist()
    return as_float("features", features).index_select(0, groups.argsort(stable=True)[ignored:]), sizes


def farthest_rows(rows: Tensor, sizes: list[int], counts: list[int]) -> list[Tensor]:
    """Return, for each group of sorted rows, the indices of its `counts` farthest ones, starting from its first."""
    picks = ops.farthest_point_sample(rows, counts, offsets=[0, *accumulate(sizes)])
    return [group[:count] for group, count in zip(picks, counts, strict=True)]


def group_means(features: Tensor, groups: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the mean (count, dim) and the size (count,) of each group. An empty group's mean is zero."""
    # Summing sorted bags is repeatable on a GPU, where index_add is not. The first bag takes the rows of group -1.
    groups, order = groups.sort(stable=True)
    bounds = torch.searchsorted(groups, torch.arange(-1, count + 1, device=groups.device))
    sums = functional.embedding_bag(order, as_float("features", features), bounds[:-1], mode="sum")[1:]
    sizes = bounds.diff()[1:]
    return sums / sizes.clamp_min(1)[:, None], sizes


def cluster_means(rows: Tensor, seeds: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and the number of the rows nearest to each seed. A seed that repeats an earlier one has none."""
    nearest = ops.min_distance(rows.detach(), seeds.detach()[None]).indices[:, 0]
    return group_means(rows, nearest, len(seeds))


def pack(sets: Sequence[Tensor]) -> Tensor:
    """Return each class's prototypes (count, dim) as one tensor (classes, slots, dim), padded with +inf."""
    spare = sets[0].new_zeros(1, sets[0].shape[1])  # keeps one slot when every class is empty
    return pad_sequence([*sets, spare], batch_first=True, padding_value=torch.inf)[:-1]


def unpack(prototypes: Tensor) -> list[Tensor]:
    """Return each class's prototypes without its empty slots."""
    slots = occupied(prototypes)
    return list(prototypes[slots].split(slots.sum(1).tolist()))


def reachable(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the labels, with -1 in place of a class that has no prototype and so a logit of -inf."""
    labels = ops.cloud_groups(logits, labels, logits.shape[1])
    return labels.masked_fill(logits.gather(1, labels.clamp_min(0)[:, None])[:, 0] == -torch.inf, -1)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the mean cross-entropy of the points that are labelled and can be predicted; zero if there are none."""
    labels = reachable(logits, labels)
    counted = labels >= 0
    logits = torch.where(counted[:, None], logits, 0)
    return functional.cross_entropy(logits, labels, ignore_index=-1, reduction="sum") / counted.sum().clamp_min(1)


class Classifier(Method):
    """A method that is trained by the cross-entropy of its logits."""

    def loss(self, prototypes: Tensor, support: Clouds, query: Clouds) -> Tensor:
        return cross_entropy(self.logits(prototypes, query.features), query.labels)
