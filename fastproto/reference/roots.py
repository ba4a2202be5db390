"""Matrix roots, and the equation of their gradient, by eigendecomposition in float64."""

import torch
from torch import Tensor

# Eigenvalues down to this fraction of the trace below zero are taken for float32 rounding.
_ROUNDING = 1e-5


def matrix_roots(matrices: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
    """Return both roots of A + ridge * trace(A) / dim * I: zero for a zero matrix, NaN for an indefinite one."""
    values, vectors = _decompose(matrices)
    trace = values.sum(1, keepdim=True)
    shift = ridge * trace / values.shape[1]
    indefinite = values[:, :1] + shift < -_ROUNDING * trace
    roots = (values + shift).maximum(shift / 2).sqrt().masked_fill(indefinite, torch.nan)
    inverses = torch.where((roots == 0).all(1, keepdim=True), 0, 1 / roots)
    root, inverse_root = ((vectors * scales[:, None]) @ vectors.mT for scales in (roots, inverses))
    return root.to(matrices), inverse_root.to(matrices)


def solve_sylvester(roots: Tensor, right_sides: Tensor, ridge: float) -> Tensor:
    """Return X with root @ X + X @ root = right_side, which is symmetric; zero for a zero root.

    `ridge` is the one that the roots were made with. It bounds their spectrum for an iterative solver.
    """
    values, vectors = _decompose(roots)
    sums = values[:, :, None] + values[:, None]
    rotated = vectors.mT @ right_sides.to(vectors) @ vectors
    return (vectors @ torch.where(sums == 0, 0, rotated / sums) @ vectors.mT).to(roots)


def _decompose(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Return the eigensystem of each symmetric part, with NaN values for a matrix that is not finite."""
    wide = (matrices.cpu() if matrices.is_mps else matrices).double()  # Apple's GPUs have no float64.
    finite = wide.isfinite().all(2).all(1, keepdim=True)
    values, vectors = torch.linalg.eigh(torch.where(finite[..., None], (wide + wide.mT) / 2, 0))
    return torch.where(finite, values, torch.nan), vectors
