"""Square root and inverse square root of positive semi-definite matrices."""

from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastproto import backends
from fastproto.checks import check_not_negative
from fastproto.ops.arguments import as_float, floats
from fastproto.ops.registration import gradient, operator

_MATRICES = floats("batch", "dim", "dim")


class Roots(NamedTuple):
    root: Tensor
    inverse_root: Tensor


def matrix_roots(matrices: Tensor, *, ridge: float = 1e-4) -> Roots:
    """Return both roots of A + ridge * trace(A) / dim * I for each symmetric matrix A.

    A zero matrix has zero roots and a zero gradient. A matrix that is not finite, or is clearly indefinite, has
    NaN roots. The gradient is finite at repeated eigenvalues.

    Args:
        matrices: (..., dim, dim). Their symmetric part is used.
        ridge: relative to the mean eigenvalue. Zero suits only matrices of full rank.
    """
    matrices = _as_squares("matrices", matrices)
    if not isinstance(ridge, (float, Real)):
        raise TypeError(f"ridge must be a number, not {type(ridge).__name__}")
    root, inverse_root = _matrix_roots(matrices.reshape(-1, *matrices.shape[-2:]), ridge)
    return Roots(root.view(matrices.shape), inverse_root.view(matrices.shape))


def root_residual(root: Tensor, inverse_root: Tensor) -> Tensor:
    """Return |root @ inverse_root - I| / |I| (Frobenius) for each pair; for a pair of zero roots, 0."""
    root, inverse_root = _as_squares("root", root), _as_squares("inverse_root", inverse_root)
    if inverse_root.shape != root.shape:
        raise ValueError(f"inverse_root must have root's shape {tuple(root.shape)}, not {tuple(inverse_root.shape)}")
    identity = torch.eye(root.shape[-1], dtype=torch.float64, device=root.device)
    residual = torch.linalg.matrix_norm(root.double() @ inverse_root.double() - identity) / root.shape[-1] ** 0.5
    return torch.where(root.flatten(-2).any(-1), residual, 0).to(root.dtype)


def _as_squares(name: str, value: Tensor) -> Tensor:
    value = as_float(name, value)
    if value.ndim < 2 or value.shape[-1] != value.shape[-2] or value.shape[-1] == 0:
        raise ValueError(f"{name} must have shape (..., dim, dim) with dim > 0, not {tuple(value.shape)}")
    return value


@operator(_MATRICES, _MATRICES, matrices=_MATRICES, ridge=float)
def _matrix_roots(matrices: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
    check_not_negative(ridge=ridge)
    return backends.run("matrix_roots", matrices, ridge)


@operator(_MATRICES, roots=_MATRICES, right_sides=_MATRICES, ridge=float)
def _solve_sylvester(roots: Tensor, right_sides: Tensor, ridge: float) -> Tensor:
    return backends.run("solve_sylvester", roots, right_sides, ridge)


@gradient(_matrix_roots, of=(0, 1))
def _(needed: Sequence[bool], inputs: Any, outputs: Any, grad_root: Tensor, grad_inverse: Tensor) -> tuple[Tensor]:
    _, ridge = inputs
    root, inverse_root = outputs
    total = grad_root - inverse_root @ grad_inverse @ inverse_root
    grad = _solve_sylvester(root, (total + total.mT) / 2, ridge)
    diagonal = grad.diagonal(dim1=1, dim2=2)
    return (grad + torch.diag_embed(ridge * diagonal.mean(1, keepdim=True).expand_as(diagonal)),)
