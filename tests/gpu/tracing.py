"""The GPU back end on meta tensors. They have no values, so anything that would wait for a GPU raises."""

from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastproto import backends
from fastproto._kernels.launch import Kernel
from fastproto.backends import gpu
from tests.gpu.emulation import CUDA_ENTRIES

_AS_ON_A_GPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)


class Trace(TorchDispatchMode):
    """Lists our launches, and torch's own ops on the device but for views and allocations."""

    def __init__(self):
        super().__init__()
        self.launches, self.torch_ops = [], []

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        if op.namespace == "fastproto":
            with self:
                return op.redispatch(_AS_ON_A_GPU, *arguments)
        result = op(*arguments, **keywords or {})
        tensors = [value for value in tree_leaves([arguments, result]) if isinstance(value, torch.Tensor)]
        if any(tensor.is_meta for tensor in tensors):
            assert not any(tensor.is_cpu and tensor.ndim for tensor in tensors), f"{op} copies from or to the host"
            if not op.is_view and "empty" not in op.name():
                self.torch_ops.append(op.name())
        return result


@contextmanager
def traced(on_launch=lambda *_, **__: None):
    """Yield a `Trace`. Nothing runs: each Triton launch goes to `on_launch(kernel, grid, *arguments, **variant)`."""
    trace = Trace()

    def launch(kernel, *arguments, **variant):
        trace.launches.append(kernel.name)
        on_launch(kernel, *arguments, **variant)

    cuda = SimpleNamespace(
        **{name: partial(lambda name, *_: trace.launches.append(name), name) for name in CUDA_ENTRIES}
    )
    stand_ins = {"accepts": lambda tensor: tensor.is_meta, "missing": lambda kernel: None, "_cuda": lambda: cuda}
    with (
        patch.object(Kernel, "__call__", launch),
        patch.multiple(gpu, **stand_ins, _device_and_stream=lambda _: (0, 0)),
        backends.use("gpu"),
        trace,
    ):
        yield trace
