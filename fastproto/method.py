"""What every few-shot method is: support features -> prototypes, then prototypes and query features -> logits."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Clouds(NamedTuple):
    """Labelled clouds, concatenated. Those of an episode are ordered by way, then by shot."""

    features: Tensor  # (points, dim)
    labels: Tensor  # (points,) int64: 0 background, 1..ways, -1 ignored
    offsets: Tensor  # (clouds + 1,) int64, on the CPU
    ways: int
    base_labels: Tensor | None = None  # (points,) int64, in training: 1, 2, ... for the base classes, 0 for all else


class Method(nn.Module, ABC):
    """A few-shot head over per-point features.

    Prototypes are (ways + 1, slots, dim), background first. A slot that holds no prototype is +inf.
    """

    @abstractmethod
    def prototypes(self, support: Clouds) -> Tensor:
        """Return the prototypes of the labelled clouds."""

    @abstractmethod
    def logits(self, prototypes: Tensor, query: Tensor) -> Tensor:
        """Return logits (points, ways + 1) for query features (points, dim)."""

    def forward(self, support: Clouds, query: Tensor) -> Tensor:
        """Return logits (points, ways + 1). Their arg-max is the prediction."""
        return self.logits(self.prototypes(support), query)

    @abstractmethod
    def loss(self, prototypes: Tensor, support: Clouds, query: Clouds) -> Tensor:
        """Return the method's own training loss for the given prototypes."""

    def episode_loss(self, support: Clouds, query: Clouds) -> Tensor:
        """Return the loss that one training step minimises."""
        return self.loss(self.prototypes(support), support, query)


def occupied(prototypes: Tensor) -> Tensor:
    """Return which slots (classes, slots) hold a prototype."""
    return prototypes[..., 0] != torch.inf
