"""Label propagation by pipelined conjugate gradients (Ghysels and Vanroose), in float64.

That form needs one launch a step: a program finishes the previous step's two inner products from every program's
share, multiplies its rows of the graph, and updates them. Once a class has converged its steps do nothing, so the
host never waits. The launches bound the speed.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastproto._kernels.grouping import group
from fastproto._kernels.launch import Kernel
from fastproto._kernels.tiles import at, look_up, span
from fastproto.reference.propagation import DEGREE_FLOOR


class _Graph(NamedTuple):
    starts: Tensor  # (nodes + 1,), where each node's edges begin
    columns: Tensor  # (edges,)
    values: Tensor  # (edges,)

    def times(self, vectors: Tensor) -> Tensor:
        """Multiply vectors (classes, nodes)."""
        result, (classes, nodes) = torch.empty_like(vectors), vectors.shape
        _multiply_graph((_multiply_graph.cover("ROWS", nodes) * classes,), *self, vectors, result, nodes)
        return result


def propagate_labels(
    weights: Tensor, neighbours: Tensor, seeds: Tensor, alpha: float, tolerance: float, iterations: int
) -> tuple[Tensor, Tensor, Tensor]:
    graph, scales = _normalised_graph(weights, neighbours, alpha)
    target = seeds.T.contiguous().double()
    initial = target.square().sum(1)
    scores = _solve(graph, target, initial, tolerance, iterations)
    errors = (scores - graph.times(scores) - target).square().sum(1) / torch.where(initial == 0, 1, initial)
    residual = torch.cat([errors, errors.new_zeros(1)]).max().sqrt()
    return torch.where(errors.isnan(), torch.nan, scores.T).float().contiguous(), scales.float(), residual.float()


def _normalised_graph(weights: Tensor, neighbours: Tensor, alpha: float) -> tuple[_Graph, Tensor]:
    """Return alpha S, with each edge in both directions, and the scales. Dropped edges lie before the first start."""
    nodes = len(neighbours)
    own = torch.arange(nodes, device=neighbours.device)[:, None].expand_as(neighbours)
    ends = torch.stack([own, neighbours]).masked_fill_((neighbours < 0) | (neighbours == own), -1)
    order, starts = group(ends, nodes)
    rows, columns = (part.flatten()[order] for part in (ends.int(), ends.int().flip(0)))
    graph = _Graph(starts, columns, weights.flatten().repeat(2)[order].double())
    scales = (graph.times(graph.values.new_ones(1, nodes))[0] + DEGREE_FLOOR).rsqrt()
    graph.values.mul_(scales[rows]).mul_(scales[columns]).mul_(alpha)
    return graph, scales


def _solve(graph: _Graph, target: Tensor, initial: Tensor, tolerance: float, iterations: int) -> Tensor:
    classes, nodes = target.shape
    image = target - graph.times(target)
    # The scores, the remainder r, the direction p, A p and A A p. The image A r, read by all programs, alternates.
    state, next_image = target.new_zeros(5, classes, nodes), torch.empty_like(image)
    state[1] = target
    # For each program: its shares of r.r and of r.A r, then the previous r.r and step length.
    programs = min(_step_solver.cover("ROWS", nodes), _step_solver.tiles["PROGRAMS"])
    shares, next_shares = (target.new_zeros(classes, 4, max(programs, 1)) for _ in range(2))
    shares[:, 0, 0], shares[:, 1, 0] = initial, (target * image).sum(1)
    goals = tolerance**2 * initial
    for _ in range(iterations):
        _step_solver((classes, programs), *graph, state, image, next_image, shares, next_shares, goals, nodes)
        image, next_image, shares, next_shares = next_image, image, next_shares, shares
    return state[0]


@triton.jit
def _multiply(
    starts: tl.tensor, columns: tl.tensor, values: tl.tensor, vector: tl.tensor, rows: tl.tensor, UNROLL: tl.constexpr
) -> tl.tensor:
    begin, end = look_up(starts, rows), look_up(starts + 1, rows)
    # A tile 32 wide gives each row to one warp; unrolling keeps several gathers in flight.
    total = tl.zeros([rows.shape[0], 32], tl.float64)
    for first in tl.range(0, tl.max(end - begin), 32, loop_unroll_factor=UNROLL):
        edges = begin[:, None] + first + tl.arange(0, 32)[None, :]
        inside = edges < end[:, None]
        total += tl.load(values + edges, inside, 0) * tl.load(vector + tl.load(columns + edges, inside, 0), inside, 0)
    return tl.sum(total, 1)


@Kernel
def _multiply_graph(
    starts: tl.tensor, columns: tl.tensor, values: tl.tensor, vectors: tl.tensor, result: tl.tensor, nodes: tl.int32,
    ROWS: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    label, tile = tl.program_id(0) // tl.cdiv(nodes, ROWS), tl.program_id(0) % tl.cdiv(nodes, ROWS)
    rows = span(tile * ROWS, nodes, ROWS)
    product = _multiply(starts, columns, values, at(vectors, label, 1, nodes), rows, UNROLL)
    tl.store(at(result, label, 1, nodes) + rows, product, rows >= 0)


@Kernel
def _step_solver(
    starts: tl.tensor, columns: tl.tensor, values: tl.tensor, state: tl.tensor, image: tl.tensor, next_image: tl.tensor,
    shares: tl.tensor, next_shares: tl.tensor, goals: tl.tensor, nodes: tl.int32,
    ROWS: tl.constexpr, UNROLL: tl.constexpr, PROGRAMS: tl.constexpr,
) -> None:  # fmt: skip
    label, program, programs = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    old, new = at(shares, label, 4, programs), at(next_shares, label, 4, programs) + program
    everyone = tl.arange(0, PROGRAMS)
    squared = tl.sum(tl.load(old + everyone, everyone < programs, other=0))
    if not squared > tl.load(goals + label):
        tl.store(new, 0.0)
        return
    curvature = tl.sum(tl.load(old + programs + everyone, everyone < programs, other=0))
    previous, previous_step = tl.load(old + 2 * programs + program), tl.load(old + 3 * programs + program)
    carry = tl.where(previous == 0, 0.0, squared / previous)
    step = squared / (curvature - tl.where(previous == 0, 0.0, carry * squared / previous_step))
    vector, plane = at(image, label, 1, nodes), tl.num_programs(0).to(tl.int64) * nodes
    squares, curvatures = tl.zeros([ROWS], tl.float64), tl.zeros([ROWS], tl.float64)
    for first in range(program * ROWS, nodes, programs * ROWS):
        rows = span(first, nodes, ROWS)
        places, inside = at(state, label, 1, nodes) + rows, rows >= 0
        own, remainder = tl.load(vector + rows, inside, 0), tl.load(places + plane, inside, 0)
        direction = remainder + carry * tl.load(places + 2 * plane, inside, 0)
        once = own + carry * tl.load(places + 3 * plane, inside, 0)
        twice = (
            own
            - _multiply(starts, columns, values, vector, rows, UNROLL)
            + carry * tl.load(places + 4 * plane, inside, 0)
        )
        scores = tl.load(places, inside, 0) + step * direction
        remainder, own = remainder - step * once, own - step * twice
        # Several warps hold a copy of each row: all must have read it before one overwrites it.
        tl.debug_barrier()
        tl.store(places, scores, inside)
        tl.store(places + plane, remainder, inside)
        tl.store(places + 2 * plane, direction, inside)
        tl.store(places + 3 * plane, once, inside)
        tl.store(places + 4 * plane, twice, inside)
        tl.store(at(next_image, label, 1, nodes) + rows, own, inside)
        squares, curvatures = squares + remainder * remainder, curvatures + remainder * own
    tl.store(new, tl.sum(squares))
    tl.store(new + programs, tl.sum(curvatures))
    tl.store(new + 2 * programs, squared)
    tl.store(new + 3 * programs, step)
