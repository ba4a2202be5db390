"""A machine that lacks something still runs every op, and says so once."""

import importlib
import sys
import warnings
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch

from fastproto import backends, ops, reference
from fastproto.backends import gpu
from tests.gpu.emulation import emulated_kernels
from tests.gpu.workload import calls

pytest.importorskip("triton")
KERNELS, SAMPLER = {name for name in reference.__all__ if hasattr(gpu, name)}, {"farthest_point_sample"}


def forget():
    for function in (gpu._triton_fault, gpu._cuda_fault, backends._fall_back):
        function.cache_clear()


@pytest.fixture
def machine(monkeypatch):
    """The device of a machine with a GPU. Where there is none, CPU tensors stand in for its tensors."""
    with ExitStack() as stack:
        stack.callback(forget)
        stack.enter_context(backends.use(None))
        forget()
        if not torch.cuda.is_available():
            stack.enter_context(emulated_kernels())
            monkeypatch.setitem(backends._BY_DEVICE, "cpu", "gpu")
            monkeypatch.setattr(gpu, "accepts", lambda tensor: True)
            monkeypatch.setattr(gpu, "_device_fault", lambda: None)
            monkeypatch.setattr(gpu, "_current_device", lambda: torch.device("cpu", 0))
            monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a stand-in")
        yield torch.device("cuda" if torch.cuda.is_available() else "cpu")


def raising(message):
    def fail(*_):
        raise RuntimeError(message)

    return fail


def no_nvcc(patch):
    patch.setattr(gpu, "extension", SimpleNamespace)


def old_driver(patch):
    cuda = SimpleNamespace(check_device=raising("CUDA: CUDA driver version is insufficient for CUDA runtime version"))
    patch.setattr(gpu, "extension", lambda: SimpleNamespace(cuda=cuda))


def no_triton(patch):
    patch.setitem(sys.modules, "triton", None)


def old_triton(patch):
    patch.setattr("triton.__version__", "3.5.1")


def no_c_compiler(patch):
    grouping = importlib.import_module("fastproto._kernels.grouping")
    patch.setattr(grouping, "_write_values", raising("Failed to find C compiler"))


@pytest.mark.parametrize(
    ("lack", "reason", "affected"),
    [
        (no_nvcc, "built without nvcc", SAMPLER),
        (old_driver, "driver version is insufficient", SAMPLER),
        (no_triton, "Triton cannot run .*triton", KERNELS),
        (old_triton, "Triton 3.5.1 is older than 3.6", KERNELS),
        (no_c_compiler, "Failed to find C compiler", KERNELS),
    ],
)
def test_what_cannot_run_falls_back_with_one_warning(machine, monkeypatch, lack, reason, affected):
    lack(monkeypatch)
    points = torch.tensor([[0.0], [300], [1000]], device=machine, requires_grad=True)
    with pytest.warns(RuntimeWarning, match=reason) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        for _ in range(2):
            assert ops.farthest_point_sample(points, 2).tolist() == [0, 2]
            distances = ops.min_distance(points, points.detach()[None, 1:2]).distances
            assert torch.autograd.grad(distances.sum(), points)[0].tolist() == [[-1], [0], [1]]
        assert {kernel for kernel in KERNELS if backends.chosen(kernel, points) == "reference"} == affected
    assert [warning.category for warning in caught].count(RuntimeWarning) == 1
    assert [line.available for line in gpu.status()] == [affected == SAMPLER, False]
    with pytest.raises(backends.BackendError, match=reason), backends.use("gpu"):
        ops.farthest_point_sample(points, 2)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a driver")
def test_the_real_cuda_runtime_reports_a_missing_driver(machine):
    if not hasattr(gpu.extension(), "cuda"):
        pytest.skip("fastproto was built without nvcc")
    assert "the CUDA sampler cannot run (CUDA: " in gpu.missing("farthest_point_sample")


def test_a_gpu_older_than_the_kernels_is_named(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    answers = {"is_available": True, "device_count": 1, "get_device_capability": (7, 5), "get_device_name": "Tesla T4"}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    assert "cuda:0 (Tesla T4) is older than compute capability 8.0" in gpu._device_fault()


def test_the_workload_calls_every_kernel():
    assert {kernel for kernel, _ in calls("meta").values()} == KERNELS
