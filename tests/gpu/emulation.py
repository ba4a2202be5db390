"""The GPU back end on CPU tensors: Triton in its interpreter, and the CUDA sources compiled against a shim."""

import ctypes
import os
import shlex
import subprocess
import tempfile
import warnings
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

from fastproto.backends import gpu

ROOT = Path(__file__).resolve().parents[2]
CSRC, SHIM = ROOT / "csrc", Path(__file__).parent / "shim"
CUDA_SOURCES = sorted(CSRC.glob("*/*.cu"))


def build_with_shim(source, target, *flags):
    """Compile a file of the shim's folder together with all CUDA sources, as C++."""
    unit = "".join(f'#include "{path}"\n' for path in (*CUDA_SOURCES, SHIM / source))
    compiler = [*shlex.split(os.environ.get("CXX") or "c++"), "-std=c++17", "-O1", "-ffp-contract=off", *flags]
    subprocess.run([*compiler, f"-I{SHIM}", f"-I{CSRC}", "-xc++", "-", "-o", target], input=unit, text=True, check=True)


@cache
def _shim_entries():
    with tempfile.TemporaryDirectory() as folder:
        build_with_shim("entries.cpp", f"{folder}/shim.so", "-shared", "-fPIC")
        library = ctypes.CDLL(f"{folder}/shim.so")

    def entry(name):
        address = ctypes.c_void_p.in_dll(library, name).value
        # PYFUNCTYPE keeps the interpreter lock: the shim runs one launch at a time.
        return lambda *values: ctypes.PYFUNCTYPE(None, *[ctypes.c_int64] * len(values))(address)(*values)

    return SimpleNamespace(sample_space=entry("sample_space"), sample_features=entry("sample_features"))


def _stricter_and_quicker_interpreter(stack):
    from triton.language.semantic import TritonSemantic
    from triton.runtime import interpreter

    builder, patched = TritonSemantic, set()
    load, launch, patch_language = (
        builder.load,
        interpreter.GridExecutor.__call__,
        interpreter._patch_lang,
    )

    def checked_load(self, pointers, mask, other, *rest, **named):
        assert other is not None or mask is None, "a masked load without `other` is undefined on a GPU"
        return load(self, pointers, mask, other, *rest, **named)

    # The interpreter would redo its patches at each call of a device function, which takes most of its time.
    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch_language(function)

    def quiet_launch(self, *arguments, **named):
        patched.clear()
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            return launch(self, *arguments, **named)

    stack.enter_context(patch.object(builder, "load", checked_load))
    stack.enter_context(patch.object(interpreter, "_patch_lang", patch_once))
    stack.enter_context(patch.object(interpreter.GridExecutor, "__call__", quiet_launch))


@contextmanager
def emulated_gpu():
    """Make `backends.use("gpu")` work on CPU tensors. TRITON_INTERPRET=1 must precede Triton's import."""
    assert os.environ.get("TRITON_INTERPRET") == "1"
    with ExitStack() as stack:
        _stricter_and_quicker_interpreter(stack)
        stand_ins = {"accepts": lambda tensor: tensor.is_cpu, "missing": lambda kernel: None}
        stack.enter_context(patch.multiple(gpu, **stand_ins, _cuda=_shim_entries, _device_and_stream=lambda _: (0, 0)))
        yield
