"""Compile the Triton kernels of `workload.calls` for one architecture, with no GPU, and describe each binary.

    python -m tests.gpu.binaries 90 [PART OF A KERNEL'S NAME]

prints one line of JSON for each. `round` is the first of SIZES that needed it.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

from fastproto.backends import gpu
from tests.gpu.tracing import traced
from tests.gpu.workload import calls

# Points, classes and slots. After the first come those that Triton would tell apart if it could: one, multiples of 16.
SIZES = ((300, 2, 20), (1, 1, 1), (20480, 16, 96), (7777, 33, 101))
# Channel counts are specialised on as a multiple of 16 or not.
DIMS = (192, 67)


def describe(binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    products = [line for line in binary.asm["ttir"].splitlines() if "= tt.dot " in line]
    return {
        "registers": int(usage["REG"]),
        "spilled": int(usage["STACK"]) + int(usage["LOCAL"]),
        "shared": binary.metadata.shared,
        "products": sorted({"float64" if "xf64>" in line else _precision(line) for line in products}),
        "float_atomics": bool(re.search(r"tt\.atomic_\w+ .*ptr<b?f\d", binary.asm["ttir"])),
    }


def _precision(line):
    return (re.findall(r"inputPrecision = (\w+)", line) or ["ieee"])[0]


def main(architecture, wanted=""):
    target = GPUTarget("cuda", int(architecture), 32)
    driver = SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    driver.get_current_target = lambda: target
    triton.runtime.driver.set_active(driver)
    seen = set()

    def compile_only(kernel, grid, *arguments, **variant):
        if wanted in kernel.name:
            binary = kernel.function.warmup(*arguments, grid=grid, **kernel.tiles | variant)
            if binary.hash not in seen:
                seen.add(binary.hash)
                print(json.dumps({"kernel": kernel.name, **variant, **place, **describe(binary)}), flush=True)

    for index, (points, classes, slots) in enumerate(SIZES):
        for dim in DIMS:
            place = {"round": index, "dim": dim}
            for kernel, arguments in calls("meta", points, dim, classes, slots).values():
                with traced(compile_only):
                    getattr(gpu, kernel)(*arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
