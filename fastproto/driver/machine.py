"""The defaults that depend on the machine: device, precision and loader threads."""

import os

import torch

from fastproto.checks import check_choice
from fastproto.driver.recipes import PRECISIONS


def choose_device(name: str | None, index: int | None = None) -> torch.device:
    """Return the named device, by default a GPU if there is one. Plain "cuda" is GPU `index`, or the current one."""
    name = str(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    known = ["cpu", *(f"cuda:{number}" for number in range(torch.cuda.device_count()))]
    if name == "cuda" and len(known) > 1:
        name = f"cuda:{torch.cuda.current_device() if index is None else index}"
    if name not in known:
        raise ValueError(f"there is no device {name}; this machine has {', '.join(known)}")
    return torch.device(name)


def choose_precision(name: str | None, device: torch.device, *, learning: bool) -> str:
    """Return the named precision, or bfloat16 for an encoder that learns on a GPU that has it."""
    if name is not None:
        check_choice("precision", name, PRECISIONS)
    mixed = learning and device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return name or ("bfloat16" if mixed else "float32")


def choose_workers(count: int | None, device: torch.device) -> int:
    """Return the number of loader threads. A CPU has no idle core to load on, and a GPU leaves it many."""
    if count is not None or device.type == "cpu":
        return count or 0
    return max(1, min(8, (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 1))
