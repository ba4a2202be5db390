"""Triton's interpreter, made to notice what only a GPU would punish, and to round products as tensor cores do."""

import warnings
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter

BUILDER = interpreter.interpreter_builder


class Accesses:
    """The loads and stores of one launch."""

    def __init__(self, tensors):
        assert all(tensor.is_contiguous() for tensor in tensors), "a kernel was given a strided tensor"
        self.logs = {(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes): [] for tensor in tensors}
        self.barriers = 0

    def log_of(self, addresses):
        low, high = int(addresses.min()), int(addresses.max())
        for (begin, end), log in self.logs.items():
            if begin <= low and high < end:
                return log
        raise AssertionError("an access lies outside the kernel's tensors")

    def record(self, pointers, mask, *, writing):
        """Note a load or a store. `writing` is None for an atomic, which races with nothing."""
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if addresses.size:
            log, (x, y, z) = self.log_of(addresses), BUILDER.grid_idx
            if writing is not None:
                log.append((addresses, (x << 32 | y << 16 | z, self.barriers, writing)))

    def check_races(self):
        for log in self.logs.values():
            if not any(writing for _, (*_, writing) in log):
                continue
            addresses = np.concatenate([part for part, _ in log])
            order = addresses.argsort(kind="stable")
            notes = np.repeat([note for _, note in log], [len(part) for part, _ in log], 0)
            addresses, (programs, barriers, writes) = addresses[order], notes[order].T
            same, other_program = np.diff(addresses) == 0, np.diff(programs) != 0
            written = np.isin(addresses[1:], addresses[writes == 1])
            assert not (same & written & other_program).any(), "a program touches what another writes"
            unordered = same & (np.diff(barriers) == 0) & (writes[1:] + writes[:-1] > 0)
            assert not unordered.any(), "a program touches what it writes, with no barrier between"


def tf32x3(left, right):
    """Operands keep 11 bits in each half, and the running sum is cut to float32, toward zero, every 8 terms."""

    def cut(values, rounding=0):
        return ((values.view(np.uint32) + np.uint32(rounding)) & np.uint32(0xFFFFE000)).view(np.float32)

    left_high, right_high = (np.where(np.isnan(part), part, cut(part, 0x1000)) for part in (left, right))
    total = cut(left - left_high) @ right_high + left_high @ cut(right - right_high)
    total, left, right = np.where(np.isnan(total), 0, total), left_high.astype(float), right_high.astype(float)
    for first in range(0, left.shape[-1], 8):
        total = total + left[..., first : first + 8] @ right[..., first : first + 8, :]
        total = (total.view(np.int64) >> 29 << 29).view(float)
    return total.astype(np.float32)


@contextmanager
def strict_interpreter():
    accesses, patched_modules = None, set()

    def around(owner, name):
        def install(function):
            original = getattr(owner, name)
            stack.enter_context(patch.object(owner, name, lambda *rest, **named: function(original, *rest, **named)))

        return install

    with ExitStack() as stack:

        @around(interpreter.GridExecutor, "__call__")
        def _(launch, executor, *arguments, **named):
            nonlocal accesses
            accesses = Accesses([value for value in arguments if isinstance(value, torch.Tensor)])
            patched_modules.clear()
            with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                launch(executor, *map(_as_passed, arguments), **named)
            accesses.check_races()

        @around(TritonSemantic, "load")
        def _(load, semantic, pointers, mask, other, *rest, **named):
            assert mask is None or other is not None, "a masked load without `other` is undefined on a GPU"
            return load(semantic, pointers, mask, other, *rest, **named)

        @around(BUILDER, "create_masked_load")
        def _(load, pointers, mask, *rest, **named):
            accesses.record(pointers, mask, writing=False)
            return load(pointers, mask, *rest, **named)

        @around(BUILDER, "create_masked_store")
        def _(store, pointers, values, mask, *rest, **named):
            accesses.record(pointers, mask, writing=True)
            return store(pointers, values, mask, *rest, **named)

        @around(BUILDER, "create_atomic_rmw")
        def _(update, operation, pointers, values, mask, *rest):
            accesses.record(pointers, mask, writing=None)
            return update(operation, pointers, values, mask, *rest)

        @around(BUILDER, "create_barrier")
        def _(_):
            accesses.barriers += 1

        @around(BUILDER, "create_dot")
        def _(dot, left, right, total, precision, *rest):
            if precision.name.lower() != "tf32x3":
                return dot(left, right, total, precision, *rest)
            return interpreter.TensorHandle(total.data + tf32x3(left.data, right.data), total.dtype.scalar)

        # Most of the interpreter's time would go to redoing its patches at each call of a device function, and to
        # overflow checks whose result it drops.
        @around(interpreter, "_patch_lang")
        def _(patch_language, function):
            if function.__module__ in patched_modules:
                return None
            patched_modules.add(function.__module__)
            return patch_language(function)

        stack.enter_context(patch.object(BUILDER, "options", replace(BUILDER.options, sanitize_overflow=False)))
        # As on a GPU, these drop a NaN.
        for name, function in (("create_minnumf", np.fmin), ("create_maxnumf", np.fmax)):
            stack.enter_context(patch.object(BUILDER, name, lambda a, b, f=function: BUILDER.binary_op(a, b, f)))
        yield


def _as_passed(value):
    """A float argument reaches a kernel as float32."""
    if not isinstance(value, float):
        return value
    return tl.tensor(interpreter.TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)
