"""WARM+: WARM on square-rooted features, calibrated against the base classes and refined on the query itself."""

import torch
from torch import Tensor, nn

from fastproto import ops
from fastproto.method import Clouds, Method, occupied
from fastproto.ops.arguments import as_float, full_precision
from fastproto.prototypes import check_positive, cross_entropy
from fastproto.warm import WarmMethod

HIDDEN = 64
GAIN = 30.0  # the classifier's weights are stored this much smaller than they act, to learn within WARM's short recipe
SHARPNESS = 20.0  # logits per unit of contrast between two distances
LEAST_OVERLAP = 0.01  # bounds what the base classifier can hold against a point
PRIOR = 0.01  # the weight of the support in a refined prototype, as a share of the query's points
BIAS = 0.7  # gives back what calibration, never positive, takes from a typical point of the class


def compress(features: Tensor) -> Tensor:
    """Return the signed square root, which keeps a few strong channels from deciding every distance."""
    features = as_float("features", features)
    return features * (features.abs() + 1e-6).rsqrt_()


def _compressed(clouds: Clouds) -> Clouds:
    """Ignored points are zeroed, as they may hold anything."""
    return clouds._replace(features=compress(torch.where(clouds.labels[:, None] >= 0, clouds.features, 0)))


def contrast(query: Tensor, prototypes: Tensor) -> Tensor:
    """Return logits (points, classes) for how much nearer each class is than the background, whatever the scale."""
    distances = ops.min_distance(query, prototypes).distances
    background = distances[:, :1]
    return SHARPNESS * (background - distances) / (background + distances).clamp_min(1e-30)


class WarmPlus(Method):
    """All query points of one call refine the prototypes together, and so affect each other.

    Args:
        base_classes: how many there are. Training needs the support's `base_labels`.
    """

    def __init__(self, dim: int = 192, tokens: int = 100, base_classes: int = 6) -> None:
        super().__init__()
        check_positive(base_classes=base_classes)
        self.warm = WarmMethod(dim, tokens)
        self.hidden, self.output = nn.Linear(dim, HIDDEN), nn.Linear(HIDDEN, base_classes + 1)
        for parameter in (*self.hidden.parameters(), *self.output.parameters()):
            parameter.data /= GAIN

    def prototypes(self, support: Clouds) -> Tensor:
        return self.warm.prototypes(_compressed(support))

    def logits(self, prototypes: Tensor, query: Tensor) -> Tensor:
        query, present = compress(query), occupied(prototypes).any(1)
        prototypes = torch.where(present[:, None, None], prototypes, 0)
        with full_precision(query):
            # A point that looks like other base classes than a way's prototypes do is unlikely to be of that way.
            profiles = self._base_logits(prototypes).softmax(2).mean(1).clamp_min(1e-12)
            overlap = (self._base_logits(query).log_softmax(1) / 2).exp() @ profiles.sqrt().T
            ways = torch.arange(len(present), device=query.device) > 0
            calibration = torch.where(ways, 2 * (overlap + LEAST_OVERLAP).log(), 0)
            first = contrast(query, prototypes) + calibration
            # The query's surest points of each class make a second prototype, free of the support's own look.
            # The support's centre counts as a few such points, so a class that the query lacks stays where it was.
            sureness, prior = first.masked_fill(~present, -torch.inf).softmax(1).square(), PRIOR * len(query)
            centres = (sureness.T @ query + prior * prototypes.mean(1)) / (sureness.sum(0)[:, None] + prior)
            second = contrast(query, centres[:, None])
        return torch.where(present, first / 2 + second + calibration + BIAS * ways, -torch.inf)

    def loss(self, prototypes: Tensor, support: Clouds, query: Clouds) -> Tensor:
        if (base_labels := support.base_labels) is None:
            raise ValueError("warm-plus learns the base classes too: give the support's base_labels")
        support, query = _compressed(support), _compressed(query)
        with full_precision(support.features):
            base_logits = self._base_logits(support.features)
        base_loss = cross_entropy(base_logits, base_labels.masked_fill(support.labels < 0, -1))
        return self.warm.loss(prototypes, support, query) + base_loss

    def _base_logits(self, features: Tensor) -> Tensor:
        return GAIN * self.output(nn.functional.layer_norm(self.hidden(features), (HIDDEN,), eps=1e-12).relu())
