"""Conversion and checking of the ops' arguments. Every error names the argument."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_WIDTHS = ("dim", "hidden")
# Kernels keep rows in int32, with room for a tile beyond the last, and the product of two axes in int64.
_LONGEST_AXIS = 2**31 - 2**12


class Array(NamedTuple):
    """The expected form of a tensor. Axes of one name have one size."""

    axes: tuple[str, ...]
    floating: bool
    on_host: bool = False


def floats(*axes: str) -> Array:
    return Array(axes, floating=True)


def integers(*axes: str, on_host: bool = False) -> Array:
    return Array(axes, floating=False, on_host=on_host)


def full_precision(like: Tensor) -> AbstractContextManager[Any]:
    """Return a context that suspends autocast on the tensor's device."""
    device = like.device.type
    return (
        torch.autocast(device, enabled=False)
        if device != "meta" and torch.is_autocast_enabled(device)
        else nullcontext()
    )


def as_float(name: str, value: Tensor) -> Tensor:
    """Return `value` in the type that it is computed in: float64 stays, every other float type is float32."""
    if not isinstance(value, Tensor) or not value.is_floating_point():
        raise TypeError(f"{name} must be a floating-point tensor, not {_describe(value)}")
    # torch would drop the tangent at a registered op and report a derivative of zero.
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(value).tangent is not None:
        raise NotImplementedError(f"{name} has a tangent, but fastproto's ops have no forward-mode derivative")
    return value if value.dtype in (torch.float32, torch.float64) else value.float()


def as_index(name: str, value: Tensor) -> Tensor:
    """Return an integer tensor as int64."""
    if not isinstance(value, Tensor) or value.dtype not in _INTEGERS:
        raise TypeError(f"{name} must be an integer tensor, not {_describe(value)}")
    return value.long()


def as_size(name: str, value: Any) -> int:
    """Return a non-negative integer."""
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt, Integral)):
        raise TypeError(f"{name} must be an integer, not {_describe(value)}")
    size: Any = value if isinstance(value, (int, torch.SymInt)) else int(value)
    if size < 0:
        raise ValueError(f"{name} must not be negative, but is {size}")
    return size


def as_offsets(name: str, value: Tensor | Sequence[int] | None, points: Tensor) -> Tensor:
    """Return int64 offsets; with none, those of one cloud that holds all of `points`."""
    if value is None:
        return torch.arange(2, device="cpu") * (points.shape[0] if points.ndim else 0)
    offsets = torch.tensor(value, device="cpu") if isinstance(value, (list, tuple)) else value
    if not isinstance(offsets, Tensor) or offsets.dtype not in _INTEGERS or offsets.ndim != 1 or not len(offsets):
        raise ValueError(f"{name} must be an integer tensor of shape (clouds + 1,), not {_describe(offsets)}")
    return offsets.long()


def check_arrays(expected: Mapping[str, Array], values: Mapping[str, Any]) -> dict[str, int]:
    """Check types, devices and shapes against the first array and each other. Return the size of each axis."""
    first = next(iter(expected))
    dtype, device = values[first].dtype, values[first].device
    if dtype not in (torch.float32, torch.float64):
        raise TypeError(f"{first} must be float32 or float64, not {dtype}")
    sizes: dict[str, int] = {}
    for name, array in expected.items():
        value = values[name]
        if array.floating and value.dtype != dtype:
            raise TypeError(f"{name} is {value.dtype}, but {first} is computed in {dtype}: give both one type")
        if not array.floating and value.dtype != torch.int64:
            raise TypeError(f"{name} must be int64, not {value.dtype}")
        if array.on_host and not value.is_cpu:
            raise ValueError(f"{name} must be on the CPU, where it is read without a sync, not on {value.device}")
        if not array.on_host and value.device != device:
            raise ValueError(f"{name} is on {value.device}, but {first} is on {device}")
        if value.ndim != len(array.axes):
            raise ValueError(f"{name} must have shape ({', '.join(array.axes)}), not {tuple(value.shape)}")
        for axis, size in zip(array.axes, value.shape, strict=True):
            if sizes.setdefault(axis, size) != size or (axis in _WIDTHS and size == 0):
                rule = f"{axis} = {sizes[axis]}" if sizes[axis] != size else f"{axis} > 0"
                raise ValueError(
                    f"{name} must have shape ({', '.join(array.axes)}) with {rule}, not {tuple(value.shape)}"
                )
    return sizes


def check_lengths(sizes: Mapping[str, int]) -> None:
    """Check that no axis is too long for the kernels."""
    for axis, size in sizes.items():
        if size > _LONGEST_AXIS:
            raise ValueError(f"the axis {axis} may have at most {_LONGEST_AXIS} entries, not {size}")


def check_offsets(name: str, offsets: Tensor, points: int) -> list[int]:
    """Check that offsets cut `points` rows into clouds, and return them."""
    bounds = offsets.tolist()
    if bounds[:1] != [0] or bounds[-1] != points or bounds != sorted(bounds):
        shown = bounds if len(bounds) <= 12 else f"[{bounds[0]}, ..., {bounds[-1]}]"
        raise ValueError(f"{name} must go from 0 to the number of points, {points}, and never fall, not {shown}")
    return bounds


def check_range(name: str, values: Tensor, limit: int) -> None:
    """Check that integers lie in -1..limit - 1. On an accelerator this is an asynchronous assertion."""
    message = f"{name} must lie in -1..{limit - 1}"
    if not values.is_cpu:
        torch._assert_async((values.clamp(-1, limit - 1) == values).all(), message)
    elif values.numel():
        low, high = (bound.item() for bound in values.aminmax())
        if low < -1 or high >= limit:
            raise ValueError(f"{message}, but {low if low < -1 else high} occurs")


def _describe(value: object) -> str:
    return f"{value.dtype} of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
