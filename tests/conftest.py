import os
import platform
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

from fastproto import backends
from fastproto.backends import cpu
from tests.gpu.emulation import emulated_gpu

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"

CPU_BACKENDS = ["cpu-baseline", *(["cpu-avx2", "cpu-avx512"] if platform.machine() == "x86_64" else [])]


@pytest.fixture(scope="session")
def real_data():
    """The folder of real scans and published files, for tests marked `realdata`."""
    if not (folder := os.environ.get("FASTPROTO_TEST_DATA")):
        pytest.skip("FASTPROTO_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["reference", *CPU_BACKENDS, "gpu"])
def backend(request, monkeypatch):
    """Force each back end in turn. Without a GPU, "gpu" runs its kernels on the CPU by emulation."""
    name, _, instruction_set = request.param.partition("-")
    with ExitStack() as stack:
        if instruction_set:
            if instruction_set not in cpu.instruction_sets():
                pytest.skip(f"this CPU has no {instruction_set}")
            monkeypatch.setenv("FASTPROTO_ISA", instruction_set)
        if name == "gpu" and not HAS_GPU:
            pytest.importorskip("triton")
            stack.enter_context(emulated_gpu())
        stack.enter_context(backends.use(name))
        yield name


@pytest.fixture
def device(backend):
    """The device of the back end under test, made the default so that tests need not name it."""
    with torch.device("cuda" if backend == "gpu" and HAS_GPU else "cpu") as chosen:
        yield chosen


@pytest.fixture
def full_size(backend, device):
    """Like `device`, for sizes at which only real kernels are quick."""
    if backend == "reference" or (backend == "gpu" and not HAS_GPU):
        pytest.skip("too large for the reference or for emulation")
    return device
