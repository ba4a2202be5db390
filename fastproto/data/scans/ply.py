"""PLY. NumPy decodes the vertices; the header, faces and all other elements are written back byte for byte."""

import io
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple, Self

import numpy as np

from fastproto.data.damage import parsing
from fastproto.data.scans.names import with_results
from fastproto.data.scans.scan import CRS, Scan, check_size
from fastproto.data.scans.text import result_cells

_TYPES = {"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4"}
_TYPES |= {"float": "f4", "double": "f8"}
_ORDERS: dict[str, Literal["=", "<", ">"]] = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_CRS_COMMENT = b"comment crs "


class Property(NamedTuple):
    name: str
    dtype: np.dtype
    length: np.dtype | None  # for a list, the type of its length
    line: int  # in the header


@dataclass
class Element:
    name: str
    count: int
    properties: list[Property] = field(default_factory=list)


class PlyScan(Scan):
    carries = frozenset({CRS})

    def __init__(self, name: str, file: BinaryIO) -> None:
        self._header, encoding, elements = _read_header(name, file)
        vertices = next((element for element in elements if element.name.lower() == "vertex"), None)
        if vertices is None:
            raise ValueError(f"{name} has no vertices")
        check_size(name, vertices.count)
        self._vertices, self._order, self._body = vertices, _ORDERS[encoding], file.read()
        with parsing(name, "is truncated or damaged"):
            columns = self._decode_text(elements) if encoding == "ascii" else self._decode_binary(elements)
        super().__init__(name, columns)
        self.extras = {f"{element.name} elements" for element in elements if element.count and element is not vertices}
        self.extras |= {f"list {item.name}" for item in vertices.properties if item.length}
        for line in (line for line in self._header if line.startswith(_CRS_COMMENT)):
            from fastproto.data.scans.crs import adopt_wkt

            adopt_wkt(self, line.removeprefix(_CRS_COMMENT).decode(errors="replace"))

    @classmethod
    def read(cls, path: Path, columns: Sequence[str] | None) -> Self:
        with path.open("rb") as file:
            return cls(str(path), file)

    @classmethod
    def convert(cls, scan: Scan, path: Path) -> Self:
        if CRS in scan.extras and scan.crs is None:
            raise ValueError(f"{path} could not hold the {CRS} of {scan.name}; write the scan's own format")
        columns, names = scan.columns(), {code: name for name, code in _TYPES.items()}
        codes = [values.dtype.str[1:] if values.dtype.str[1:] in names else "f8" for values in columns.values()]
        records = np.rec.fromarrays(list(columns.values()), formats=[f"<{code}" for code in codes])
        for (name, values), stored in zip(columns.items(), records.dtype.names or (), strict=True):
            if values.dtype.kind in "iu" and (records[stored].astype(values.dtype) != values).any():
                raise ValueError(f"{path} could not hold the 64-bit values of {name} in {scan.name}")
        header = ["ply", "format binary_little_endian 1.0", *([_CRS_COMMENT.decode() + scan.crs] if scan.crs else [])]
        header += [f"element vertex {len(scan)}"]
        header += [f"property {names[code]} {name}" for name, code in zip(columns, codes, strict=True)]
        return cls(scan.name, io.BytesIO("\n".join([*header, "end_header\n"]).encode() + records.tobytes()))

    def write(self, file: BinaryIO, labels: np.ndarray, confidence: np.ndarray) -> None:
        header, properties = list(self._header), self._vertices.properties
        *names, label, share = with_results([item.name for item in properties])
        for item, name in zip(properties, names, strict=True):
            header[item.line] = name.encode("latin-1").join(header[item.line].rsplit(item.name.encode("latin-1"), 1))
        end = "\r\n" if header[0].endswith(b"\r\n") else "\n"
        header.insert(properties[-1].line + 1, f"property int {label}{end}property float {share}{end}".encode())
        file.writelines(header)
        body, bounds = memoryview(self._body), self._bounds
        file.write(body[: bounds[0]])
        if self._order == "=":
            for start, stop, cells in zip(bounds, bounds[1:], result_cells(labels, confidence, " "), strict=False):
                file.write(self._body[start:stop] + cells.encode())
        else:
            added = np.rec.fromarrays([labels, confidence], formats=[f"{self._order}i4", f"{self._order}f4"])
            records = np.frombuffer(body[bounds[0] : bounds[-1]], np.uint8)
            if isinstance(bounds, range):
                file.write(np.hstack([records.reshape(len(self), -1), added.view(np.uint8).reshape(-1, 8)]).data)
            else:
                file.write(np.insert(records, np.repeat(bounds[1:], 8) - bounds[0], added.view(np.uint8)).data)
        file.write(body[bounds[-1] :])

    def _decode_binary(self, elements: list[Element]) -> dict[str, np.ndarray]:
        start, columns = 0, {}
        for element in (element for element in elements if element.count and element.properties):
            bounds, places = _locate(self._body, start, element)
            start = bounds[-1]
            if element is self._vertices:
                self._bounds: Sequence[int] = bounds
                columns = {item.name: _gather(self._body, item.dtype, at) for item, at in places if not item.length}
        return columns

    def _decode_text(self, elements: list[Element]) -> dict[str, np.ndarray]:
        """Each record is a line. Its bounds stop before trailing white space, which is where cells are added."""
        ends = np.fromiter((match.end() for match in re.finditer(rb"\S(?:[^\r\n]*\S)?", self._body)), np.int64)
        ends, vertices = np.concatenate([[0], ends]), self._vertices
        if len(ends) <= (needed := sum(element.count for element in elements)):
            raise ValueError(f"its header announces {needed:,} lines, and {len(ends) - 1:,} follow")
        last = next(element for element in reversed(elements) if element.count)
        _scalars(self._body[ends[needed - 1] : ends[needed]], last)
        first = sum(element.count for element in elements[: elements.index(vertices)])
        self._bounds = ends[first : first + vertices.count + 1].tolist()
        lines: BinaryIO | list[bytes] = io.BytesIO(self._body[self._bounds[0] : self._bounds[-1]])
        scalars = [item for item in vertices.properties if not item.length]
        if len(scalars) < len(vertices.properties):
            lines = [_scalars(line, vertices) for line in lines if line.strip()]
        table = np.loadtxt(lines, comments=None, ndmin=2)
        if table.shape[1] != len(scalars):
            raise ValueError(f"its header announces {len(scalars)} values for a vertex, and {table.shape[1]} follow")
        # Decimals stay in float64, which keeps the digits of map coordinates whatever type the header gives them.
        return {item.name: values for item, values in zip(scalars, table.T, strict=True)}


def _read_header(name: str, file: BinaryIO) -> tuple[list[bytes], str, list[Element]]:
    lines, encoding = [file.readline(100)], ""
    elements: list[Element] = []
    if lines[0].strip().lower().removeprefix(b"\xef\xbb\xbf") != b"ply":
        raise ValueError(f"{name} is not a PLY file: it does not begin with 'ply'")
    for line in file:
        lines.append(line)
        try:
            match line.decode("latin-1").split():
                case ["format", encoding, _]:
                    order = _ORDERS[encoding]
                case ["element", element, count]:
                    elements.append(Element(element, int(count)))
                case ["property", "list", length, kind, item]:
                    types = [np.dtype(_TYPES.get(word, word)).newbyteorder(order) for word in (kind, length)]
                    elements[-1].properties.append(Property(item, types[0], types[1], len(lines) - 1))
                case ["property", kind, *words] if words:
                    dtype = np.dtype(_TYPES.get(kind, kind)).newbyteorder(order)
                    item = line.decode("latin-1").split(maxsplit=2)[2].strip()
                    elements[-1].properties.append(Property(item, dtype, None, len(lines) - 1))
                case ["end_header"] if encoding:
                    return lines, encoding, elements
        except (KeyError, IndexError, TypeError, ValueError, UnboundLocalError) as error:
            raise ValueError(f"{name}: line {len(lines)} is not valid in a PLY header: {line[:80]!r}") from error
    raise ValueError(f"{name} is truncated: its header does not end")


def _scalars(line: bytes, element: Element) -> bytes:
    """Return a text record without its lists."""
    words, kept, at = line.split(), [], 0
    for item in element.properties:
        kept += [] if item.length else words[at : at + 1]
        at += 1 + (int(words[at]) if item.length and at < len(words) else 0)
    if at > len(words):
        raise ValueError(f"a {element.name} has {len(words)} values in place of {at}")
    return b" ".join(kept)


def _locate(body: bytes, start: int, element: Element) -> tuple[Sequence[int], list[tuple[Property, Sequence[int]]]]:
    """Return where an element's records begin and end, and where each property lies in each of them."""

    def walk(at: int) -> list[int]:
        places = [at]
        for item in element.properties:
            items = int(np.frombuffer(body, item.length, 1, at)[0]) if item.length and at < len(body) else 1
            at += max(items, 0) * item.dtype.itemsize + (item.length.itemsize if item.length else 0)
            places.append(at)
        if at > len(body):
            raise ValueError(f"it ends within the {element.count:,} {element.name} elements that it announces")
        return places

    # Records usually have the size of the first, which their list lengths confirm all at once.
    *first, end = walk(start)
    size, span = end - start, (end - start) * element.count
    regular = [(item, range(at, at + span, size)) for item, at in zip(element.properties, first, strict=True)]
    lengths = (_gather(body, item.length, at) for item, at in regular if item.length)
    if start + span <= len(body) and all((values == values[0]).all() for values in lengths):
        return range(start, start + span + 1, size), list(regular)
    if not any(item.length for item in element.properties):
        walk(len(body))
    bounds, rows = [start], []
    for _ in range(element.count):
        *row, end = walk(bounds[-1])
        bounds.append(end)
        rows.append(row)
    return bounds, list(zip(element.properties, zip(*rows, strict=True), strict=True))


def _gather(body: bytes, dtype: np.dtype, places: Sequence[int]) -> np.ndarray:
    if isinstance(places, range):
        return np.ndarray(len(places), dtype, body, places.start, (places.step,))
    return np.ndarray(len(body) - dtype.itemsize + 1, dtype, body, 0, (1,))[np.array(places)]
