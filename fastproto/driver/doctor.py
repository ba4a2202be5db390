"""`fastproto doctor`: the back ends on this machine, each checked against the reference in float64."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fastproto import __version__, backends, ops

TOLERANCE = 1e-3
POINTS, DIM = 700, 40

Example = tuple[Callable[..., Any], list[Tensor]]


def examples() -> dict[str, Example]:
    """Return a call and its tensors for each op. Together with their gradients they reach every kernel."""
    random = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=random)

    # On a coarse lattice distances are exact in float32, so that every back end must pick the same rows.
    rows, space = (torch.randint(-32, 32, (POINTS, dim), generator=random) / 16 for dim in (DIM, 3))
    labels, prototypes = torch.arange(POINTS) % 3 - 1, rows[:60].view(2, 30, DIM) + 0.25
    neighbours = (torch.arange(POINTS)[:, None] + torch.arange(1, 9) ** 2) % POINTS
    matrices = torch.stack([rows.T.cov(), rows[:100].T.cov()])
    edges = [normal(POINTS, DIM), normal(POINTS, DIM), neighbours, normal(24, DIM)]
    return {
        "farthest_point_sample, 3-D": (lambda points: ops.farthest_point_sample(points, 50), [space]),
        "farthest_point_sample, features": (lambda points: ops.farthest_point_sample(points, 50), [rows]),
        "class_moments": (lambda *tensors: ops.class_moments(tensors[0], tensors[1], 2), [rows, labels]),
        "matrix_roots": (ops.matrix_roots, [matrices]),
        "whitened_attention": (ops.whitened_attention, [prototypes, rows, labels, normal(2, DIM), matrices]),
        "min_distance": (ops.min_distance, [rows, prototypes]),
        "two_way_distance": (ops.two_way_distance, [rows, labels, prototypes]),
        "knn, 3-D": (lambda points: ops.knn(points, 20), [space]),
        "knn, features": (lambda points: ops.knn(points, 20), [rows]),
        "edge_conv": (lambda *tensors: ops.edge_conv(*(tensor.detach() for tensor in tensors)), edges),
        "edge_conv_statistics": (ops.edge_conv_statistics, edges),
        "propagate_labels": (
            lambda *tensors: ops.propagate_labels(*tensors)[0],
            [neighbours, normal(POINTS, 8).abs(), normal(POINTS, 3)],
        ),
        "neighbour_max": (ops.neighbour_max, [rows, neighbours]),
        "ball_query": (lambda points: ops.ball_query(points, 8, 0.9), [space]),
        "kernel_point_sums": (
            lambda values, edges: ops.kernel_point_sums(values, space.to(values), edges, space[:15].to(values), 3.0),
            [normal(POINTS, 6), neighbours],
        ),
        "window_attention": (
            lambda qkv, tables, rows: ops.window_attention(
                qkv, tables, space.to(qkv), rows // 30, rows // 100, rows[::8], 2.0
            ),
            [normal(POINTS, 3, 2, 16), normal(3, 64, 2, 16, 3), torch.arange(POINTS)],
        ),
    }


def largest_error(example: Example, device: str) -> float:
    """Return the largest error of any result or gradient, relative to that tensor's largest entry."""
    pairs = zip(_results(example, device, torch.float32), _results(example, "cpu", torch.float64), strict=True)
    errors = []
    for actual, expected in pairs:
        gaps = torch.where(actual == expected, 0, actual.double() - expected).abs()
        errors.append(gaps.max() / (expected.nan_to_num(0, 0, 0).abs().max() if expected.is_floating_point() else 1))
    return torch.stack(errors).max().item()


def _results(example: Example, device: str, dtype: torch.dtype) -> list[Tensor]:
    function, tensors = example
    inputs = [
        tensor.to(device, dtype, copy=True).requires_grad_() if tensor.is_floating_point() else tensor.to(device)
        for tensor in tensors
    ]
    results = tree_leaves(function(*inputs))
    if smooth := [result for result in results if result.requires_grad]:
        mixes = [torch.arange(result.numel()).cos().view_as(result).to(result) * result.isfinite() for result in smooth]
        results += torch.autograd.grad(smooth, [tensor for tensor in inputs if tensor.requires_grad], mixes)
    return [result.detach().cpu() for result in results]


def doctor() -> None:
    """Print the report, and raise if the CPU kernels are absent or any kernel is wrong."""
    print(f"fastproto {__version__}")
    lines = backends.status()
    for line in lines:
        print(f"{line.name:<13} {'present' if line.available else 'absent':<8} {line.detail}")
    present = {line.name.split()[0] for line in lines if line.available}
    faults = [] if "cpu" in present else ["the CPU kernels do not load"]
    for name, device in (("cpu", "cpu"), ("gpu", "cuda")):
        if name in present:
            print(f"\n{name}: largest error of results and gradients against float64 (at most {TOLERANCE:g})")
            faults += [f"{op} fails on the {name}" for op, call in examples().items() if not _check(op, call, device)]
    if faults:
        raise RuntimeError("; ".join(faults))


def _check(op: str, example: Example, device: str) -> bool:
    try:
        with backends.use("cpu" if device == "cpu" else "gpu"):
            error = largest_error(example, device)
    except backends.BackendError as absent:
        print(f"  {op:<32} no kernel, so plain PyTorch runs: {absent}")
        return True
    print(f"  {op:<32} {error:<8.1e} {'ok' if error <= TOLERANCE else 'WRONG'}")
    return error <= TOLERANCE
