"""The choice of back end for each kernel call.

A back end is a module with the functions of `fastproto.reference`, and:

- `accepts(tensor)`: whether it works on that tensor's device;
- `missing(kernel)`: why that kernel cannot run here, or None;
- `status()`: its lines for `fastproto doctor`.
"""

import importlib
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastproto import reference
from fastproto.checks import check_choice

NAMES = ("reference", "cpu", "gpu")
_BY_DEVICE = {"cpu": "cpu", "cuda": "gpu"}
_forced = os.environ.get("FASTPROTO_BACKEND") or None


class Status(NamedTuple):
    name: str
    available: bool
    detail: str


class BackendError(RuntimeError):
    """A back end that was asked for cannot run."""


@contextmanager
def use(name: str | None) -> Iterator[None]:
    """Force a back end in all threads, as FASTPROTO_BACKEND does; None chooses by device.

    float64 always runs through the reference.
    """
    global _forced
    previous, _forced = _forced, name and _checked(name)
    try:
        yield
    finally:
        _forced = previous


def chosen(kernel: str, tensor: Tensor) -> str:
    """Return the name of the back end that runs `kernel` on `tensor`."""
    name = _checked(_forced) if _forced else _BY_DEVICE.get(tensor.device.type)
    if name == "reference" or tensor.dtype == torch.float64:
        return "reference"
    if name is None:
        return _fall_back(f"there are no kernels for {tensor.device.type} tensors")
    if not _module(name).accepts(tensor):
        raise BackendError(f"the {name} back end is forced, but cannot take tensors on {tensor.device}")
    if (reason := _module(name).missing(kernel)) is None:
        return name
    # Every install builds the CPU kernels, so their absence is a fault to mend and not a property of the machine.
    if _forced or name == "cpu":
        raise BackendError(f"the {name} back end cannot run {kernel}: {reason}")
    return _fall_back(reason)


def run(kernel: str, *arguments: Any) -> Any:
    """Call a kernel on the back end that suits its first argument."""
    return getattr(_module(chosen(kernel, arguments[0])), kernel)(*arguments)


def status() -> list[Status]:
    """Return which back ends are present, and why."""
    if _forced:
        _checked(_forced)
    lines = [Status("reference", True, f"plain PyTorch {torch.__version__}")]
    return lines + [line for name in NAMES[1:] for line in _module(name).status()]


def _checked(name: str) -> str:
    check_choice("the back end (FASTPROTO_BACKEND)", name, NAMES)
    return name


@cache
def _module(name: str) -> ModuleType:
    return reference if name == "reference" else importlib.import_module(f"{__name__}.{name}")


@cache
def _fall_back(reason: str) -> str:
    warnings.warn(f"fastproto uses slower plain PyTorch for some ops: {reason}", RuntimeWarning, stacklevel=2)
    return "reference"
