"""Every C++ kernel, forward and backward, against the reference on the random calls of `cases.py`."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from fastproto import backends, reference
from fastproto.backends import cpu
from tests.ops.cases import HUGE, NOT_FINITE, SEEDS, Draw, registered_calls
from tests.ops.test_contract import NAMES, SEARCHES, each_op

# The order of a sum decides whether infinite terms make it infinite or NaN.
SUMS = ("class_moments", "class_attention", "edge_conv_statistics", "pair_differences")
SUMS += ("window_attention", "window_attention_backward")


def comparable(kernel, actual, expected):
    """Return the pairs of results, with the reference's value in the entries that the contract leaves open."""
    if kernel == "edge_conv_statistics":
        actual[3] = torch.where(expected[0].isnan(), expected[3], actual[3])
    for ours, theirs in zip(actual, expected, strict=True):
        free = ~theirs.isfinite() & ~ours.isfinite() & (kernel in SUMS)
        yield torch.where(free, theirs, ours), theirs


def assert_like_the_reference(name, special, monkeypatch):
    for seed in SEEDS:
        for op, arguments in registered_calls(name, Draw(seed, special)):
            with backends.use("reference"):
                expected = tree_leaves(op(*arguments))
            for instruction_set in cpu.instruction_sets():
                monkeypatch.setenv("FASTPROTO_ISA", instruction_set)
                actual = tree_leaves(op(*arguments))
                pairs = comparable(op._opname, actual, expected) if special else zip(actual, expected, strict=True)
                for ours, theirs in pairs:
                    largest = max(theirs.nan_to_num(0, 0, 0).abs().max().item(), 1) if theirs.numel() else 0
                    torch.testing.assert_close(
                        ours,
                        theirs,
                        rtol=0,
                        atol=1e-4 * largest if theirs.is_floating_point() else 0,
                        equal_nan=True,
                        msg=f"{op}, seed {seed}, {instruction_set}: {{}}".format,
                    )


@each_op
@pytest.mark.parametrize("special", [(), NOT_FINITE], ids=["finite", "not finite"])
def test_kernels_equal_the_reference(name, special, monkeypatch):
    assert_like_the_reference(name, special, monkeypatch)


@pytest.mark.parametrize("name", [*SEARCHES, "knn", "min_distance", "two_way_distance"])
def test_values_whose_squares_overflow_mislead_no_search(name, monkeypatch):
    assert_like_the_reference(name, HUGE, monkeypatch)


def test_the_cases_reach_every_kernel():
    reached = {op._opname for name in NAMES for seed in range(3) for op, _ in registered_calls(name, Draw(seed))}
    assert reached == set(reference.__all__)
