"""Time and memory of a call, on the CPU or a GPU."""

import ctypes
import gc
import re
import time
from pathlib import Path

import torch


def finished(function):
    """Wrap a call so that it returns only when the GPU has done its work."""

    def call():
        function()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    return call


def best_time(function, seconds=0.3, rounds=2):
    """Return the shortest of at least `rounds` calls, repeated for `seconds`."""
    call, times = finished(function), []
    while len(times) < rounds or sum(times) < seconds:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def unit_product():
    """Return a call that takes one unit: a 2048^3 float32 matrix product on the CPU."""
    left, right, result = torch.rand(3, 2048, 2048, device="cpu")
    return lambda: torch.mm(left, right, out=result)


def extra_memory(function, device="cpu"):
    """Return the most bytes that a call holds at once, beyond what was held before it. On the CPU it needs glibc."""
    function()
    gc.collect()
    if torch.device(device).type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before
    # Resident memory counts the kernels' own workspace too, which torch's profiler cannot see.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_peak()
    function()
    return resident_peak() - before


def resident_peak():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
