"""What the compilers make of the kernels. No GPU is needed."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.gpu.emulation import CSRC, CUDA_SOURCES, ROOT

ARCHITECTURES = (80, 90)
CONSUMER_SHARED_BYTES = 99 * 1024


@pytest.fixture(scope="module")
def binaries_by_architecture(tmp_path_factory):
    """Each architecture compiles in a process of its own, where the interpreter is off."""
    pytest.importorskip("triton")
    folder, environment = tmp_path_factory.mktemp("binaries"), os.environ | {"TRITON_INTERPRET": "0"}
    processes = []
    for architecture in map(str, ARCHITECTURES):
        with (folder / architecture).open("w") as file:
            command = [sys.executable, "-m", "tests.gpu.binaries", architecture]
            processes.append(subprocess.Popen(command, cwd=ROOT, env=environment, stdout=file))
    assert not any([process.wait() for process in processes]), "a kernel does not compile"  # noqa: C419
    return {name: list(map(json.loads, (folder / str(name)).read_text().splitlines())) for name in ARCHITECTURES}


@pytest.fixture(params=ARCHITECTURES)
def binaries(request, binaries_by_architecture):
    return binaries_by_architecture[request.param]


def test_every_kernel_of_the_table_is_compiled(binaries):
    from fastproto._kernels.launch import TILES

    assert {binary["kernel"] for binary in binaries} == set(TILES), "tests/gpu/workload.py must reach every kernel"


def test_nothing_spills(binaries):
    assert not [binary for binary in binaries if binary["spilled"]]


def test_shared_memory_fits_a_consumer_card(binaries):
    assert not [binary for binary in binaries if binary["shared"] > CONSUMER_SHARED_BYTES]


def test_every_product_has_float32_accuracy_or_better(binaries):
    assert {"tf32x3"} <= {kind for binary in binaries for kind in binary["products"]} <= {"tf32x3", "ieee", "float64"}


def test_no_float_atomic_makes_a_sum_depend_on_timing(binaries):
    assert not [binary for binary in binaries if binary["float_atomics"]]


def test_new_counts_of_points_classes_and_slots_compile_nothing(binaries):
    assert not [binary for binary in binaries if binary["round"]]


def test_no_kernel_is_tuned_at_run_time():
    assert not [path.name for path in (ROOT / "kernels").glob("*.py") if "autotune" in path.read_text()]


@pytest.mark.skipif(not shutil.which("nvcc"), reason="there is no nvcc")
@pytest.mark.parametrize("source", CUDA_SOURCES, ids=lambda path: path.stem)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_cuda_kernels_keep_to_registers_and_shared_memory(source, architecture, tmp_path):
    command = ["nvcc", "-std=c++17", "-O3", f"-I{CSRC}", f"-arch=sm_{architecture}", "-cubin", "-Xptxas=-v", source]
    report = subprocess.run([*command, "-o", tmp_path / "binary"], capture_output=True, text=True, check=True).stderr
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", report)) == {"0"}, report
    assert all(int(size) <= CONSUMER_SHARED_BYTES for size in re.findall(r"(\d+) bytes smem", report))
