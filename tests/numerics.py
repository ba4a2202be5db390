"""Inputs and comparisons that the numerical tests share."""

import torch


def anisotropic(points, dim, offset=5.0):
    """Features like an encoder's: off-centre, with a spectrum that falls by orders of magnitude."""
    basis = torch.linalg.qr(torch.randn(dim, dim)).Q
    return (torch.randn(points, dim) * torch.logspace(1, -1.5, dim)) @ basis + offset


def wide(*tensors):
    return [tensor.detach().double() if tensor.is_floating_point() else tensor for tensor in tensors]


def exact_distances(queries, points):
    return torch.cdist(queries.double(), points.double(), compute_mode="donot_use_mm_for_euclid_dist")


def error(actual, expected):
    """The relative Frobenius error of the worst entry of the first axis."""
    actual, expected = (tensor.detach().double().reshape(len(tensor), -1) for tensor in (actual, expected))
    return ((actual - expected).norm(dim=1) / expected.norm(dim=1).clamp_min(1e-300)).max().item()


def with_gradients(function, *inputs):
    """Return the float outputs, followed by the gradients of a fixed random mix of their finite entries."""
    leaves = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in inputs]
    outputs = function(*leaves)
    outputs = [part for part in (outputs if isinstance(outputs, tuple) else [outputs]) if part.requires_grad]
    generator = torch.Generator("cpu").manual_seed(1)
    mixes = [torch.randn(part.shape, generator=generator, device="cpu").to(part) * part.isfinite() for part in outputs]
    gradients = torch.autograd.grad(outputs, [leaf for leaf in leaves if leaf.requires_grad], mixes)
    return [*(part.detach() for part in outputs), *gradients]


def assert_like_float64(function, *inputs, oracle=None, tolerance=2e-5):
    """Values and gradients in float32 equal the oracle's in float64, relative to the largest entry of each."""
    pairs = zip(with_gradients(function, *inputs), with_gradients(oracle or function, *wide(*inputs)), strict=True)
    for actual, expected in pairs:
        largest = expected.nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0
        torch.testing.assert_close(actual.double(), expected, rtol=0, atol=tolerance * largest + 1e-30)
