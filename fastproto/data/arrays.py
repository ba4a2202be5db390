""".npy files of plain numbers. Nothing in them is unpickled."""

import threading
from pathlib import Path
from typing import BinaryIO

import numpy as np

from fastproto.data.damage import parsing

# NumPy reads a header with `ast`, which in Python 3.11 can raise SystemError when two threads are in it.
_HEADER_LOCK = threading.Lock()


def open_array(path: Path | str) -> np.ndarray:
    """Map a file into memory, read-only."""
    with parsing(path, "is truncated, or is not a .npy file of numbers"), _HEADER_LOCK:
        return np.asarray(np.lib.format.open_memmap(path, mode="r"))


def write_array(file: BinaryIO, array: np.ndarray) -> None:
    """Write as `np.save` does, which would hide the cause of a failed write."""
    array = np.ascontiguousarray(array)
    np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
    file.write(array.reshape(-1).view(np.uint8).data)
