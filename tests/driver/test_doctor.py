import pytest
import torch

from fastproto import backends, reference
from fastproto.backends import cpu
from fastproto.driver import cli, doctor


def test_a_sound_install_passes(capsys):
    assert cli.main(["doctor"]) == 0
    assert "WRONG" not in capsys.readouterr().out


def test_the_examples_reach_every_kernel(monkeypatch):
    reached, run = set(), backends.run
    monkeypatch.setattr(backends, "run", lambda kernel, *arguments: reached.add(kernel) or run(kernel, *arguments))
    doctor.doctor()
    assert reached == set(reference.__all__)


@pytest.mark.parametrize("factor", [1.01, torch.nan])
def test_a_wrong_gradient_kernel_is_named(factor, monkeypatch, capsys):
    monkeypatch.setattr(cpu, "class_affine", lambda *arguments: factor * reference.class_affine(*arguments))
    assert cli.main(["doctor"]) == 1
    assert capsys.readouterr().err == "fastproto doctor: error: class_moments fails on the cpu\n"


def test_absent_cpu_kernels_are_a_fault_with_its_reason(monkeypatch, capsys):
    def broken():
        raise backends.BackendError("the file is gone")

    monkeypatch.setattr(cpu, "extension", broken)
    assert cli.main(["doctor"]) == 1
    assert "the file is gone" in capsys.readouterr().out


def test_a_misspelt_back_end_is_named(monkeypatch, capsys):
    monkeypatch.setattr(backends, "_forced", "cuda")
    assert cli.main(["doctor"]) == 1
    assert "(FASTPROTO_BACKEND) must be one of" in capsys.readouterr().err
