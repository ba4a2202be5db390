"""Arrays and .npy files: a row per point, and the label last."""

from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np

from fastproto.data.arrays import open_array, write_array
from fastproto.data.scans.columns import name_columns
from fastproto.data.scans.names import AXES, CHANNELS, role
from fastproto.data.scans.scan import Scan, check_range, check_size


class ArrayScan(Scan):
    def __init__(self, name: str, table: np.ndarray, columns: Sequence[str] | None = None) -> None:
        if table.ndim != 2 or table.dtype.kind not in "fiu":
            raise ValueError(f"{name} must be numbers of shape (points, columns), not {table.dtype} {table.shape}")
        check_size(name, len(table))
        names = name_columns(name, table, columns)
        super().__init__(name, dict(zip(names, table.T, strict=True)))
        self._kept = table[:, :-1] if role(names[-1]) == "label" else table

    @classmethod
    def read(cls, path: Path, columns: Sequence[str] | None) -> Self:
        return cls(str(path), open_array(path), columns)

    @classmethod
    def convert(cls, scan: Scan, path: Path) -> Self:
        columns = {role(name) or name: values for name, values in scan.columns().items()}
        names = [name for name in (*AXES, *CHANNELS, "label") if name in columns]
        if len(names) < len(scan.fields) + 3:
            raise ValueError(
                f"{path} could hold only coordinates, colour and a label, but {scan.name} has {', '.join(scan.fields)}"
            )
        return cls(scan.name, np.stack([columns[name] for name in names], axis=1), names)

    def check_labels(self, ids: np.ndarray, path: Path) -> None:
        kind = self._kept.dtype
        if kind.kind == "f":
            high = 2 ** (np.finfo(kind).nmant + 1)
            check_range(ids, -high, high, f"{path}, an array of {kind},")
        else:
            check_range(ids, np.iinfo(kind).min, np.iinfo(kind).max, f"{path}, an array of {kind},")

    def write(self, file: BinaryIO, labels: np.ndarray, confidence: np.ndarray) -> None:
        write_array(file, np.concatenate([self._kept, labels[:, None].astype(self._kept.dtype)], axis=1))
