import re
import runpy
import sys
from pathlib import Path
from unittest.mock import MagicMock

import pytest


@pytest.fixture
def codes(monkeypatch):
    """The codes that nvcc is asked for, given a TORCH_CUDA_ARCH_LIST."""
    for name in ("ninja", "pybind11", "setuptools", "setuptools.command.build_ext"):
        monkeypatch.setitem(sys.modules, name, MagicMock(build_ext=object))
    flags = runpy.run_path(str(Path(__file__).parents[1] / "setup.py"))["architecture_flags"]

    def codes(listed):
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
        return " ".join(re.findall(r",code=(\w+)", flags()))

    return codes


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        ("", "sm_80 sm_90 compute_90"),
        ("12.0;8.6+PTX", "sm_86 sm_120 compute_86 compute_120"),
        ("5.2 6.0 7.0 8.0 9.0a+PTX", "sm_80 sm_90 compute_90"),
        ("7.5+PTX", "sm_80 compute_80"),
    ],
)
def test_the_list_of_architectures_is_respected(codes, listed, expected):
    assert codes(listed) == expected


def test_a_list_of_other_things_is_refused(codes):
    with pytest.raises(SystemExit, match=r"must hold numbers.*sm_80"):
        codes("sm_80")
