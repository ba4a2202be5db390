"""The few-shot methods by name, with their options as JSON values."""

import inspect
from collections.abc import Mapping
from typing import Any

from fastproto.baselines import FarthestPoints, ProtoNet
from fastproto.checks import check_choice
from fastproto.coseg import COSeg
from fastproto.discriminant import Discriminant
from fastproto.method import Method
from fastproto.mpti import AttMPTI
from fastproto.qge import QGE, DistanceQGE
from fastproto.warm import WarmMethod

# These take any encoder's features. "coseg" is tied to its encoder, and is built with it.
METHODS: dict[str, tuple[type[Method], type[QGE] | None]] = {
    "warm": (WarmMethod, None),
    "warm-qge": (WarmMethod, DistanceQGE),
    "discriminant": (Discriminant, None),
    "fps": (FarthestPoints, None),
    "protonet": (ProtoNet, None),
    "protonet-qge": (ProtoNet, QGE),
    "attmpti": (AttMPTI, None),
    "attmpti-qge": (AttMPTI, QGE),
}


def default_options(name: str) -> dict[str, Any]:
    """Return every option of the method and its plug-ins, with its default."""
    if name == "coseg":
        return _defaults(COSeg)
    check_choice("method", name, METHODS)
    base, plug_in = METHODS[name]
    return _defaults(base) | (_defaults(QGE) | _defaults(plug_in) if plug_in else {})


def check_options(name: str, options: Mapping[str, Any]) -> None:
    defaults = default_options(name)
    for option, value in options.items():
        if option not in defaults:
            raise ValueError(f"{name} has no option {option!r}; its options are {', '.join(defaults)}")
        _check_type(option, value, defaults[option])


def build_method(name: str, dim: int, **options: Any) -> Method:
    """Return the named method for features `dim` wide."""
    check_choice("method", name, METHODS)
    check_options(name, options)
    base, plug_in = METHODS[name]
    own = {option: options.pop(option) for option in _defaults(base) if option in options}
    if "dim" in inspect.signature(base).parameters:
        own["dim"] = dim
    return plug_in(base(**own), dim, **options) if plug_in else base(**own)


def _defaults(constructor: type) -> dict[str, Any]:
    parameters = inspect.signature(constructor).parameters.values()
    return {
        entry.name: entry.default for entry in parameters if entry.default is not entry.empty and entry.name != "dim"
    }


def _check_type(option: str, value: Any, default: Any) -> None:
    kinds: dict[type, tuple[str, tuple[type, ...]]] = {
        bool: ("true or false", (bool,)),
        int: ("an integer", (int,)),
        float: ("a number", (int, float)),
        str: ("a string", (str,)),
        type(None): ("an integer or null", (int, type(None))),
    }
    wanted, types = kinds[type(default)]
    if not isinstance(value, types) or isinstance(value, bool) != isinstance(default, bool):
        raise ValueError(f"{option} must be {wanted}, not {value!r}")
    if isinstance(value, int) and abs(value) >= 2**31:
        raise ValueError(f"{option} must be below 2**31, not {value}")
