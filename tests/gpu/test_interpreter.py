"""The emulation finds planted faults that Triton's own interpreter lets pass."""

import pytest
import torch

triton, tl = pytest.importorskip("triton"), pytest.importorskip("triton.language")

from tests.gpu.emulation import emulated_kernels  # noqa: E402

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU nothing is emulated")


@triton.jit
def planted(source, target, FAULT: tl.constexpr):
    lanes = tl.arange(0, 4)
    places = tl.program_id(0) * 4 + lanes
    if FAULT == "outside":
        places += 1
    values = tl.load(source + places, lanes < 3) if FAULT == "other" else tl.load(source + places)
    if FAULT == "another writes":
        values += tl.load(target + 7 - places)
    if FAULT == "no barrier":
        values += tl.load(target + tl.program_id(0) * 4 + 3 - lanes)
    tl.store(target + places, values)


@pytest.mark.parametrize("fault", ["outside", "other", "another writes", "no barrier"])
def test_a_planted_fault_is_found(fault):
    source, target = torch.arange(9.0)[:8], torch.zeros(8)
    with emulated_kernels():
        planted[(2,)](source, target, FAULT="none")
        assert torch.equal(target, source)
        with pytest.raises((AssertionError, triton.runtime.errors.InterpreterError), match=fault):
            planted[(2,)](source, target, FAULT=fault)


def test_fresh_memory_is_not_zero():
    with emulated_kernels():
        assert torch.empty(4).isnan().all()
