"""The GPU back end on CPU tensors: Triton in its interpreter, and the CUDA sources compiled against a shim."""

import ctypes
import os
import re
import shlex
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch

from fastproto.backends import gpu

ROOT = Path(__file__).resolve().parents[2]
CSRC, SHIM = ROOT / "csrc", Path(__file__).parent / "shim"
CUDA_SOURCES = sorted(CSRC.glob("*/*.cu"))
CUDA_ENTRIES = re.findall(r"X\((\w+)\)", (CSRC / "cuda" / "entries.h").read_text())


def build_with_shim(source, target, *flags):
    """Compile a file of the shim's folder together with all CUDA sources, as C++."""
    unit = "".join(f'#include "{path}"\n' for path in (*CUDA_SOURCES, SHIM / source))
    compiler = [*shlex.split(os.environ.get("CXX") or "c++"), "-std=c++17", "-O1", "-ffp-contract=off", *flags]
    subprocess.run([*compiler, f"-I{SHIM}", f"-I{CSRC}", "-xc++", "-", "-o", target], input=unit, text=True, check=True)


@cache
def shim_entries():
    with tempfile.TemporaryDirectory() as folder:
        build_with_shim("entries.cpp", f"{folder}/shim.so", "-shared", "-fPIC")
        library = ctypes.CDLL(f"{folder}/shim.so")

    def entry(name):
        address = ctypes.c_void_p.in_dll(library, name).value
        # PYFUNCTYPE keeps the interpreter lock: the shim runs one launch at a time.
        return lambda *values: ctypes.PYFUNCTYPE(None, *[ctypes.c_int64] * len(values))(address)(*values)

    return SimpleNamespace(**{name: entry(name) for name in CUDA_ENTRIES})


@contextmanager
def emulated_kernels():
    """Make the launch wrappers work on CPU tensors. TRITON_INTERPRET=1 must precede Triton's import."""
    assert os.environ.get("TRITON_INTERPRET") == "1"
    from tests.gpu.interpreter import strict_interpreter

    # In this mode torch fills fresh tensors with NaN or the largest integer, so a place left unwritten shows.
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error")
    try:
        with strict_interpreter(), patch.object(gpu, "_device_and_stream", lambda _: (0, 0)):
            yield
    finally:
        torch.set_deterministic_debug_mode(mode)


@contextmanager
def emulated_gpu():
    """Make `backends.use("gpu")` work on CPU tensors."""
    stand_ins = {"accepts": lambda tensor: tensor.is_cpu, "missing": lambda kernel: None, "_cuda": shim_entries}
    with emulated_kernels(), patch.multiple(gpu, **stand_ins):
        yield
