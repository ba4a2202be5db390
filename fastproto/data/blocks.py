"""A data folder as a numbered list of 1 m x 1 m blocks, read on demand."""

import hashlib
import math
import os
import tempfile
import threading
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from tqdm import tqdm

from fastproto.data.arrays import open_array
from fastproto.data.damage import parsing
from fastproto.data.datasets import Dataset
from fastproto.data.description import DAMAGED, RECORDS, read_record, stamp
from fastproto.data.loading import ahead

ROOMS = Path("scenes/data")
BLOCKS = Path("blocks_bs1_s1/data")
MIN_BLOCK_POINTS = 1000
ROW_TYPE = np.dtype(np.uint32)
_NO_ROWS = np.empty(0, ROW_TYPE)
READERS = 4  # threads that count classes
ROW_MEMORY = 128 << 20  # bytes of row numbers held in memory; a longer list moves to a temporary file


def cut_room(xy: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the rows of each block of a room whose coordinates (points, 2) start at zero.

    A point on a border belongs to both neighbours, and sparse blocks are left out.
    """
    x, y = np.ascontiguousarray(xy.T)
    top = y.max()
    for i in _windows(x, x.max()):
        strip = np.flatnonzero((x >= i) & (x <= i + 1))
        across = y[strip]
        for j in _windows(across, top):
            yield strip[(across >= j) & (across <= j + 1)]


def _windows(values: np.ndarray, top: float) -> np.ndarray:
    """Return the starts of the metres, out of those that cover 0 to `top`, that hold enough values for a block."""
    values = np.sort(values)
    marks = np.floor(values[:: MIN_BLOCK_POINTS // 2])  # each such metre holds one of these, perhaps as its end
    starts = np.unique(np.concatenate([marks - 1, marks]).clip(0, max(math.ceil(top), 1) - 1))
    return starts[values.searchsorted(starts + 1, "right") - values.searchsorted(starts) >= MIN_BLOCK_POINTS]


def room_origin(room: np.ndarray) -> np.ndarray:
    return np.array([room[:, axis].min() for axis in range(3)], dtype=np.float64)


def take_block(room: np.ndarray, rows: np.ndarray, origin: np.ndarray) -> np.ndarray:
    block = room.take(rows, axis=0).astype(np.float64, copy=False)
    block[:, :3] -= origin
    return block


class Summary(NamedTuple):
    """What is known of a block without reading it again."""

    counts: list[int]  # of the points with each class id, from -1
    checksum: int

    @classmethod
    def of(cls, block: np.ndarray, dataset: Dataset) -> Self:
        counts = np.bincount(block[:, 6].astype(np.int64) + 1, minlength=len(dataset.class_names) + 1)
        return cls(counts.tolist(), zlib.crc32(np.ascontiguousarray(block, np.float64).data))


class _Cut(NamedTuple):
    """Where a block lies in its room."""

    origin: np.ndarray  # (3,) the room's minimum
    position: int  # of the block's row numbers in the row file


class Blocks:
    """The blocks of a folder, ordered by room name and block number, whichever layout the folder has.

    A file is read once for its blocks' summaries, unless `prepare` has recorded them and it has not changed since. No
    point stays in memory, and nothing is written to the folder.
    """

    def __init__(self, folder: Path, dataset: Dataset) -> None:
        self.folder, self.dataset = folder, dataset
        self.names: list[str] = []
        self._sources: list[tuple[Path, _Cut | None]] = []
        self._rows = tempfile.SpooledTemporaryFile(ROW_MEMORY)  # noqa: SIM115
        self._rows_lock = threading.Lock()
        weakref.finalize(self, self._rows.close)

        ready = sorted((folder / BLOCKS).glob("[!.]*.npy"), key=_block_order)
        paths = ready or sorted((folder / ROOMS).glob("[!.]*.npy"), key=lambda path: path.stem)
        if not paths:
            raise ValueError(f"{folder} holds neither {ROOMS}/*.npy nor {BLOCKS}/*.npy")
        recorded, counts, self._checksums = _recorded(folder, dataset), [], []

        def survey(path: Path) -> list[tuple[Summary, _Cut | None, np.ndarray]]:
            """Return the summary, the place and the rows of each block in a file."""
            if ready and (known := recorded.get(path)) and known[0] == stamp(path):
                return [(known[1], None, _NO_ROWS)]
            points = open_array(path)
            check_points(points, path, dataset)
            if points[:, 3:6].max() <= 1 and (points[:, 3:6] % 1).any():
                raise ValueError(f"{path} has colours from 0 to 1; they must go from 0 to 255")
            if ready:
                return [(Summary.of(points, dataset), None, _NO_ROWS)]
            origin = room_origin(points)
            parts = cut_room(points[:, :2] - origin[:2])
            return [(Summary.of(take_block(points, rows, origin), dataset), _Cut(origin, 0), rows) for rows in parts]

        surveys = ahead(survey, paths, 0 if recorded else min(os.cpu_count() or 1, READERS))
        for path, found in zip(
            tqdm(paths, desc="reading", unit="file", leave=False, disable=None), surveys, strict=True
        ):
            for number, (summary, cut, rows) in enumerate(found):
                self.names.append(f"{path.stem}_block_{number}" if cut else path.stem)
                self._sources.append((path, cut and cut._replace(position=self._rows.tell())))
                self._rows.write(rows.astype(ROW_TYPE).tobytes())
                counts.append(summary.counts)
                self._checksums.append(summary.checksum)
        if not counts:
            raise ValueError(f"{folder} has no 1 m block with {MIN_BLOCK_POINTS} points; coordinates must be in metres")
        self.sizes = np.sum(counts, axis=1)
        self.counts = np.stack(counts)[:, 1:]  # (blocks, classes)

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: int) -> np.ndarray:
        """Return a block (points, 7) in float64: xyz from the room's minimum, rgb, class id."""
        path, cut = self._sources[index]
        if cut is None:
            return open_array(path).astype(np.float64, copy=False)
        with self._rows_lock:
            self._rows.seek(cut.position)
            rows = np.frombuffer(self._rows.read(self.sizes[index] * ROW_TYPE.itemsize), ROW_TYPE)
        return take_block(open_array(path), rows, cut.origin)

    def eligible(self, class_id: int) -> np.ndarray:
        """Return the blocks in which the class has over 5 % of the points, and over 100."""
        return np.flatnonzero(self.counts[:, class_id] > np.maximum(self.sizes // 20, 100))

    def fingerprint(self) -> str:
        """Return a digest of the blocks' names and class counts."""
        return hashlib.sha256(repr((self.names, self.counts.tolist())).encode()).hexdigest()[:16]

    def checksum(self) -> str:
        """Return a digest of all the blocks' values."""
        return hashlib.sha256(repr(self._checksums).encode()).hexdigest()[:16]


def _recorded(folder: Path, dataset: Dataset) -> dict[Path, tuple[list[int], Summary]]:
    """Return the stamp and the summary of each block that `prepare` wrote. A record may lack the checksums."""
    known = {}
    for path in (folder / RECORDS).glob("[!.]*.json"):
        record = read_record(path) or {}
        with parsing(path, DAMAGED):
            for name, checksum in record.get("checksums", {}).items():
                counts = np.reshape(record["counts"][name], len(dataset.class_names) + 1).tolist()
                known[folder / name] = record["stamps"][name], Summary(counts, checksum)
    return known


def _block_order(path: Path) -> tuple[str, int, str]:
    room, _, number = path.stem.rpartition("_block_")
    return room, len(number), number


def check_points(points: np.ndarray, path: object, dataset: Dataset) -> None:
    """Raise unless the array is a sound room or block."""
    if points.ndim != 2 or points.shape[1] != 7 or not len(points) or points.dtype.kind not in "fiu":
        raise ValueError(f"{path} holds {points.dtype} {points.shape}; expected (points, 7): x y z r g b class")
    if not np.isfinite(points).all():
        raise ValueError(f"{path} holds NaN or infinite values")
    if any(channel.min() < 0 or channel.max() > 255 for channel in points[:, 3:6].T):
        raise ValueError(f"{path} has colours outside 0 to 255")
    labels = points[:, 6].astype(np.int64)
    wrong = (labels != points[:, 6]) | (labels < -1) | (labels >= len(dataset.class_names))
    if wrong.any():
        raise ValueError(
            f"{path} has class id {points[wrong.argmax(), 6]:g}; {dataset.name} has 0 to {len(dataset.class_names) - 1}"
        )
