"""A run folder: the latest checkpoint, and a line of metrics for each of its steps."""

import json
import os
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from fastproto.driver.checkpoints import CHECKPOINT, Checkpoint, read_checkpoint, write_checkpoint
from fastproto.driver.files import exclusive, named_errors, require_writable

METRICS = "metrics.jsonl"
SAVE_SECONDS = 20.0
SAVING_SHARE = 0.02  # of a run's time at most, on a slow disk


def require_run_folder(output: Path, *, resume: bool) -> None:
    """Raise unless training may write to the folder."""
    require_writable(output / CHECKPOINT)
    if (output / CHECKPOINT).exists():
        if not resume:
            raise ValueError(f"{output} already holds a run; add --resume to continue it, or choose another --output")
    elif (output / METRICS).exists():
        raise ValueError(f"{output} already holds {METRICS}; choose another --output")


class RunFolder:
    """It is this command's alone from `open` until `stack` closes."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        self.path, self._stack = path, stack
        self._next_save = time.monotonic() + SAVE_SECONDS

    def open(self, fresh: Checkpoint, *, resume: bool) -> Checkpoint:
        """Return the state to go on from: the folder's, or else `fresh`."""
        self._stack.enter_context(exclusive(self.path))
        require_run_folder(self.path, resume=resume)
        if not (self.path / CHECKPOINT).exists():
            write_checkpoint(self.path / CHECKPOINT, fresh)
            self._stack.callback(self._remove_if_unstarted)
        saved = read_checkpoint(self.path / CHECKPOINT)
        now = fresh.settings
        was = {"data_checksum": now["data_checksum"]} | saved.settings  # The format does not require that one.
        if changed := [name for name in now if was.get(name) != now[name]]:
            shown = "; ".join(f"{name} was {was.get(name)} and is now {now[name]}" for name in changed[:3])
            raise ValueError(f"{self.path} holds a run with other settings ({shown}); repeat them or change --output")
        with (self.path / METRICS).open("a+b") as log:
            log.seek(0)
            log.truncate(sum(len(log.readline()) for _ in range(saved.step)))
        return saved

    def _remove_if_unstarted(self) -> None:
        """A run that fails in its first step, for want of memory say, must not block the corrected command."""
        if not (self.path / METRICS).exists() or not (self.path / METRICS).stat().st_size:
            (self.path / METRICS).unlink(missing_ok=True)
            (self.path / CHECKPOINT).unlink()

    def log(self, record: dict[str, Any]) -> None:
        with named_errors(self.path / METRICS), (self.path / METRICS).open("a") as log:
            log.write(f"{json.dumps(record)}\n")

    def save_is_due(self) -> bool:
        return time.monotonic() >= self._next_save

    def save(self, checkpoint: Checkpoint) -> None:
        started = time.monotonic()
        with named_errors(self.path / METRICS), (self.path / METRICS).open("ab") as log:
            os.fsync(log.fileno())
        write_checkpoint(self.path / CHECKPOINT, checkpoint)
        self._next_save = started + max(SAVE_SECONDS, (time.monotonic() - started) / SAVING_SHARE)
