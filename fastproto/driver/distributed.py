"""One command as several processes under `torchrun`. Without it, everything here does what one process would."""

import atexit
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

from fastproto.driver.machine import choose_device

T = TypeVar("T")


def join(device: str | None) -> torch.device:
    """Join the other processes, if `torchrun` started some, and return this one's device: by default its own GPU."""
    launched = "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1
    if launched and str(device).startswith("cuda:") and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
        raise ValueError(f"under torchrun each process takes its own GPU; give --device cuda, not {device}")
    chosen = choose_device(device, int(os.environ.get("LOCAL_RANK", 0)) if launched else None)
    if chosen.type == "cuda":
        torch.cuda.set_device(chosen)
    if launched and not dist.is_initialized():
        dist.init_process_group("nccl" if chosen.type == "cuda" else "gloo")
        atexit.register(dist.destroy_process_group)
    return chosen


def processes() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if processes() > 1 else 0


def is_main() -> bool:
    """Return whether this is the process that prints and writes files."""
    return rank() == 0


def say(text: str) -> None:
    if is_main():
        print(text)


def progress(items: Iterable[T], title: str, total: int, unit: str, initial: int = 0) -> "tqdm[T]":
    """Return the items under a progress bar, which the main process shows on a terminal."""
    return tqdm(items, title, total, leave=False, unit=unit, initial=initial, disable=None if is_main() else True)


def share(count: int) -> range:
    """Return this process's part of range(count). The parts follow each other in the order of the processes."""
    return range(count * rank() // processes(), count * (rank() + 1) // processes())


def gather(items: list[T]) -> list[T]:
    """Return, to every process, the items of all in their order."""
    if processes() == 1:
        return items
    parts: list[Any] = [None] * processes()
    dist.all_gather_object(parts, items)
    return [item for part in parts for item in part]


def from_main(work: Callable[[], T]) -> T:
    """Run `work` in the main process alone, and give every process its result or its error."""
    if processes() == 1:
        return work()
    outcome: list[Any] = [None, None]
    if is_main():
        try:
            outcome[0] = work()
        except (ValueError, OSError) as error:
            outcome[1] = error
    dist.broadcast_object_list(outcome)
    if outcome[1]:
        raise outcome[1]
    return outcome[0]


def add_up(tensors: Sequence[Tensor]) -> None:
    """Replace each tensor by its sum over the processes, in one exchange."""
    if processes() > 1 and tensors:
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        dist.all_reduce(flat)
        parts = flat.split([tensor.numel() for tensor in tensors])
        torch._foreach_copy_(list(tensors), [part.view_as(tensor) for part, tensor in zip(parts, tensors, strict=True)])
