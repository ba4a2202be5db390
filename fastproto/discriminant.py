"""Whiten by the covariance that all classes share, calibrate against the base classes, and refine on the query."""

import torch
from torch import Tensor, nn

from fastproto import ops
from fastproto.checks import check_positive
from fastproto.method import Clouds, Method, occupied
from fastproto.ops.arguments import as_float, full_precision
from fastproto.prototypes import cross_entropy, pack, sort_by_group

HIDDEN = 64
GAIN = 30.0  # the classifier's weights are stored this much smaller than they act, to learn within WARM's short recipe
SHARPNESS = 10.0  # logits over the distance between two class means
CALIBRATION = 4.0  # logits per unit of log overlap
LEAST_OVERLAP = 0.01  # bounds what the base classifier can hold against a point
PRIOR = 0.02  # the weight of the support in a refined mean, as a share of the query's points
MARGIN = 0.7  # by which a way must beat the background


def compress(features: Tensor) -> Tensor:
    """Return the signed square root, which keeps a few strong channels from deciding every distance."""
    features = as_float("features", features)
    return features * (features.abs() + 1e-6).rsqrt_()


def leads(query: Tensor, means: Tensor, inverse_root: Tensor, present: Tensor) -> Tensor:
    """Return how far each point lies, once whitened, along the line from a class's nearest rival to the class.

    The result (points, classes) is 1/2 at the class's mean and -1/2 at the rival's.
    """
    centre = means.sum(0) / present.sum().clamp_min(1)
    white = (means - centre) @ inverse_root
    directions = inverse_root @ white.T
    scores = torch.addmm(-centre @ directions - white.square().sum(1) / 2, query, directions)
    best, second = scores.masked_fill(~present, -torch.inf).topk(2, dim=1).indices.split(1, dim=1)
    classes = torch.arange(len(means), device=query.device)
    rivals = torch.where((best == classes) & present[second], second, best)
    gaps = torch.cdist(white, white, compute_mode="donot_use_mm_for_euclid_dist").square()[classes, rivals]
    return torch.where(gaps > 0, (scores - scores.gather(1, rivals)) / gaps.clamp_min(1e-30), 0)


class Discriminant(Method):
    """All query points of one call refine the class means together, and so affect each other.

    Args:
        prototypes: support points kept of each class, evenly spaced over all its shots.
        ridge: added to the shared covariance, relative to its mean variance.
        base_classes: how many there are. Training needs the clouds' `base_labels`.
    """

    def __init__(self, dim: int = 192, prototypes: int = 512, ridge: float = 1.0, base_classes: int = 6) -> None:
        super().__init__()
        check_positive(prototypes=prototypes, ridge=ridge, base_classes=base_classes)
        self.count, self.ridge = prototypes, ridge
        self.hidden, self.output = nn.Linear(dim, HIDDEN), nn.Linear(HIDDEN, base_classes + 1)
        for parameter in (*self.hidden.parameters(), *self.output.parameters()):
            parameter.data /= GAIN

    def prototypes(self, support: Clouds) -> Tensor:
        labels = ops.cloud_groups(support.features, support.labels, support.ways + 1)
        rows, sizes = sort_by_group(support.features, labels, support.ways + 1)
        steps = torch.arange(self.count, device=rows.device)
        kept = (own if len(own) <= self.count else own[steps * len(own) // self.count] for own in rows.split(sizes))
        return pack([compress(own) for own in kept])

    def logits(self, prototypes: Tensor, query: Tensor) -> Tensor:
        query, slots = compress(query), occupied(prototypes)
        prototypes, present = torch.where(slots[..., None], prototypes, 0), slots.any(1)
        classes = torch.arange(len(prototypes), device=query.device)
        labels = torch.where(slots, classes[:, None], -1).flatten()
        with full_precision(query):
            means, covariances, _ = ops.class_moments(prototypes.flatten(0, 1), labels, len(classes))
            # Classes of single points have no covariance, and are then told apart by plain distance.
            shared = covariances.sum(0) + 1e-12 * torch.eye(query.shape[1], device=query.device)
            inverse_root = ops.matrix_roots(shared, ridge=self.ridge).inverse_root

            calibration = self._calibration(prototypes, slots, query).masked_fill(~present, -torch.inf)
            first = SHARPNESS / 2 * leads(query, means, inverse_root, present) + calibration

            # The query's surest points of each class move its mean, away from the support's own look.
            sureness, prior = (first / 2).softmax(1).square(), PRIOR * max(len(query), 1)
            means = (sureness.T @ query + prior * means) / (sureness.sum(0)[:, None] + prior)
            return SHARPNESS / 2 * leads(query, means, inverse_root, present) + calibration - MARGIN * (classes > 0)

    def loss(self, prototypes: Tensor, support: Clouds, query: Clouds) -> Tensor:
        """Only the classifier of base classes learns."""
        return self._base_loss(support) + self._base_loss(query)

    def _calibration(self, prototypes: Tensor, slots: Tensor, query: Tensor) -> Tensor:
        """A point that looks like other base classes than a way's support does is unlikely to be of that way."""
        shares = slots / slots.sum(1, keepdim=True).clamp_min(1)
        profiles = (self._base_logits(prototypes).softmax(2) * shares[..., None]).sum(1)
        overlap = (self._base_logits(query).log_softmax(1) / 2).exp() @ profiles[1:].clamp_min(1e-12).sqrt().T
        return nn.functional.pad(CALIBRATION * (overlap + LEAST_OVERLAP).log(), (1, 0))

    def _base_loss(self, clouds: Clouds) -> Tensor:
        if clouds.base_labels is None:
            raise ValueError("discriminant learns the base classes: give the clouds' base_labels")
        ignored = ops.cloud_groups(clouds.features, clouds.labels, clouds.ways + 1) < 0
        features = compress(clouds.features.masked_fill(ignored[:, None], 0))
        with full_precision(features):
            return cross_entropy(self._base_logits(features), clouds.base_labels.masked_fill(ignored, -1))

    def _base_logits(self, features: Tensor) -> Tensor:
        return GAIN * self.output(nn.functional.layer_norm(self.hidden(features), (HIDDEN,), eps=1e-12).relu())
