"""What every op promises alike: it behaves as one of torch's own."""

from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastproto import ops
from tests.numerics import wide, with_gradients

SEARCHES = ("farthest_point_sample", "ball_query")
GEOMETRY = ("xyz", "kernel_points")  # These take no gradient.


def arguments_of(name, points=14, dim=5):
    rows, labels, stacks = torch.randn(points, dim), torch.arange(points) % 3 - 1, torch.randn(2, 3, dim)
    neighbours = (torch.arange(points)[:, None] + torch.tensor([1, 2, 5])) % max(points, 1)
    square, xyz = torch.randn(2, dim, 2 * dim), torch.rand(points, 3)
    edges = {
        "neighbour_term": rows,
        "centre_term": torch.randn(points, dim),
        "neighbours": neighbours,
        "weight": stacks[0],
    }
    return {
        "farthest_point_sample": {"points": rows, "count": min(points, 4)},
        "class_moments": {"features": rows, "labels": labels, "classes": 2},
        "matrix_roots": {"matrices": (square @ square.mT)[:points]},
        "whitened_attention": {
            "queries": stacks,
            "features": rows,
            "labels": labels,
            "mean": torch.randn(2, dim),
            "inverse_root": square[..., :dim] / dim,
        },
        "min_distance": {"points": rows, "prototypes": stacks},
        "two_way_distance": {"points": rows, "labels": labels.abs(), "prototypes": stacks},
        "knn": {"points": rows, "k": 3},
        "edge_conv": edges,
        "edge_conv_statistics": edges,
        "propagate_labels": {
            "neighbours": neighbours,
            "weights": torch.rand(points, 3) + 0.1,
            "seeds": rows[:, :2],
            "alpha": 0.5,
        },
        "neighbour_max": {"features": rows, "neighbours": neighbours[::2]},
        "ball_query": {"xyz": xyz, "k": 4, "radius": 0.5},
        "kernel_point_sums": {
            "features": rows,
            "xyz": xyz,
            "neighbours": neighbours,
            "kernel_points": torch.randn(4, 3) / 4,
            "reach": 1.0,
        },
        "window_attention": {
            "qkv": torch.randn(points, 3, 2, min(dim, 16)),
            "tables": torch.randn(3, 2, 2, min(dim, 16), 3),
            "xyz": xyz,
            "cells": torch.arange(points) // 4,
            "regions": torch.arange(points) // 10,
            "sparse": torch.arange(points)[::3],
            "window": 0.5,
        },
    }[name]


class Call:
    """An op as a function of its tensors alone."""

    def __init__(self, name, **sizes):
        self.op, self.arguments = getattr(ops, name), arguments_of(name, **sizes)
        self.differentiable = name not in SEARCHES
        self.arrays = {key: value for key, value in self.arguments.items() if isinstance(value, torch.Tensor)}
        self.names = [key for key in self.arrays if not (self.differentiable and key in GEOMETRY)]
        self.tensors = [self.arguments[key].contiguous() for key in self.names]

    def __call__(self, *tensors):
        return self.op(**self.arguments | dict(zip(self.names, tensors, strict=True)))

    def results(self, *tensors, function=None):
        function = function or self
        return [*tree_leaves(function(*tensors)), *(with_gradients(function, *tensors) if self.differentiable else [])]


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        if op.namespace == "fastproto":
            self.calls.append((op, arguments))
        return op(*arguments, **keywords or {})


NAMES = [name for name in ops.__all__ if name.islower() and name not in ("root_residual", "cloud_groups")]
each_op = pytest.mark.parametrize("name", NAMES)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def registered_calls(call):
    with Recorder() as recorder:
        call.results(*call.tensors)
    return dict(recorder.calls).items()


@each_op
def test_strided_inputs_give_identical_results(device, name):
    call = Call(name)
    strided = [torch.stack([tensor, tensor], -1)[..., 1] for tensor in call.tensors]
    torch.testing.assert_close(call.results(*strided), call.results(*call.tensors), rtol=1e-5, atol=1e-6)


@each_op
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_half_inputs_and_autocast_are_computed_in_float32(device, name, half):
    call = Call(name)
    halves = [tensor.to(half) if tensor.is_floating_point() else tensor.int() for tensor in call.tensors]
    expected = call(*[tensor.to(like.dtype) for tensor, like in zip(halves, call.tensors, strict=True)])
    with torch.autocast(device.type, dtype=half):
        assert_identical(call(*halves), expected)


@each_op
def test_no_points_is_legal(device, name):
    call = Call(name, points=0)
    assert_identical(
        [part.double() for part in call.results(*call.tensors)],
        [part.double() for part in call.results(*wide(*call.tensors))],
    )


@each_op
def test_registered_ops_pass_opcheck(name):
    for op, arguments in registered_calls(Call(name)):
        forward = op.name().removeprefix("fastproto::") in {*NAMES, "class_attention"} - {"edge_conv", *SEARCHES}
        leaves = [
            value.detach().clone().requires_grad_(forward and value.is_floating_point() and key.name not in GEOMETRY)
            if isinstance(value, torch.Tensor)
            else value
            for key, value in zip(op._schema.arguments, arguments, strict=True)
        ]
        assert set(torch.library.opcheck(op, leaves).values()) == {"SUCCESS"}


@each_op
def test_ops_compile_as_one_graph_for_any_number_of_points(name):
    torch.compiler.reset()
    compiled = torch.compile(Call.__call__, fullgraph=True, dynamic=True, backend="aot_eager")
    for call in Call(name), Call(name, points=23):
        actual = call.results(*call.tensors, function=partial(compiled, call))
        torch.testing.assert_close(actual, call.results(*call.tensors))


@pytest.mark.parametrize("name", [name for name in NAMES if name not in SEARCHES])
def test_float64_passes_gradcheck(name):
    call = Call(name, points=9, dim=3)
    leaves = [tensor.requires_grad_(tensor.is_floating_point()) for tensor in wide(*call.tensors)]
    assert torch.autograd.gradcheck(
        lambda *tensors: [part for part in tree_leaves(call(*tensors)) if part.requires_grad], leaves
    )


@each_op
def test_results_do_not_depend_on_the_number_of_threads(name):
    call, threads = Call(name, points=3000, dim=100), torch.get_num_threads()
    for op, arguments in registered_calls(call):
        with torch.no_grad():
            expected = op(*arguments)
            torch.set_num_threads(1 if threads > 1 else 3)
            try:
                assert_identical(op(*arguments), expected)
            finally:
                torch.set_num_threads(threads)


@each_op
def test_a_wrong_type_or_shape_names_the_argument(name):
    call = Call(name)
    for key, tensor in call.arrays.items():
        wrong_type = tensor.long() if tensor.is_floating_point() else tensor.float()
        for wrong in (wrong_type, tensor.tolist()):
            with pytest.raises(TypeError, match=key):
                call.op(**call.arguments | {key: wrong})
        with pytest.raises(ValueError, match=key):
            call.op(**call.arguments | {key: tensor.flatten()[0]})


def test_a_second_derivative_is_refused():
    points = torch.randn(5, 3, requires_grad=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.grad(ops.knn(points, 2).distances.sum(), points, create_graph=True)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (
            "min_distance",
            {"prototypes": torch.zeros(2, 3, 4)},
            r"prototypes must have shape .* with dim = 5, not \(2, 3, 4\)",
        ),
        ("min_distance", {"prototypes": torch.zeros(2, 3, 5).double()}, "prototypes is torch.float64"),
        ("class_moments", {"labels": torch.zeros(13).long()}, "labels must have shape .* with points = 14"),
        ("class_moments", {"labels": torch.full((14,), 2)}, r"labels must lie in -1\.\.1, but 2 occurs"),
        ("class_moments", {"classes": -1}, "classes must not be negative"),
        ("two_way_distance", {"labels": torch.full((14,), -2)}, "labels must lie in"),
        ("whitened_attention", {"labels": torch.full((14,), 255)}, "labels must lie in"),
        ("edge_conv", {"neighbours": torch.full((14, 2), 14)}, "neighbours must lie in"),
        ("propagate_labels", {"alpha": 1}, "alpha"),
        ("matrix_roots", {"ridge": -1.0}, "ridge"),
        ("matrix_roots", {"matrices": torch.zeros(3, 4)}, "matrices"),
        ("farthest_point_sample", {"count": 0.25}, "count must be an integer"),
        ("farthest_point_sample", {"start": 14}, "start is 14"),
        ("farthest_point_sample", {"offsets": [0, 3, 14]}, "count is 4, but cloud 0 has only 3 points"),
        ("knn", {"points": torch.zeros(4, 0)}, "points must have shape .* with dim > 0"),
        ("knn", {"queries": torch.zeros(2, 5), "offsets": [0, 14]}, "query_offsets"),
        ("ball_query", {"xyz": torch.zeros(4, 2)}, r"xyz must have shape \(points, 3\)"),
        ("neighbour_max", {"neighbours": torch.full((3, 2), 14)}, "neighbours must lie in"),
        ("ball_query", {"radius": float("nan")}, "radius must be finite"),
        ("kernel_point_sums", {"reach": 0.0}, "reach must be finite and above 0"),
        ("kernel_point_sums", {"neighbours": torch.full((14, 2), 14)}, "neighbours must lie in"),
        ("window_attention", {"cells": torch.full((14,), 14)}, "cells, regions and sparse must lie in"),
        ("window_attention", {"tables": torch.zeros(3, 0, 2, 5, 3)}, "tables must have 1 to 1024 bins"),
        ("window_attention", {"tables": torch.zeros(3, 8, 1, 5, 3)}, "tables must have shape .* with heads = 2"),
        ("window_attention", {"window": -1.0}, "window must be finite"),
    ],
)
def test_errors_say_what_was_found(name, change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(ops, name)(**arguments_of(name) | change)


@pytest.mark.parametrize("name", [*SEARCHES, "knn"])
@pytest.mark.parametrize(
    "offsets", [[0, 9, 5, 14], [0, 13], [1, 14], [0, 15], [], torch.tensor([0.0, 14]), torch.ones(4), 14]
)
def test_malformed_offsets_are_refused(name, offsets):
    with pytest.raises(ValueError, match="offsets"):
        getattr(ops, name)(**arguments_of(name), offsets=offsets)
