"""Writing files so that a crash or a full disk never damages an earlier version."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` once it is complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def require_writable(path: Path, *inputs: Path) -> None:
    """Raise now if writing `path` after the long work would fail, or would replace one of the inputs."""
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file")
    if any(path.resolve() == other.resolve() for other in inputs):
        raise ValueError(f"{path} is in use by this command; choose another name for the output")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise ValueError(f"cannot write {path}: {folder} is not a writable folder")
