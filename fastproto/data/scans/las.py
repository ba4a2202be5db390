"""LAS, LAZ and COPC, through laspy. The label goes to `classification`."""

import copy
import errno
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Self

import laspy
import lazrs
import numpy as np
import pyproj
from laspy.vlrs.known import GeoKeyDirectoryVlr, WktCoordinateSystemVlr
from laspy.vlrs.vlrlist import VLRList

from fastproto.data.damage import parsing
from fastproto.data.scans.crs import adopt_geo_keys, adopt_wkt
from fastproto.data.scans.names import AXES, CHANNELS, plain, role, unused
from fastproto.data.scans.scan import CRS, MAX_POINTS, Scan, check_range, check_size, is_whole

NEVER_CLASSIFIED, UNCLASSIFIED, NOISE = 0, 1, (7, 18)
RECORD_BYTES, EXTENDED_RECORD_BYTES = 54, 60  # of their headers
CHUNK = 1_000_000  # points


class LasScan(Scan):
    carries = frozenset({CRS})

    def __init__(self, name: str, data: laspy.LasData) -> None:
        columns = {axis: data[axis] for axis in AXES}
        for dimension in list(data.point_format.dimension_names)[3:]:
            values = np.asarray(data[dimension])
            key = f"extra_{dimension}" if role(dimension) in AXES else dimension
            columns |= {key: values} if values.ndim == 1 else {f"{key}_{n}": part for n, part in enumerate(values.T)}
        super().__init__(name, columns)
        self._data, self._compress = data, False
        records = [*data.header.vlrs, *(data.header.evlrs or ())]
        texts = [record.string for record in records if isinstance(record, WktCoordinateSystemVlr)]
        for text in texts[:1]:
            adopt_wkt(self, text)
        for record in (record for record in records if isinstance(record, GeoKeyDirectoryVlr)):
            keys = {key.id: key.value_offset for key in record.geo_keys}
            if self.crs is None and 1024 <= (code := keys.get(3072, keys.get(2048, 0))) < 32767:
                adopt_wkt(self, f"EPSG:{code}")
            if not (texts and self.crs and data.header.global_encoding.wkt):
                adopt_geo_keys(self, keys)

    @classmethod
    def read(cls, path: Path, columns: Sequence[str] | None) -> Self:
        with parsing(path, "is truncated, or is not a LAS file"):
            header = _sound_header(path)
            data = laspy.read(path) if 0 < header.point_count <= MAX_POINTS else None
        if data is None or len(data) < header.point_count:
            announced = check_size(path, header.point_count)
            raise ValueError(f"{path} is truncated: it is too short for the {announced:,} points that it announces")
        return cls(str(path), data)

    @classmethod
    def convert(cls, scan: Scan, path: Path) -> Self:
        if not np.isfinite(scan.xyz).all():
            raise ValueError(f"{path} could not hold the points of {scan.name} that are NaN; write another format")
        colour, columns = scan.colour(), scan.columns()
        header = laspy.LasHeader(version="1.4", point_format=6 if colour is None else 7)
        header.offsets = np.floor(scan.xyz.min(axis=0))
        header.scales = np.full(3, 10 ** np.ceil(np.log10((np.ptp(scan.xyz, axis=0).max() + 1) / 2**31)))
        if scan.crs:
            header.add_crs(pyproj.CRS(scan.crs))
        data = laspy.LasData(header, laspy.ScaleAwarePointRecord.zeros(len(scan), header=header))
        data.xyz = scan.xyz
        if colour is not None:
            data.red, data.green, data.blue = colour.T.astype(np.uint16) * 257
        # What the standard dimensions cannot take exactly goes to extra ones.
        standard = {plain(item.name): item for item in header.point_format.dimensions if item.name.islower()}
        extra = {}
        for name, values in columns.items():
            item = standard.pop(plain(name), None)
            if name in AXES:
                if np.abs(data[name] - values).max() > 4 * np.spacing(np.abs(values).max() + 1):
                    extra[f"exact_{name}"] = values
            elif (
                colour is not None
                and role(name) in CHANNELS
                and (values == colour[:, CHANNELS.index(role(name))]).all()
            ):
                continue
            elif item and is_whole(values).all() and item.min <= values.min() and values.max() <= item.max:
                data[item.name] = values.astype(np.int64)
            else:
                extra[unused(name[:29], [*header.point_format.dimension_names, *extra])] = values
        data.add_extra_dims([laspy.ExtraBytesParams(name, values.dtype.str[1:]) for name, values in extra.items()])
        for name, values in extra.items():
            data[name] = values
        return cls(scan.name, data)

    def named_for(self, path: Path) -> Self:
        header = self._data.header
        if header.global_encoding.waveform_data_packets_internal and header.start_of_waveform_data_packet_record:
            raise ValueError(f"{path} could not hold the waveforms in {self.name}; move them to a .wdp file first")
        if path.name.lower().endswith(".copc.laz"):
            raise ValueError(f"{path} would be plain LAZ, not COPC; leave '.copc' out of its name")
        self._compress = path.suffix.lower() == ".laz"
        return self

    def set_aside(self) -> np.ndarray:
        return (self.fields["withheld"] != 0) | np.isin(self.fields["classification"], NOISE)

    def label_field(self, field: str | None = None) -> str | None:
        return super().label_field(field or "classification")

    def _unlabelled(self, field: str, given: Sequence[int] | None, own: bool) -> tuple[int, ...]:
        default = [-1] if field != "classification" else [UNCLASSIFIED] if own else []
        return tuple(dict.fromkeys([NEVER_CLASSIFIED, *(default if given is None else given)]))

    def blank(self, unlabelled: int) -> int:
        return NEVER_CLASSIFIED

    def check_labels(self, ids: np.ndarray, path: Path) -> None:
        layout = self._data.point_format
        high = int(layout.dimension_by_name("classification").max)
        advice = "renumber the classes, or write PLY (in LAS, 0 means unlabelled)"
        check_range(ids, 1, high, f"{path}, a LAS file of point format {layout.id},", advice)

    def write(self, file: BinaryIO, labels: np.ndarray, confidence: np.ndarray) -> None:
        source, header = self._data.points.array, copy.deepcopy(self._data.header)
        taken = list(header.point_format.dimension_names)
        earlier, share = unused("original_classification", taken), unused("confidence", taken)
        header.add_extra_dims([laspy.ExtraBytesParams(earlier, "u1"), laspy.ExtraBytesParams(share, "f4")])
        header.vlrs = [record for record in header.vlrs if record.user_id != "copc"]
        trailing = VLRList(record for record in header.evlrs or () if record.user_id != "copc")
        if header.version.minor == 0:
            header.version = laspy.header.Version(1, 1)  # the same layout, and the oldest that laspy writes
        options = {"closefd": False, "encoding_errors": "ignore"}
        with _write_errors(), laspy.LasWriter(file, header, self._compress, **options) as writer:
            for start in range(0, len(self), CHUNK):
                rows = slice(start, start + CHUNK)
                points = laspy.PackedPointRecord.zeros(len(source[rows]), header.point_format)
                for name in source.dtype.names:
                    points.array[name] = source[name][rows]
                points[earlier], points[share] = self.fields["classification"][rows], confidence[rows]
                points["classification"] = labels[rows].astype(np.uint8)
                writer.write_points(points)
            if trailing:
                writer.write_evlrs(trailing)


@contextmanager
def _write_errors() -> Iterator[None]:
    """The compressor hides why a write failed."""
    try:
        yield
    except lazrs.LazrsError as error:
        raise OSError(errno.EIO, f"could not be written, and the disk may be full ({error})") from error


def _sound_header(path: Path) -> laspy.LasHeader:
    """Return the header, if the file can hold all that it announces.

    laspy takes a cut record as it is, and on a damaged count it hangs or its decompressor ends the process.
    """
    size = path.stat().st_size
    with path.open("rb") as file:

        def number(at: int, width: int) -> int:
            file.seek(min(at, size))
            return int.from_bytes(file.read(width), "little")

        def require(sound: bool, what: str) -> None:
            if not sound:
                raise ValueError(f"it is too short for the {what} that it announces")

        require(file.read(4) != b"LASF" or RECORD_BYTES * number(100, 4) <= number(96, 4) <= size, "records")
        file.seek(0)
        header = laspy.LasHeader.read_from(file)
        if str(header.version) not in {"1.0", *laspy.supported_versions()}:
            raise ValueError(f"there is no version {header.version}")
        start, points, end = header.offset_to_point_data, header.point_count, header.start_of_first_evlr
        if not header.are_points_compressed:
            require(points > MAX_POINTS or start + points * header.point_format.size <= size, f"{points:,} points")
        elif points:
            table = number(start, 8) if number(start, 8) < 2**63 else number(size - 8, 8)  # of chunks
            require(number(table + 4, 4) <= size, "compressed chunks")
        for _ in range(header.number_of_evlrs):
            end += EXTENDED_RECORD_BYTES + number(end + 20, 8)
            require(end <= size, "records")
    return header
