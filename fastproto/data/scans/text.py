"""Text columns as people export them. Each line is written back as it was, with two more cells."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from statistics import mode
from typing import BinaryIO, NamedTuple, Self

import numpy as np

from fastproto.data.scans.columns import distinct, fit_names, name_columns
from fastproto.data.scans.names import AXES, CHANNELS, role, with_results
from fastproto.data.scans.scan import MAX_POINTS, Scan, check_size

CHUNK = 100_000  # lines
_ERRORS = ("#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?")  # of a spreadsheet's formulas
MISSING = {"", "na", "n/a", "null", "none", "-", *map(str.lower, _ERRORS)}
_GROUPED = re.compile(r"-?\d{1,3}([., \xa0\u202f'])\d{3}(?:\1\d{3})*(?!\1)([.,])\d+")  # in thousands, with decimals
_FILLER = ' \t,;|"\r\n\x1a\ufeff'
_LEICA = {4: (*AXES, "intensity"), 7: (*AXES, "intensity", *CHANNELS)}


class Dialect(NamedTuple):
    separator: str | None  # None: any white space
    decimal: str = "."

    def cells(self, line: str) -> list[str]:
        line = line.lstrip("\ufeff").rstrip("\r\n")
        if self.separator is None:
            return [cell.strip('"') for cell in re.findall(r'"[^"]*"|\S+', line)]
        return [cell.strip() for cell in next(csv.reader([line], delimiter=self.separator, skipinitialspace=True), [])]

    def number(self, cell: str) -> float | None:
        """Return a cell's value: NaN if it is missing, None if it is text."""
        if (grouped := _GROUPED.fullmatch(cell)) and grouped[2] == self.decimal:
            cell = cell.replace(grouped[1], "")
        try:
            return np.nan if cell.lower() in MISSING else float(cell.replace(self.decimal, ".").replace("\u2212", "-"))
        except ValueError:
            return None


class TextScan(Scan):
    def __init__(self, name: str, data: bytes, columns: Sequence[str] | None = None) -> None:
        if b"\0" in data[:4096]:
            raise ValueError(f"{name} is not UTF-8 text; save it as UTF-8")
        self._data = data
        head = list(islice(_lines(data), 1000))
        self._start, self._dialect = _find_rows(name, head)
        self._width = len(self._dialect.cells(head[self._start]))
        self._header = _find_header(head[: self._start], self._dialect, self._width)
        table, self._words = self._parse(name)
        counts = [int(line) for line in head[: self._start] if line.strip().isdecimal()]
        leica = bool(counts) and name.lower().endswith(".pts")
        if leica and counts[-1] > len(table):
            raise ValueError(f"{name} is truncated: it announces {counts[-1]:,} points and holds {len(table):,}")
        header = [] if self._header is None else distinct(_names(head[self._header], self._dialect))
        # A separator at the end of each line opens a column that holds nothing.
        self._closed = len(header) < self._width and self._width - 1 not in self._words and np.isnan(table[:, -1]).all()
        self._closed &= not self._dialect.cells(head[self._start])[-1]
        table = table[:, : self._width - self._closed]
        if header:
            names = fit_names(columns or header, table.shape[1]) or header
        elif leica and columns is None and table.shape[1] in _LEICA:
            names = list(_LEICA[table.shape[1]])
        else:
            names = name_columns(name, table, columns)
        if len(names) != table.shape[1]:
            raise ValueError(f"{name} has {table.shape[1]} columns, but its header names {len(names)}; use --columns")
        self._names = names
        try:
            super().__init__(name, dict(zip(names, table.T, strict=True)))
        except ValueError as error:
            raise ValueError(f"{error}; name the columns with --columns") from error
        for axis in (column for column in names if column not in self.fields):
            self._require_numbers(axis)

    @classmethod
    def read(cls, path: Path, columns: Sequence[str] | None) -> Self:
        if path.stat().st_size > 6 * MAX_POINTS:
            with path.open("rb") as file:
                check_size(path, sum(block.count(b"\n") for block in iter(lambda: file.read(1 << 24), b"")) or 1)
        return cls(str(path), path.read_bytes(), columns)

    @classmethod
    def convert(cls, scan: Scan, path: Path) -> Self:
        separator = {".csv": ",", ".tsv": "\t"}.get(path.suffix.lower(), " ")
        columns, text = scan.columns(), io.BytesIO()
        text.write(f"{separator.join(columns)}\n".encode())
        write_rows(text, columns, separator)
        return cls(scan.name, text.getvalue())

    def field(self, name: str) -> np.ndarray:
        self._require_numbers(name)
        return self.fields[name]

    def write(self, file: BinaryIO, labels: np.ndarray, confidence: np.ndarray) -> None:
        lines = _lines(self._data)
        head = list(islice(lines, self._start + 1))
        separator = self._dialect.separator or ("\t" if "\t" in head[-1].strip() else " ")
        if self._header is not None:
            head[self._header] = self._extended_header(head[self._header], separator)
        _write_text(file, head[:-1])
        added = result_cells(labels, confidence, separator, self._dialect.decimal)
        trim = (separator if self._closed else "", "" if self._dialect.separator else " \t")
        rows = chain(head[-1:], lines)
        _write_text(file, (_extend(line, next(added), *trim) if _is_row(line) else line for line in rows))

    def _extended_header(self, line: str, separator: str) -> str:
        names = _names(line, self._dialect)
        *kept, label, confidence = with_results(names)
        pieces, rest = [], line
        for old, new in zip(names, kept, strict=True):
            before, found, rest = rest.partition(old) if old and old in rest else ("", "", rest)
            pieces += [before, new if found else ""]
        line = "".join(pieces) + rest
        return _extend(line, f"{separator}{label}{separator}{confidence}", separator, " ")

    def _require_numbers(self, column: str) -> None:
        if (word := self._words.get(self._names.index(column))) is not None:
            raise ValueError(f"{self.name}, line {word[0]}: {column} must be a number, but is {word[1]!r}")

    def _parse(self, name: str) -> tuple[np.ndarray, dict[int, tuple[int, str]]]:
        """Return the table, with NaN for text, and for each column that holds text its first line and word."""
        parts: list[np.ndarray] = []
        words: dict[int, tuple[int, str]] = {}
        lines, first = islice(_lines(self._data), self._start, None), self._start + 1
        while chunk := list(islice(lines, CHUNK)):
            if rows := list(filter(_is_row, chunk)):
                rows = rows if self._dialect.decimal == "." else [row.replace(",", ".") for row in rows]
                try:
                    part = np.loadtxt(rows, delimiter=self._dialect.separator, comments=None, ndmin=2)
                    parts.append(part.reshape(len(rows), self._width))
                except ValueError:
                    parts.append(self._parse_cells(name, enumerate(chunk, first), words))
            first += len(chunk)
        return np.concatenate(parts), words

    def _parse_cells(
        self, name: str, lines: Iterable[tuple[int, str]], words: dict[int, tuple[int, str]]
    ) -> np.ndarray:
        """Parse lines that hold more than plain numbers."""
        rows = []
        for number, line in lines:
            if not _is_row(line):
                continue
            cells = self._dialect.cells(line)
            if len(cells) != self._width:
                raise ValueError(
                    f"{name} is truncated or uneven: line {number} has {len(cells)} columns, "
                    f"and line {self._start + 1} has {self._width}"
                )
            rows.append([self._dialect.number(cell) for cell in cells])
            for column in (column for column, value in enumerate(rows[-1]) if value is None):
                words.setdefault(column, (number, cells[column]))
        return np.array(rows, dtype=np.float64)


def result_cells(labels: np.ndarray, confidence: np.ndarray, separator: str, decimal: str = ".") -> Iterator[str]:
    """Yield the text that each point's line gains."""
    shares = [f"{share / 1000:.3f}".replace(".", decimal) for share in range(1001)]
    shares = [f'"{share}"' if separator in share else share for share in shares]
    for start in range(0, len(labels), CHUNK):
        thousandths = np.rint(1000 * confidence[start : start + CHUNK]).astype(int)
        for label, share in zip(labels[start : start + CHUNK].tolist(), thousandths.tolist(), strict=True):
            yield f"{separator}{label}{separator}{shares[share]}"


def write_rows(file: BinaryIO, columns: Mapping[str, np.ndarray], separator: str) -> None:
    """Write a line per point, each number in the fewest digits that give it back exactly."""
    for start in range(0, len(next(iter(columns.values()))), CHUNK):
        cells = [values[start : start + CHUNK].astype(str).tolist() for values in columns.values()]
        _write_text(file, (separator.join(row) + "\n" for row in zip(*cells, strict=True)))


def _lines(data: bytes) -> Iterator[str]:
    """Yield lines with their own ends, in a form that encodes back to the same bytes."""
    return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8", errors="surrogateescape", newline="")


def _write_text(file: BinaryIO, lines: Iterable[str]) -> None:
    remaining = iter(lines)
    while chunk := "".join(islice(remaining, CHUNK)):
        file.write(chunk.encode(errors="surrogateescape"))


def _is_row(line: str) -> bool:
    if line[0] in "-0123456789":
        return True
    content = line.lstrip(_FILLER)
    return bool(content) and (not content.startswith(("#", "//")) or content.startswith(_ERRORS))


def _extend(line: str, cells: str, closing: str, padding: str) -> str:
    """Add cells before the line's end, in place of a closing separator."""
    content = line.rstrip("\r\n")
    return content.rstrip(padding).removesuffix(closing) + cells + line[len(content) :]


def _names(line: str, dialect: Dialect) -> list[str]:
    names = dialect.cells(line.lstrip("\ufeff#/% "))
    return names[:-1] if names and not names[-1] else names


def _find_dialect(lines: list[str]) -> Dialect:
    """Return the way of splitting that finds most numbers in typical lines. Points are tried before commas."""

    def numbers(dialect: Dialect) -> tuple[bool, int]:
        rows = [[dialect.number(cell) for cell in dialect.cells(line) if cell[-1:] not in ","] for line in lines]
        counts = [len(row) - row.count(None) for row in rows]
        enough = 2 * sum(count >= 3 for count in counts) >= len(lines)
        # Where another separator yields coordinates, commas are within the numbers.
        return enough and dialect.separator != ",", sum(counts)

    return max(
        (Dialect(separator, decimal) for separator in (";", "|", "\t", None, ",") for decimal in ".,"), key=numbers
    )


def _find_rows(name: str, head: list[str]) -> tuple[int, Dialect]:
    """Return the first line of points and how to split it: the first after the header, or like those below it."""
    rows = {index: line for index, line in enumerate(head) if _is_row(line)}
    dialect = _find_dialect([line for line in rows.values() if re.search(r"\d", line)][-50:])
    worded = ((index, line) for index, line in enumerate(head) if re.search("[a-zA-Z]", line))
    header = next((index for index, line in worded if _is_header(_names(line, dialect))), None)
    width = mode([len(dialect.cells(line)) for line in list(rows.values())[-50:]] or [0])
    for index, line in rows.items():
        cells = dialect.cells(line)
        numbers = sum(cell not in ("", "-") and dialect.number(cell) is not None for cell in cells)
        if header is None:
            found = numbers == len(cells) >= 3 or (len(cells) == width and 2 * numbers > width)
        else:
            found = index > header and numbers >= 2
        if found:
            return index, dialect
    raise ValueError(f"{name} has no points: no line near its start holds three numbers")


def _is_header(names: Sequence[str]) -> bool:
    return set(AXES) <= set(map(role, names))


def _find_header(lines: list[str], dialect: Dialect, width: int) -> int | None:
    """Return the line that names the axes; failing that, the last one, if it names some column that we know."""
    candidates = [(index, _names(line, dialect)) for index, line in enumerate(lines) if line.strip(_FILLER)]
    for index, names in reversed(candidates):
        if _is_header(names):
            return index
    for index, names in candidates[-1:]:
        if len(names) == width and (dialect.separator or any(map(role, names))):
            return index
    return None
