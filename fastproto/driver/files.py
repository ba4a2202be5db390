"""Writing files so that a crash or a full disk never damages an earlier version."""

import glob
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def named_errors(path: Path) -> Iterator[None]:
    """Make a failed write say which file it was."""
    try:
        yield
    except OSError as error:
        if error.filename:
            raise
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Keep other commands out of a folder, and clear away the partial files that a killed one left in it."""
    import fcntl

    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        # Some network file systems have no locks.
        with suppress(OSError):
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(f"another fastproto command is writing to {folder}") from None
        remove_partial(folder)
        yield
    finally:
        os.close(descriptor)


def remove_partial(folder: Path, name: str | None = None) -> None:
    """Remove what killed writes left in a folder: of the named file, or of all."""
    stem = "*" if name is None else glob.escape(name)
    for path in folder.glob(f".{stem}.{'[0-9a-f]' * 8}.partial"):
        path.unlink(missing_ok=True)


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` once it is complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with named_errors(path), partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def require_writable(*outputs: Path | None, inputs: Iterable[Path] = ()) -> None:
    """Raise now if writing the outputs after the long work would fail, or would replace an input or each other."""
    taken = list(inputs)
    for path in filter(None, outputs):
        if path.exists() and not path.is_file():
            raise ValueError(f"{path} is not a regular file")
        if any(_same_file(path, other) for other in taken):
            raise ValueError(f"{path} is in use by this command; choose another name for the output")
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise ValueError(f"cannot write {path}: {folder} is not a writable folder")
        taken.append(path)


def _same_file(path: Path, other: Path) -> bool:
    # Where case does not matter, another spelling may name the same file.
    return path.samefile(other) if path.exists() and other.exists() else path.resolve() == other.resolve()
