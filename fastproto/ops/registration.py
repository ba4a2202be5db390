"""One declaration per op gives its `torch.library` schema, its argument checks and its fake kernel."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastproto.ops.arguments import Array, check_arrays, check_lengths, full_precision

_LIBRARY = torch.library.Library("fastproto", "DEF")
_SCALARS = {int: "SymInt", float: "float", bool: "bool"}


class OnRequest(NamedTuple):
    """An output that is computed only if the named flag is set, and is empty otherwise."""

    flag: str
    array: Array


def operator(*outputs: Array | OnRequest, **inputs: Array | type) -> Callable[[Callable[..., Any]], Any]:
    """Register the decorated function as `torch.ops.fastproto.<its name, less the underscore>`.

    The function receives checked, contiguous tensors. An axis of an output is named after an axis
    of an input or after an integer argument.
    """
    arrays = {name: kind for name, kind in inputs.items() if isinstance(kind, Array)}
    given_axes = {
        axis for output in outputs if isinstance(output, Array) for axis in output.axes if inputs.get(axis) is int
    }

    def register(function: Callable[..., Any]) -> torch._ops.OpOverload:
        name = function.__name__.removeprefix("_")

        def run(*values: Any) -> Any:
            named = dict(zip(inputs, values, strict=True))
            check_lengths(check_arrays(arrays, named) | {axis: named[axis] for axis in given_axes})
            with full_precision(values[0]):
                return function(*[value.contiguous() if isinstance(value, Tensor) else value for value in values])

        def fake(*values: Any) -> Any:
            named = dict(zip(inputs, values, strict=True))
            sizes = named | check_arrays(arrays, named)
            results = tuple(_allocate(output, sizes, like=values[0]) for output in outputs)
            return results if len(results) > 1 else results[0]

        parameters = (f"{_SCALARS[kind] if isinstance(kind, type) else 'Tensor'} {key}" for key, kind in inputs.items())
        _LIBRARY.define(f"{name}({', '.join(parameters)}) -> ({', '.join(['Tensor'] * len(outputs))})")
        _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
        op = getattr(torch.ops.fastproto, name).default
        torch.library.register_fake(op, fake, lib=_LIBRARY)
        return op

    return register


def gradient(op: torch._ops.OpOverload, of: tuple[int, ...] = (0,)) -> Callable[[Callable[..., Any]], None]:
    """Register the decorated function as the backward of `op`, whose differentiable outputs are numbered in `of`.

    It is called as `function(needed, inputs, outputs, *gradients_of_those)` and returns gradients for the
    leading inputs; `needed` says which inputs want one.
    """

    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor | tuple[Tensor, ...]) -> None:
        outputs = output if isinstance(output, tuple) else (output,)
        ctx.scalars = [None if isinstance(value, Tensor) else value for value in inputs]
        ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in inputs), *outputs)
        ctx.mark_non_differentiable(*(value for index, value in enumerate(outputs) if index not in of))
        ctx.set_materialize_grads(False)  # or each of those would be given a tensor of zeros

    def register(function: Callable[..., Any]) -> None:
        def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
            if torch.is_grad_enabled():
                raise NotImplementedError(f"{op.name()} has no second derivative: do not pass create_graph=True")
            saved, needed = ctx.saved_tensors, ctx.needs_input_grad
            inputs = [tensor if scalar is None else scalar for tensor, scalar in zip(saved, ctx.scalars, strict=False)]
            outputs = saved[len(inputs) :]
            given = [torch.zeros_like(outputs[index]) if gradients[index] is None else gradients[index] for index in of]
            with full_precision(saved[0]):
                results = function(needed, inputs, outputs, *given)
            return tuple(results[index] if wanted else None for index, wanted in enumerate(needed))

        torch.library.register_autograd(op, backward, setup_context=save, lib=_LIBRARY)

    return register


def _allocate(output: Array | OnRequest, sizes: dict[str, Any], like: Tensor) -> Tensor:
    if isinstance(output, OnRequest):
        return _allocate(output.array, sizes, like) if sizes[output.flag] else like.new_empty(0)
    return like.new_empty([sizes[axis] for axis in output.axes], dtype=like.dtype if output.floating else torch.int64)
