"""Whatever an op is given, it returns or raises; and it works in threads, in forked workers and at great sizes."""

import inspect
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from fastproto import ops
from tests.ops.cases import HUGE, NOT_FINITE, SEEDS, Draw, registered_calls
from tests.ops.test_contract import NAMES, Call, arguments_of, assert_identical, each_op

REFUSALS = (TypeError, ValueError, RuntimeError, MemoryError, OverflowError)
INTEGERS = (-(2**63), -2, -1, 0, 1, 2**31, 2**32 + 1, 2**62, 2**63 - 1)
FLOATS = (*NOT_FINITE, *HUGE, 0.0, -1.0, 1e-45, 1e-30, 1e300)
LONG_AXES = (2**31, 2**32 + 1, 2**40)


def resized(tensor, old, new):
    """Return the tensor with every axis of one size made another, in no memory if that is long."""
    shape = [new if size == old else size for size in tensor.shape]
    return tensor.new_zeros(()).expand(shape) if old in tensor.shape else tensor


def mistaken(draw, arguments):
    """Return the arguments of a registered op with one thing changed."""
    arguments, index = list(arguments), draw.randrange(len(arguments))
    value = arguments[index]
    if not isinstance(value, torch.Tensor):
        arguments[index] = draw.choice({bool: (False, True), int: INTEGERS, float: FLOATS}[type(value)])
    elif value.ndim and draw.random() < 0.5:
        old, new, alone = draw.choice(value.shape), draw.choice((0, 0, 1, 5, *LONG_AXES)), draw.random() < 0.3
        for place, other in enumerate(arguments):
            if isinstance(other, torch.Tensor) and (place == index or not alone):
                arguments[place] = resized(other, old, new)
    elif 0 < value.numel() < 2**24:
        junk = torch.tensor(FLOATS if value.is_floating_point() else draw.choice((INTEGERS, (-1, 0), (0, 1, 2))))
        changed = torch.rand(value.shape) < draw.choice((0.01, 0.3, 1))
        arguments[index] = torch.where(changed, junk[torch.randint(len(junk), value.shape)].to(value.dtype), value)
    return arguments


@each_op
def test_a_registered_op_raises_or_returns_the_shapes_that_it_declares(name):
    outcomes = set()
    for seed in SEEDS:
        draw = Draw(seed)
        for op, arguments in registered_calls(name, draw):
            for _ in range(8):
                try:
                    changed = mistaken(draw, mistaken(draw, arguments) if draw.random() < 0.5 else arguments)
                    results = op(*changed)
                except REFUSALS:
                    outcomes.add("raised")
                    continue
                outcomes.add("returned")
                declared = op(
                    *[on_meta(key.name, value) for key, value in zip(op._schema.arguments, changed, strict=True)]
                )
                assert shapes(results) == shapes(declared)
    assert outcomes == {"raised", "returned"}


def on_meta(name, value):
    return value.to("meta") if isinstance(value, torch.Tensor) and not name.endswith(("offsets", "counts")) else value


def shapes(results):
    return [(part.shape, part.dtype) for part in (results if isinstance(results, tuple) else [results])]


def oddities(value):
    yield from (None, "3", [], [[1.5]], np.ones((14, 5)), True, 1j, 10**30, *INTEGERS, *FLOATS)
    tensor = value if isinstance(value, torch.Tensor) else torch.tensor([0, 14])
    yield from (tensor.to(dtype) for dtype in (torch.bool, torch.complex64, torch.float8_e5m2, torch.uint64))
    yield from (tensor.to("meta"), tensor.to_sparse(), tensor[None], tensor[..., :0], tensor.sum())
    yield torch.nested.as_nested_tensor([tensor, tensor[:1]], layout=torch.jagged)
    if tensor.is_floating_point():
        yield tensor.to_mkldnn() if torch.backends.mkldnn.is_available() else tensor


@pytest.mark.parametrize("name", [*NAMES, "cloud_groups", "root_residual"])
def test_a_public_op_survives_anything_in_any_argument(name):
    op = getattr(ops, name)
    others = {
        "cloud_groups": arguments_of("class_moments"),
        "root_residual": dict.fromkeys(["root", "inverse_root"], torch.eye(3)),
    }
    arguments = others.get(name) or arguments_of(name)
    expected = op(**arguments)
    for key in inspect.signature(op).parameters:
        for oddity in oddities(arguments.get(key)):
            with suppress(*REFUSALS):
                op(**arguments | {key: oddity})
    assert_identical(op(**arguments), expected)


@each_op
def test_a_lazily_negated_view_is_read_as_its_values(name):
    call = Call(name)
    views = [torch.complex(part, -part).conj().imag if part.is_floating_point() else part for part in call.tensors]
    assert_identical(call(*views), call(*call.tensors))


def all_results(calls):
    return [call.results(*call.tensors) for call in calls]


@pytest.fixture
def calls():
    """Calls large enough to be shared out, with two threads to share them."""
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield [Call(name, points=1200, dim=20) for name in NAMES]
    torch.set_num_threads(threads)


def test_ops_run_in_several_threads_at_once(calls):
    expected = all_results(calls)
    with ThreadPoolExecutor(4) as pool:
        assert_identical(list(pool.map(all_results, [calls] * 4)), [expected] * 4)


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_ops_run_in_forked_workers_after_the_parent_has_used_them(calls):
    expected = all_results(calls)
    settings = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 120}
    loader = DataLoader([0, 1], None, collate_fn=lambda _: all_results(calls), **settings)
    torch.testing.assert_close(list(loader), [expected] * 2)


@each_op
def test_an_axis_past_32_bits_is_refused_before_any_copy(name):
    arguments = arguments_of(name, dim=16)
    old = 2 if name == "matrix_roots" else 14
    with pytest.raises(ValueError, match=f"at most .* {2**31}"):
        getattr(ops, name)(
            **{key: resized(value, old, 2**31) if torch.is_tensor(value) else value for key, value in arguments.items()}
        )


def test_rows_beyond_2_to_the_31_elements_are_addressed_rightly(tmp_path):
    """The features are a file of holes, of which the ops read only the labelled or listed rows."""
    points, dim, last = 2**23 + 40, 256, 40
    features = torch.from_file(str(tmp_path / "features"), shared=True, size=points * dim).view(points, dim)
    features[-last:], labels = torch.randn(last, dim), torch.full((points,), -1)
    labels[-last:], stacks, rows = 0, torch.randn(1, 3, dim), torch.arange(last).view(-1, 4)

    def results(features, labels, first):
        moments = ops.class_moments(features, labels, 1)
        nearest = ops.two_way_distance(features, labels, stacks)
        attended = ops.whitened_attention(stacks, features, labels, moments.mean, torch.eye(dim)[None])
        picks = ops.farthest_point_sample(features, [0, 5], offsets=[0, first, first + last])[1]
        pooled = ops.neighbour_max(features, rows + first)
        return moments, nearest.to_point, nearest.nearest_point - first, attended, picks - first, pooled

    assert_identical(results(features, labels, points - last), results(features[-last:].clone(), labels[-last:], 0))
