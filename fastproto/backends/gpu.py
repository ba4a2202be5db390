"""The GPU back end: CUDA for sampling, Triton for the rest. `fastproto.reference` documents each function.

Triton is imported on the first call. Every kernel runs on its tensors' device and that device's current stream.
"""

import importlib
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fastproto.backends import BackendError, Status
from fastproto.backends.native import extension

_SAMPLER = "farthest_point_sample"
_MOST_ROWS = 2**30 - 1
_OLDEST_TRITON, _OLDEST_GPU = (3, 6), (8, 0)


def accepts(tensor: Tensor) -> bool:
    return tensor.is_cuda


def missing(kernel: str) -> str | None:
    # The sampler orders 3-D points with a Triton kernel, so it needs both.
    return _triton_fault() or (_cuda_fault() if kernel == _SAMPLER else None)


def status() -> list[Status]:
    lines = []
    for name, fault, ops in (
        ("gpu (Triton)", _triton_fault(), "every op but sampling"),
        ("gpu (CUDA)", missing(_SAMPLER), "farthest point sampling"),
    ):
        lines.append(Status(name, fault is None, fault or f"{torch.cuda.get_device_name()}: {ops}"))
    return lines


def _current_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


def _device_fault() -> str | None:
    if torch.version.cuda is None:
        return "this build of PyTorch has no CUDA"
    if not torch.cuda.is_available():
        return "PyTorch finds no usable NVIDIA GPU and driver"
    for index in range(torch.cuda.device_count()):
        if torch.cuda.get_device_capability(index) < _OLDEST_GPU:
            name = torch.cuda.get_device_name(index)
            return f"cuda:{index} ({name}) is older than compute capability 8.0; CUDA_VISIBLE_DEVICES can hide it"
    return None


@cache
def _triton_fault() -> str | None:
    if fault := _device_fault():
        return fault
    try:
        version = importlib.import_module("triton").__version__
        if tuple(map(int, version.split(".")[:2])) < _OLDEST_TRITON:
            return f"Triton {version} is older than 3.6"
        # Only a launch shows that Triton has its C compiler, Python's headers, a writable cache and a recent driver.
        _kernels("grouping").upload(torch.zeros(1, dtype=torch.int64, device="cpu"), _current_device())
    except Exception as error:
        return f"Triton cannot run ({type(error).__name__}: {error})"
    return None


@cache
def _cuda_fault() -> str | None:
    try:
        _cuda().check_device(_current_device().index)
    except RuntimeError as error:
        return f"the CUDA sampler cannot run ({error})"
    return None


def _cuda() -> ModuleType:
    if not hasattr(extension(), "cuda"):
        raise BackendError("fastproto was built without nvcc: reinstall it with nvcc on the PATH")
    return extension().cuda


@cache
def _kernels(name: str) -> ModuleType:
    return importlib.import_module(f"fastproto._kernels.{name}")


def _device_and_stream(tensor: Tensor) -> tuple[int, int]:
    return tensor.device.index, torch.cuda.current_stream(tensor.device).cuda_stream


def _prepared(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    if value.ndim and max(value.shape) > _MOST_ROWS:
        raise ValueError(f"the GPU kernels take axes shorter than 2**30, not a tensor of shape {tuple(value.shape)}")
    # Triton would compile another binary for a view that starts off a 16-byte boundary.
    return value.clone() if value.data_ptr() % 16 else value


def _triton(module: str, kernel: str) -> Callable[..., Any]:
    return partial(_on_device, lambda *arguments: getattr(_kernels(module), kernel)(*arguments))


def _on_device(function: Callable[..., Any], *arguments: Any) -> Any:
    with torch.cuda.device_of(arguments[0]):
        return function(*map(_prepared, arguments))


def _sample(points: Tensor, offsets: Tensor, counts: Tensor, slots: int, start: int) -> Tensor:
    (size, dim), clouds = points.shape, len(counts)
    picks = points.new_empty(clouds, slots, dtype=torch.int64)
    if not size or not slots:
        return picks.fill_(-1)
    if dim <= 3:
        order = _kernels("space").spatial_order(points, _kernels("grouping").upload(offsets, points.device), clouds)
        entry, workspace = _cuda().sample_space, [order, points.new_empty(5 * size)]
    else:
        entry, workspace = _cuda().sample_features, [points.new_empty(size)]
    addresses = (tensor.data_ptr() for tensor in (points, *workspace, picks, offsets, counts))
    entry(*addresses, clouds, dim, slots, start, *_device_and_stream(points))
    return picks


farthest_point_sample = partial(_on_device, _sample)
class_moments = _triton("moments", "class_moments")
class_affine = _triton("moments", "class_affine")
matrix_roots = _triton("roots", "matrix_roots")
solve_sylvester = _triton("roots", "solve_sylvester")
class_attention = _triton("attention", "class_attention")
class_attention_backward = _triton("attention", "class_attention_backward")
min_distance = _triton("distance", "min_distance")
two_way_distance = _triton("distance", "two_way_distance")
pair_differences = _triton("pairs", "pair_differences")
knn = _triton("neighbours", "knn")
edge_conv = _triton("edge", "edge_conv")
edge_conv_statistics = _triton("edge", "edge_conv_statistics")
edge_conv_backward = _triton("edge", "edge_conv_backward")
propagate_labels = _triton("propagation", "propagate_labels")
window_attention = _triton("windows", "window_attention")
window_attention_backward = _triton("windows", "window_attention_backward")
ball_query = _triton("balls", "ball_query")
kernel_point_sums = _triton("balls", "kernel_point_sums")
kernel_point_sums_backward = _triton("balls", "kernel_point_sums_backward")
neighbour_max = _triton("pooling", "neighbour_max")
neighbour_max_backward = _triton("pooling", "neighbour_max_backward")
