"""Cross-attention from a few queries to the whitened points of each class."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastproto import backends
from fastproto.ops.arguments import as_float, as_index, check_arrays, check_range, floats, full_precision, integers
from fastproto.ops.registration import OnRequest, gradient, operator

_QUERIES, _PER_QUERY = floats("classes", "queries", "dim"), floats("classes", "queries")
_INPUTS = {
    "queries": _QUERIES,
    "features": floats("points", "dim"),
    "labels": integers("points"),
    "mean": floats("classes", "dim"),
}
_WHITENED_INPUTS = _INPUTS | {"inverse_root": floats("classes", "dim", "dim")}


def whitened_attention(
    queries: Tensor, features: Tensor, labels: Tensor, mean: Tensor, inverse_root: Tensor, *, scale: float | None = None
) -> Tensor:
    """Return softmax(scale * Q Z^T) Z over each class's points, where Z = (features - mean) @ inverse_root.

    Z, keys, values and scores are never stored. An empty class gives zeros.

    Args:
        queries: (classes, queries, dim).
        features: (points, dim).
        labels: (points,), in -1..classes - 1. Rows labelled -1 are never read.
        mean: (classes, dim).
        inverse_root: (classes, dim, dim); any matrices will do.
        scale: dim ** -0.5 by default.

    Returns:
        (classes, queries, dim).
    """
    queries, features = as_float("queries", queries), as_float("features", features)
    mean, inverse_root = as_float("mean", mean), as_float("inverse_root", inverse_root)
    labels = as_index("labels", labels)
    named = {"queries": queries, "features": features, "labels": labels, "mean": mean, "inverse_root": inverse_root}
    dim = check_arrays(_WHITENED_INPUTS, named)["dim"]
    # Whitening moves to the few queries and results, so that the centred points are both keys and values. Rounding
    # in these two small products would hit all points alike and never average out, so they are made in float64.
    whitening = inverse_root if inverse_root.is_mps else inverse_root.double()
    with full_precision(features):
        folded = torch.bmm(queries.to(whitening) * (dim**-0.5 if scale is None else scale), whitening.mT)
        attended = _class_attention(folded.to(features), features, labels, mean)[0]
        return torch.bmm(attended.to(whitening), whitening).to(features)


def _run(kernel: str, queries: Tensor, features: Tensor, labels: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    check_range("labels", labels, len(queries))
    return backends.run(kernel, queries, features, labels, *rest)


@operator(_QUERIES, _PER_QUERY, **_INPUTS)
def _class_attention(*inputs: Any) -> tuple[Tensor, Tensor]:
    return _run("class_attention", *inputs)


@operator(
    _QUERIES,
    OnRequest("with_features", floats("points", "dim")),
    **_INPUTS,
    log_sums=_PER_QUERY,
    grad=_QUERIES,
    baselines=_PER_QUERY,
    with_features=bool,
)
def _class_attention_backward(*inputs: Any) -> tuple[Tensor, Tensor]:
    return _run("class_attention_backward", *inputs)


@gradient(_class_attention, of=(0, 1))
def _(needed: Sequence[bool], inputs: Any, outputs: Any, grad: Tensor, grad_log_sums: Tensor) -> tuple[Any, ...]:
    attended, log_sums = outputs
    baselines = (grad * attended).sum(2) - grad_log_sums
    grad_queries, grad_features = _class_attention_backward(*inputs, log_sums, grad, baselines, needed[1])
    if not needed[3]:
        return grad_queries, grad_features
    # Moving the mean leaves the weights as they are, and moves every result of a class that has points.
    moved = grad + grad_log_sums[..., None] * inputs[0]
    return grad_queries, grad_features, None, -torch.where(log_sums[..., None] == -torch.inf, 0, moved).sum(1)
