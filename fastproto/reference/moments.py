"""Mean and covariance of each class."""

import torch
from torch import Tensor


def class_moments(features: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return mean, covariance and count. Equal rows have their own value as the mean, and exactly zero covariance."""
    dim = features.shape[1]
    mean, covariance = features.new_zeros(classes, dim), features.new_zeros(classes, dim, dim)
    count = labels.new_zeros(classes)
    for label in range(classes):
        members = features[labels == label]
        count[label] = len(members)
        if len(members):
            rough = members.mean(0)
            rest = (members - rough).mean(0)
            centred = members - rough - rest
            product = centred.T @ centred / max(len(members) - 1, 1)
            mean[label], covariance[label] = rough + rest, (product + product.T) / 2
    return mean, covariance, count


def class_affine(features: Tensor, labels: Tensor, mean: Tensor, matrices: Tensor, shifts: Tensor) -> Tensor:
    """Return (row - mean[c]) @ matrices[c] + shifts[c] for each row of class c, and zeros for ignored rows."""
    result = torch.zeros_like(features)
    for label in range(len(mean)):
        members = labels == label
        result[members] = (features[members] - mean[label]) @ matrices[label] + shifts[label]
    return result
