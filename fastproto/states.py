"""State dicts: their parts, and whether one fits a module."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

State = dict[str, Tensor]


def under(prefix: str, tensors: Mapping[str, Tensor]) -> State:
    """Return the tensors whose names start with `prefix` and a dot, without it."""
    return {name[len(prefix) + 1 :]: tensor for name, tensor in tensors.items() if name.startswith(f"{prefix}.")}


def check_state(found: Mapping[str, Any], wanted: Mapping[str, Tensor], problem: str) -> None:
    """Raise `problem`, with its first few causes, unless `found` has finite tensors of just these names and shapes."""
    tensors = {key: value for key, value in found.items() if key in wanted and isinstance(value, Tensor)}
    faults = {
        "wrong shapes": [
            f"{key} is {tuple(value.shape)} where {tuple(wanted[key].shape)} is needed"
            for key, value in tensors.items()
            if value.shape != wanted[key].shape
        ],
        "missing": [key for key in wanted if key not in tensors],
        "unexpected": [key for key in found if key not in wanted],
        "not finite": [key for key, value in tensors.items() if not value.isfinite().all()],
    }
    if listed := [f"{kind} ({len(keys)}): {', '.join(keys[:3])}" for kind, keys in faults.items() if keys]:
        raise ValueError(f"{problem}; {'; '.join(listed)}")


def load_state(module: nn.Module, state: State, source: object) -> None:
    check_state(state, module.state_dict(), f"{source} does not fit these settings")
    module.load_state_dict(state)
