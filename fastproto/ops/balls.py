"""Neighbours within a radius, and the per-edge part of a kernel point convolution over them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastproto import backends
from fastproto.ops.arguments import (
    as_float,
    as_index,
    as_offsets,
    as_size,
    check_offsets,
    check_range,
    floats,
    integers,
)
from fastproto.ops.registration import gradient, operator

_XYZ, _FEATURES, _SUMS = floats("points", "axes"), floats("points", "dim"), floats("points", "dim", "kernels")
_GEOMETRY: dict[str, Any] = {
    "xyz": _XYZ,
    "neighbours": integers("points", "k"),
    "kernel_points": floats("kernels", "axes"),
    "reach": float,
}


def ball_query(xyz: Tensor, k: int, radius: float, *, offsets: Tensor | Sequence[int] | None = None) -> Tensor:
    """For each point, return the k lowest rows of its cloud that lie within `radius` of it, itself among them.

    These are not the nearest k: in a shuffled cloud they are a random k. A point that is not finite is in no ball.

    Args:
        xyz: (points, 3).
        offsets: (clouds + 1,), on the CPU.

    Returns:
        int64 (points, k), rising, then -1.
    """
    xyz = as_float("xyz", xyz).detach()
    return _ball_query(xyz, as_offsets("offsets", offsets, xyz), as_size("k", k), radius)


def kernel_point_sums(features: Tensor, xyz: Tensor, neighbours: Tensor, kernel_points: Tensor, reach: float) -> Tensor:
    """For each point i and kernel point c, sum max(0, 1 - |xyz[j] - xyz[i] - c| / reach) * features[j].

    j runs over the neighbours of i. A linear layer on the result is a rigid KPConv. The geometry is fixed: only
    `features` may require a gradient.

    Args:
        features: (points, dim).
        xyz: (points, 3).
        neighbours: (points, k) rows; -1 is skipped.
        kernel_points: (kernels, 3).

    Returns:
        (points, dim, kernels).
    """
    features, xyz = as_float("features", features), as_float("xyz", xyz)
    neighbours, kernel_points = as_index("neighbours", neighbours), as_float("kernel_points", kernel_points)
    return _kernel_point_sums(features, xyz.to(features.dtype), neighbours, kernel_points.to(features.dtype), reach)


def check_space(xyz: Tensor, **lengths: float) -> None:
    """Check that points have three coordinates, and that lengths are positive in float32."""
    if xyz.shape[1] != 3:
        raise ValueError(f"xyz must have shape (points, 3), not {tuple(xyz.shape)}")
    for name, length in lengths.items():
        if not torch.finfo(torch.float32).tiny <= length <= torch.finfo(torch.float32).max:
            raise ValueError(f"{name} must be finite and above 0, but is {length}")


@operator(integers("points", "k"), xyz=_XYZ, offsets=integers("bounds", on_host=True), k=int, radius=float)
def _ball_query(xyz: Tensor, offsets: Tensor, k: int, radius: float) -> Tensor:
    check_space(xyz, radius=radius)
    check_offsets("offsets", offsets, len(xyz))
    return backends.run("ball_query", xyz, offsets, as_size("k", k), radius)


def _run(kernel: str, values: Tensor, xyz: Tensor, neighbours: Tensor, kernel_points: Tensor, reach: float) -> Tensor:
    check_space(xyz, reach=reach)
    check_range("neighbours", neighbours, len(xyz))
    return backends.run(kernel, values, xyz, neighbours, kernel_points, reach)


@operator(_SUMS, features=_FEATURES, **_GEOMETRY)
def _kernel_point_sums(*inputs: Any) -> Tensor:
    return _run("kernel_point_sums", *inputs)


@operator(_FEATURES, grad=_SUMS, **_GEOMETRY)
def _kernel_point_sums_backward(*inputs: Any) -> Tensor:
    return _run("kernel_point_sums_backward", *inputs)


@gradient(_kernel_point_sums)
def _(needed: Sequence[bool], inputs: Any, outputs: Any, grad: Tensor) -> tuple[Tensor]:
    if any(needed[1:]):
        raise NotImplementedError("kernel_point_sums has no gradient for xyz or kernel_points: detach them")
    return (_kernel_point_sums_backward(grad, *inputs[1:]),)
