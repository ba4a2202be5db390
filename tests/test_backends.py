import pytest
import torch

from fastproto import backends, ops, reference
from fastproto.backends import cpu, native


def sample():
    return ops.farthest_point_sample(torch.tensor([[0.0], [1], [3]]), 2).tolist()


def test_the_choice_follows_device_and_type_and_can_be_forced():
    points = torch.zeros(1)
    assert [backends.chosen("knn", tensor) for tensor in (points, points.double())] == ["cpu", "reference"]
    with backends.use("reference"):
        assert backends.chosen("knn", points) == "reference"
    assert backends.chosen("knn", points) == "cpu"


def test_the_cpu_kernel_is_what_runs(monkeypatch):
    monkeypatch.delattr(reference, "farthest_point_sample")
    assert sample() == [0, 2]


def test_an_unknown_or_unsuited_back_end_is_refused(monkeypatch):
    with pytest.raises(ValueError, match="one of reference, cpu, gpu"), backends.use("cuda"):
        sample()
    with pytest.raises(backends.BackendError, match="cannot take tensors on cpu"), backends.use("gpu"):
        sample()
    monkeypatch.setenv("FASTPROTO_ISA", "mmx")
    with pytest.raises(backends.BackendError, match="FASTPROTO_ISA"):
        sample()


def test_a_binary_from_other_sources_never_runs(monkeypatch):
    monkeypatch.setattr(native, "source_digest", lambda csrc: "edited")
    monkeypatch.setattr(cpu, "extension", native.extension.__wrapped__)
    with pytest.raises(backends.BackendError, match=r"other sources.*pip install"):
        sample()
    with backends.use("reference"):
        assert sample() == [0, 2]
