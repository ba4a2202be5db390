"""The CPU back end: allocates results and calls the C++ kernels. `fastproto.reference` documents each function."""

import os
from typing import Any

import torch
from torch import Tensor

from fastproto import reference
from fastproto.backends import BackendError, Status
from fastproto.backends.native import extension
from fastproto.reference.propagation import DEGREE_FLOOR

_INSTRUCTION_SETS = ("avx512", "avx2", "baseline")


def instruction_sets() -> list[str]:
    """Return the builds of the kernels that this CPU can run, fastest first."""
    return [name for name in _INSTRUCTION_SETS if hasattr(extension(), name)]


def instruction_set() -> str:
    """Return the build in use: the one that FASTPROTO_ISA names, or else the fastest."""
    present = instruction_sets()
    name = os.environ.get("FASTPROTO_ISA") or present[0]
    if name not in present:
        raise BackendError(f"FASTPROTO_ISA is {name!r}, but this CPU runs only {', '.join(present)}")
    return name


def accepts(tensor: Tensor) -> bool:
    return tensor.is_cpu


def missing(kernel: str) -> str | None:
    try:
        extension()
    except BackendError as error:
        return str(error)
    return None


def status() -> list[Status]:
    try:
        detail = f"C++ for {instruction_set()} (of {', '.join(instruction_sets())}), {torch.get_num_threads()} threads"
    except BackendError as error:
        return [Status("cpu", False, str(error))]
    return [Status("cpu", True, detail)]


def farthest_point_sample(points: Tensor, offsets: Tensor, counts: Tensor, slots: int, start: int) -> Tensor:
    picks = counts.new_empty(len(counts), slots)
    _call("farthest_point_sample", points, offsets, counts, picks, len(counts), points.shape[1], slots, start)
    return picks


def class_moments(features: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor, Tensor]:
    dim = features.shape[1]
    results = features.new_empty(classes, dim), features.new_empty(classes, dim, dim), labels.new_empty(classes)
    _call("class_moments", features, labels, *results, *features.shape, classes)
    return results


def class_affine(features: Tensor, labels: Tensor, mean: Tensor, matrices: Tensor, shifts: Tensor) -> Tensor:
    result = features.new_empty(features.shape)
    _call("class_affine", features, labels, mean, matrices, shifts, result, *features.shape, len(mean))
    return result


def matrix_roots(matrices: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
    root, inverse_root = matrices.new_empty(matrices.shape), matrices.new_empty(matrices.shape)
    declined = matrices.new_empty(len(matrices), dtype=torch.bool)
    if _call("matrix_roots", matrices, root, inverse_root, declined, *matrices.shape[:2], ridge):
        # These are singular or indefinite even with the ridge, and only their eigenvalues tell which.
        root[declined], inverse_root[declined] = reference.matrix_roots(matrices[declined], ridge)
    return root, inverse_root


def solve_sylvester(roots: Tensor, right_sides: Tensor, ridge: float) -> Tensor:
    solutions, declined = roots.new_empty(roots.shape), roots.new_empty(len(roots), dtype=torch.bool)
    if _call("solve_sylvester", roots, right_sides, solutions, declined, *roots.shape[:2]):
        solutions[declined] = reference.solve_sylvester(roots[declined], right_sides[declined], ridge)
    return solutions


def class_attention(queries: Tensor, features: Tensor, labels: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
    results = queries.new_empty(queries.shape), queries.new_empty(queries.shape[:2])
    _call("class_attention", queries, features, labels, mean, *results, len(features), *queries.shape)
    return results


def class_attention_backward(queries: Tensor, features: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *tensors, with_features = rest
    results = queries.new_empty(queries.shape), features.new_empty(features.shape if with_features else 0)
    _call("class_attention_backward", queries, features, *tensors, *results, len(features), *queries.shape)
    return results


def min_distance(points: Tensor, prototypes: Tensor) -> tuple[Tensor, Tensor]:
    results = _nearest(points, len(points), len(prototypes))
    _call("min_distance", points, prototypes, *results, len(points), *prototypes.shape)
    return results


def two_way_distance(points: Tensor, labels: Tensor, prototypes: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    results = *_nearest(points, len(points)), *_nearest(points, *prototypes.shape[:2])
    _call("two_way_distance", points, labels, prototypes, *results, len(points), *prototypes.shape)
    return results


def knn(points: Tensor, queries: Tensor, offsets: Tensor, query_offsets: Tensor, k: int) -> tuple[Tensor, Tensor]:
    results = _nearest(points, len(queries), k)
    _call("knn", points, queries, offsets, query_offsets, *results, len(offsets) - 1, points.shape[1], k)
    return results


def pair_differences(
    queries: Tensor, points: Tensor, indices: Tensor, weights: Tensor, with_queries: bool, with_points: bool
) -> tuple[Tensor, Tensor]:
    results = (
        queries.new_empty(queries.shape if with_queries else 0),
        points.new_empty(points.shape if with_points else 0),
    )
    _call("pair_differences", queries, points, indices, weights, *results, *indices.shape, *points.shape)
    return results


def edge_conv(neighbour_term: Tensor, centre_term: Tensor, neighbours: Tensor, weight: Tensor, slope: float) -> Tensor:
    maximum, sizes = weight.new_empty(len(neighbours), len(weight)), (*neighbours.shape, *weight.shape)
    _call("edge_conv", neighbour_term, centre_term, neighbours, weight, maximum, 0, 0, 0, *sizes, slope)
    return maximum


def edge_conv_statistics(
    neighbour_term: Tensor, centre_term: Tensor, neighbours: Tensor, weight: Tensor, slope: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    maximum, winners = _nearest(weight, len(neighbours), len(weight))
    results = maximum, weight.new_empty(len(weight)), weight.new_empty(len(weight)), winners
    _call(
        "edge_conv", neighbour_term, centre_term, neighbours, weight, *results, *neighbours.shape, *weight.shape, slope
    )
    return results


def edge_conv_backward(
    neighbour_term: Tensor, centre_term: Tensor, neighbours: Tensor, weight: Tensor, slope: float, *rest: Tensor
) -> tuple[Tensor, ...]:
    results = tuple(like.new_empty(like.shape) for like in (neighbour_term, centre_term, weight))
    sizes = *neighbours.shape, *weight.shape
    _call("edge_conv_backward", neighbour_term, centre_term, neighbours, weight, *rest, *results, *sizes, slope)
    return results


def propagate_labels(weights: Tensor, neighbours: Tensor, seeds: Tensor, *settings: float) -> tuple[Tensor, ...]:
    results = seeds.new_empty(seeds.shape), seeds.new_empty(len(seeds)), seeds.new_empty(())
    _call(
        "propagate_labels",
        weights,
        neighbours,
        seeds,
        *results,
        *weights.shape,
        seeds.shape[1],
        *settings,
        DEGREE_FLOOR,
    )
    return results


def ball_query(xyz: Tensor, offsets: Tensor, k: int, radius: float) -> Tensor:
    indices = offsets.new_empty(len(xyz), k)
    _call("ball_query", xyz, offsets, indices, len(offsets) - 1, k, radius)
    return indices


def kernel_point_sums(features: Tensor, xyz: Tensor, neighbours: Tensor, kernel_points: Tensor, reach: float) -> Tensor:
    sums = features.new_empty(*features.shape, len(kernel_points))
    sizes = *features.shape, neighbours.shape[1], len(kernel_points)
    _call("kernel_point_sums", features, xyz, neighbours, kernel_points, sums, *sizes, reach)
    return sums


def kernel_point_sums_backward(
    grad: Tensor, xyz: Tensor, neighbours: Tensor, kernel_points: Tensor, reach: float
) -> Tensor:
    result = grad.new_empty(grad.shape[:2])
    sizes = *result.shape, neighbours.shape[1], len(kernel_points)
    _call("kernel_point_sums_backward", grad, xyz, neighbours, kernel_points, result, *sizes, reach)
    return result


def window_attention(qkv: Tensor, tables: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *windows, window, scale = rest
    points, _, heads, channels = qkv.shape
    results = qkv.new_empty(points, heads, channels), qkv.new_empty(points, heads)
    sizes = points, heads, tables.shape[2], len(windows[3])
    _call("window_attention", qkv, tables, *windows, *results, *sizes, window, scale)
    return results


def window_attention_backward(qkv: Tensor, tables: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *windows, window, scale, log_sums, grad, baselines = rest
    results = qkv.new_zeros(qkv.shape), tables.new_empty(tables.shape)
    sizes = *log_sums.shape, tables.shape[2], len(windows[3])
    _call(
        "window_attention_backward", qkv, tables, *windows, log_sums, grad, baselines, *results, *sizes, window, scale
    )
    return results


def neighbour_max(features: Tensor, neighbours: Tensor) -> tuple[Tensor, Tensor]:
    results = _nearest(features, len(neighbours), features.shape[1])
    _call("neighbour_max", features, neighbours, *results, *neighbours.shape, features.shape[1])
    return results


def neighbour_max_backward(grad: Tensor, neighbours: Tensor, winners: Tensor, points: int) -> Tensor:
    result = grad.new_zeros(points, grad.shape[1])
    _call("neighbour_max_backward", grad, winners, result, *grad.shape)
    return result


def _nearest(like: Tensor, *shape: int) -> tuple[Tensor, Tensor]:
    return like.new_empty(shape), like.new_empty(shape, dtype=torch.int64)


def _call(kernel: str, *arguments: Any) -> Any:
    """Run a kernel. The address of an empty tensor is null."""
    addresses = [value.data_ptr() if isinstance(value, Tensor) else value for value in arguments]
    return getattr(getattr(extension(), instruction_set()), kernel)(*addresses)
