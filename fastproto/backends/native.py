"""Loading of the compiled extension."""

import ctypes
import importlib
from functools import cache
from pathlib import Path
from types import ModuleType

import torch

from fastproto.backends import BackendError
from fastproto.backends.sources import source_digest

_CHECKOUT = Path(__file__).resolve().parents[2]


@cache
def extension() -> ModuleType:
    """Return `fastproto._C`, running on torch's threads. In a checkout it must match the sources beside it."""
    in_checkout = (_CHECKOUT / "csrc" / "cpu" / "entries.h").exists()
    remedy = f"run `pip install .` in {_CHECKOUT}" if in_checkout else "reinstall fastproto"
    try:
        module = importlib.import_module("fastproto._C")
    except ImportError as error:
        raise BackendError(f"the compiled kernels do not load ({error}): {remedy}") from error
    if in_checkout and module.source_digest != source_digest(_CHECKOUT / "csrc"):
        raise BackendError(f"the compiled kernels were built from other sources than those in csrc: {remedy}")
    module.set_parallel_for(ctypes.cast(ctypes.CDLL(torch._C.__file__).torch_parallel_for, ctypes.c_void_p).value)
    return module
