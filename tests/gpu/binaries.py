"""Compile every Triton kernel for one architecture with no GPU, and print what each binary needs, as JSON.

    python -m tests.gpu.binaries 90 [DIM ...]

The launch wrappers run on meta tensors, which have no values: a read back to the host would raise.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget

from fastproto._kernels.launch import Kernel
from fastproto.backends import gpu
from tests.gpu.workload import calls


def describe(binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.run(command, capture_output=True, text=True).stdout))
    products = [line for line in binary.asm["ttir"].splitlines() if re.search(r"= tt\.dot ", line)]
    return {
        "kernel": binary.name,
        "registers": int(usage["REG"]),
        "spilled": int(usage["STACK"]) + int(usage["LOCAL"]),
        "shared": binary.metadata.shared,
        "products": sorted({"float64" if "xf64>" in line else _precision(line) for line in products}),
        "float_atomics": bool(re.search(r"\b(atom|red)\.\S*f(16|32|64)", binary.asm["ptx"])),
    }


def _precision(line):
    return (re.findall(r"inputPrecision = (\w+)", line) or ["ieee"])[0]


def main(architecture, *dims):
    target = GPUTarget("cuda", architecture, 32)
    driver = SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    driver.get_current_target = lambda: target
    triton.runtime.driver.set_active(driver)
    binaries, launches = {}, {}

    def compile_only(kernel, grid, *arguments, **variant):
        binary = kernel.function.warmup(*arguments, grid=grid, **kernel.tiles, **variant)
        binaries[binary.hash] = binary
        launches[name].append(binary.name)

    no_cuda = SimpleNamespace(sample_space=lambda *_: None, sample_features=lambda *_: None)
    report = {"launches": [], "compiled": []}
    with (
        patch.object(Kernel, "__call__", compile_only),
        patch.multiple(gpu, _cuda=lambda: no_cuda, _device_and_stream=lambda _: (0, 0)),
    ):
        # After the first, sizes that Triton would tell apart if it could: one, multiples of 16, and others.
        for sizes in ((300, 2, 20), (1, 1, 1), (20480, 16, 96), (7777, 33, 101)):
            launches = {}
            for dim in dims:
                for name, (kernel, arguments) in calls("meta", sizes[0], dim, *sizes[1:]).items():
                    launches[name] = []
                    getattr(gpu, kernel)(*arguments)
            report["launches"].append({name: len(names) for name, names in launches.items()})
            report["compiled"].append(len(binaries))
    print(json.dumps(report | {"binaries": [describe(binary) for binary in binaries.values()]}, indent=1))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
