"""The CUDA sources on the CPU, watched for races within a block and for stray accesses."""

import subprocess
import sys

import pytest

from tests.gpu.emulation import build_with_shim


@pytest.mark.skipif(sys.platform != "linux", reason="the shim's fibers are for Linux")
@pytest.mark.parametrize(
    ("sanitizer", "fault", "report"), [("thread", "race", "data race"), ("address", "overrun", "heap-buffer-overflow")]
)
def test_the_samplers_pass_a_sanitizer_that_finds_a_planted_fault(sanitizer, fault, report, tmp_path):
    build_with_shim("sanitized.cpp", tmp_path / "program", "-g1", f"-fsanitize={sanitizer}")
    clean = subprocess.run([tmp_path / "program"], capture_output=True, text=True)
    assert clean.returncode == 0, clean.stderr
    assert report in subprocess.run([tmp_path / "program", fault], capture_output=True, text=True).stderr
