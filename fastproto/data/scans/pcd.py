"""PCD, through pypcd4. An organised cloud keeps its rows, its viewpoint and its encoding."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np
from pypcd4 import Encoding, MetaData, PointCloud

from fastproto.data.damage import parsing
from fastproto.data.scans.names import with_results, with_role
from fastproto.data.scans.scan import Scan, check_size
from fastproto.data.scans.text import write_rows

_PADDING = "#"  # how pypcd4's names for the fields called _ begin


class PcdScan(Scan):
    def __init__(self, name: str, cloud: PointCloud) -> None:
        self._metadata, self._records = cloud.metadata, np.atleast_1d(cloud.pc_data)
        names = self._records.dtype.names or ()
        super().__init__(name, {key: self._records[key] for key in names if not key.startswith(_PADDING)})
        for key in with_role(self.fields, "rgb"):
            # As text, some writers give a packed colour's bits as a whole number under the type F.
            values = self.fields[key]
            if cloud.metadata.data == Encoding.ASCII and values.dtype.kind == "f" and 1 <= values.max() < 2**24:
                self.fields[key] = values.astype(np.uint32)

    @classmethod
    def read(cls, path: Path, columns: Sequence[str] | None) -> Self:
        with path.open("rb") as file:
            for words in (line.split() for line in islice(file, 100)):
                if len(words) == 2 and words[0] == b"POINTS" and words[1].isdigit():
                    check_size(path, int(words[1]))
                    break
        with parsing(path, "is truncated, or is not a PCD file of version 0.7"):
            cloud = PointCloud.from_path(path)
        if cloud.pc_data.size != cloud.metadata.points:
            raise ValueError(
                f"{path} is truncated or damaged: it announces {cloud.metadata.points:,} points "
                f"and holds {cloud.pc_data.size:,}"
            )
        return cls(str(path), cloud)

    @classmethod
    def convert(cls, scan: Scan, path: Path) -> Self:
        columns = scan.columns()
        narrowest = {"f": "f4", "i": "i1", "u": "u1"}
        types = [np.promote_types(values.dtype, narrowest[values.dtype.kind]) for values in columns.values()]
        cloud = PointCloud.from_points(list(columns.values()), list(columns), types)
        return cls(scan.name, PointCloud(cloud.metadata.derive(data=Encoding.BINARY), cloud.pc_data))

    def write(self, file: BinaryIO, labels: np.ndarray, confidence: np.ndarray) -> None:
        old = self._metadata
        # PCL's point types take a label only if it is unsigned.
        metadata: MetaData = old.derive(
            fields=tuple(with_results(old.fields)),
            size=(*old.size, 4, 4),
            type=(*old.type, "I" if labels.min() < 0 else "U", "F"),
            count=(*old.count, 1, 1),
        )
        kept = [self._records[name] for name in self._records.dtype.names or ()]
        records = np.rec.fromarrays([*kept, labels, confidence], dtype=metadata.build_dtype())
        if old.data == Encoding.ASCII:  # pypcd4 would round the numbers
            file.write(metadata.compose_header().encode())
            write_rows(file, {name: records[name] for name in records.dtype.names or ()}, " ")
        else:
            PointCloud(metadata, records).save(file, old.data)
