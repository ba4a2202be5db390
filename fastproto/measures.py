"""The measures by which the two papers explain their methods."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize


class Dispersion(NamedTuple):
    """Mean Euclidean distances. One that no pair of instances defines is NaN."""

    same_class: float  # between the means of two instances of one class
    other_class: float  # between the means of instances of two classes
    within: float  # from a row to the mean of its instance


class Errors(NamedTuple):
    """Counts of wrong points."""

    false_positives: int  # background taken for a way
    false_negatives: int  # a way taken for background
    confusions: int  # one way taken for another


def attention_maps(queries: Tensor, keys: Tensor) -> Tensor:
    """Return each token's weights (tokens, points), for the result of `WARM.queries_and_keys`."""
    return (queries @ keys.T * keys.shape[1] ** -0.5).softmax(1)


def attention_entropy(maps: Tensor) -> float:
    """Return the tokens' mean entropy: 0 if each looks at one point, 1 if at all alike."""
    points = maps.shape[1]
    return torch.special.entr(maps).sum(1).mean().item() / math.log(points) if points > 1 else 0.0


def attention_diversity(maps: Tensor) -> float:
    """Return one minus the mean cosine between the maps of two different tokens; 0 for a single token."""
    # Between unit vectors, half the squared distance is one minus the cosine.
    return torch.pdist(normalize(maps, dim=1)).square().mean().item() / 2 if len(maps) > 1 else 0.0


def query_key_distance(queries: Tensor, keys: Tensor) -> float:
    """Return the mean distance over all pairs of a query (tokens, dim) and a key (points, dim)."""
    return torch.cdist(queries.double(), keys.double()).mean().item()


def radius(rows: Tensor) -> float:
    """Return the mean distance of the rows (count, dim) from their mean."""
    return (rows - rows.mean(0)).norm(dim=1).mean().item()


def dispersion(instances: Sequence[Tensor], classes: Sequence[int]) -> Dispersion:
    """Measure instances, each the features (points, dim) of one class in one cloud."""
    if len(instances) != len(classes) or not all(map(len, instances)) or not instances:
        raise ValueError("instances must be one or more tensors with at least one row, and classes name each one's")
    distances = torch.pdist(torch.stack([rows.mean(0) for rows in instances])).cpu()
    same = torch.pdist(torch.tensor(classes, dtype=torch.float64)[:, None]) == 0
    within = sum(map(radius, instances)) / len(instances)
    return Dispersion(distances[same].mean().item(), distances[~same].mean().item(), within)


def error_kinds(predicted: Tensor, truth: Tensor) -> Errors:
    """Count the wrong labels by kind. 0 is background, and points whose truth is -1 are left out."""
    if predicted.shape != truth.shape:
        raise ValueError(f"predicted has shape {tuple(predicted.shape)}, and truth {tuple(truth.shape)}")
    wrong = (predicted != truth) & (truth >= 0)
    kinds = (truth == 0, predicted == 0, (truth > 0) & (predicted > 0))
    return Errors(*(int((wrong & kind).sum()) for kind in kinds))
