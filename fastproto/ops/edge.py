"""The per-edge part of an EdgeConv layer, with no per-edge tensor."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastproto import backends
from fastproto.ops.arguments import as_float, as_index, check_range, floats, integers
from fastproto.ops.registration import gradient, operator

_TERMS, _WEIGHT = floats("points", "hidden"), floats("outputs", "hidden")
_MAXIMUM, _WINNERS, _CHANNELS = floats("points", "outputs"), integers("points", "outputs"), floats("outputs")
_INPUTS: dict[str, Any] = {
    "neighbour_term": _TERMS,
    "centre_term": _TERMS,
    "neighbours": integers("points", "k"),
    "weight": _WEIGHT,
    "slope": float,
}


class EdgeStatistics(NamedTuple):
    maximum: Tensor  # (points, outputs)
    mean: Tensor  # (outputs,), over all edges
    variance: Tensor  # (outputs,), over all edges, biased


def edge_conv(
    neighbour_term: Tensor, centre_term: Tensor, neighbours: Tensor, weight: Tensor, *, slope: float = 0.2
) -> Tensor:
    """For each point i, return the maximum over j of weight @ leaky_relu(neighbour_term[j] + centre_term[i]).

    j runs over its neighbours. A linear layer on the edge vector [h_j - h_i; h_i] is such a sum of two terms.

    Args:
        neighbour_term, centre_term: (points, hidden).
        neighbours: (points, k) rows; -1 is skipped, and a point with no neighbour gives -inf.
        weight: (outputs, hidden).

    Returns:
        (points, outputs).
    """
    inputs = _convert(neighbour_term, centre_term, neighbours, weight)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
        return _edge_conv_statistics(*inputs, slope)[0]
    return _edge_conv(*inputs, slope)


def edge_conv_statistics(
    neighbour_term: Tensor, centre_term: Tensor, neighbours: Tensor, weight: Tensor, *, slope: float = 0.2
) -> EdgeStatistics:
    """Return `edge_conv`'s maximum, and the moments over all edges that a batch norm before it would need."""
    return EdgeStatistics(*_edge_conv_statistics(*_convert(neighbour_term, centre_term, neighbours, weight), slope)[:3])


def _convert(neighbour_term: Tensor, centre_term: Tensor, neighbours: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    terms = as_float("neighbour_term", neighbour_term), as_float("centre_term", centre_term)
    return *terms, as_index("neighbours", neighbours), as_float("weight", weight)


def _run(kernel: str, neighbour_term: Tensor, centre_term: Tensor, neighbours: Tensor, *rest: Any) -> Any:
    check_range("neighbours", neighbours, len(neighbours))
    return backends.run(kernel, neighbour_term, centre_term, neighbours, *rest)


@operator(_MAXIMUM, **_INPUTS)
def _edge_conv(*inputs: Any) -> Tensor:
    return _run("edge_conv", *inputs)


@operator(_MAXIMUM, _CHANNELS, _CHANNELS, _WINNERS, **_INPUTS)
def _edge_conv_statistics(*inputs: Any) -> tuple[Tensor, ...]:
    return _run("edge_conv_statistics", *inputs)


@operator(
    _TERMS, _TERMS, _WEIGHT, **_INPUTS, winners=_WINNERS, grad=_MAXIMUM, mean=_CHANNELS, gain=_CHANNELS, shift=_CHANNELS
)
def _edge_conv_backward(*inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
    return _run("edge_conv_backward", *inputs)


@gradient(_edge_conv_statistics, of=(0, 1, 2))
def _(needed: Sequence[bool], inputs: Any, outputs: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    _, mean, _, winners = outputs
    grad_maximum, grad_mean, grad_variance = grads
    edges = (inputs[2] >= 0).sum().clamp_min(1)
    grad_neighbour, grad_centre, grad_weight = _edge_conv_backward(
        *inputs, winners, grad_maximum, mean, 2 * grad_variance / edges, grad_mean / edges
    )
    return grad_neighbour, grad_centre, None, grad_weight
