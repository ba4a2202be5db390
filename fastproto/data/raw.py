"""Raw S3DIS, raw ScanNet v2 and a user's labelled scans, each as a list of rooms to read."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastproto.data.damage import parsing
from fastproto.data.datasets import S3DIS, SCANNET
from fastproto.data.scans import SUFFIXES, Scan, read_scan
from fastproto.data.scans.names import AXES, CHANNELS
from fastproto.data.scans.text import TextScan

LABEL_TABLE = "scannetv2-labels.combined.tsv"
SCANNET_FILES = ("_vh_clean_2.ply", "_vh_clean_2.0.010000.segs.json", ".aggregation.json")
_CONTROL = bytes(set(range(32)) - set(b"\t\r\n"))

Notes = list[str]


class RawRoom(NamedTuple):
    """`read(files, notes)` returns (points, 7) float64, and adds to the notes what it had to mend."""

    name: str
    files: list[Path]
    read: Callable[[list[Path], Notes], np.ndarray]


def s3dis_rooms(source: Path) -> list[RawRoom]:
    areas = [path for path in [source.absolute(), *_found(source, "Area_*")] if re.fullmatch(r"Area_\d+", path.name)]
    folders = [(area, room) for area in areas for room in _visible(area.glob("*")) if room.is_dir()]
    if not folders:
        raise ValueError(f"{source} holds no Area_<n>/<room>/Annotations; give the unpacked Stanford3dDataset_v1.2")
    return [RawRoom(f"{area.name}_{room.name}", _objects(room), _read_s3dis) for area, room in folders]


def scannet_rooms(source: Path, table: Path | None) -> list[RawRoom]:
    scenes = [path for path in _found(source, "scene[0-9]*_[0-9][0-9]") if path.parent.name != "scans_test"]
    if not scenes:
        raise ValueError(f"{source} holds no scans/scene<nnnn>_<nn> folders of ScanNet v2")
    if not (
        tables := [table] if table else _found(source, LABEL_TABLE) or [*source.absolute().parent.glob(LABEL_TABLE)]
    ):
        raise ValueError(f"{LABEL_TABLE} is neither in {source} nor beside it; give it with --label-table")
    read = partial(_read_scannet, _scannet_ids(tables[0]))
    return [RawRoom(s.name, [*(s / f"{s.name}{end}" for end in SCANNET_FILES), tables[0]], read) for s in scenes]


class ScanReader(NamedTuple):
    """How to read a user's scans."""

    columns: Sequence[str] | None = None
    label_field: str | None = None
    unlabelled: Sequence[int] | None = None
    scale: float | None = None  # metres per unit; by default the file's own, else 1
    values: Sequence[int] = ()  # the label in the files of each class, rising

    def labels_in(self, path: Path) -> list[int]:
        labels = read_scan(path, columns=self.columns).labels(self.label_field, self.unlabelled)
        return np.unique(labels.values[labels.known]).tolist()

    def read(self, files: list[Path], notes: Notes) -> np.ndarray:
        scan = read_scan(files[0], columns=self.columns)
        labels, colour = scan.labels(self.label_field, self.unlabelled), scan.colour()
        if (unnamed := np.setdiff1d(labels.values[labels.known], self.values)).size:
            raise ValueError(f"{scan.name} has the label {unnamed[0]}; add it to --classes or to --unlabelled")
        if scan.degrees:
            raise ValueError(f"{scan.name} has x and y in degrees; project it to metres")
        if colour is None:
            notes.append(f"{scan.name} has no colour, and is stored as black")
        xyz = scan.xyz * (self.scale or (1 if scan.units is None else scan.units))
        ids = np.where(labels.known, np.searchsorted(self.values, labels.values), -1)
        room = np.column_stack([xyz, np.zeros_like(xyz) if colour is None else colour, ids])
        if not (finite := np.isfinite(xyz).all(axis=1)).all():
            notes.append(f"{scan.name}: {np.count_nonzero(~finite)} points without a position are left out")
        return room[finite]


def scan_files(source: Path, skipped: Iterable[Path]) -> dict[Path, str]:
    """Return the scans under a folder but outside `skipped`, or the one given, with their room names."""
    if source.is_file():
        return {source: source.stem}
    folders = {folder.resolve() for folder in skipped}
    paths = [path for path in _found(source, "*") if path.suffix.lower() in SUFFIXES and path.is_file()]
    if not (paths := [path for path in paths if folders.isdisjoint(path.resolve().parents)]):
        raise ValueError(f"{source} holds no scans: no name ends in {', '.join(SUFFIXES)}")
    return {path: "_".join(path.relative_to(source).with_suffix("").parts) for path in paths}


def _visible(paths: Iterable[Path]) -> list[Path]:
    return sorted(path for path in paths if not path.name.startswith((".", "__MACOSX")))


def _found(folder: Path, pattern: str) -> list[Path]:
    """Return the matches at any depth, through links too, but none that is hidden or inside another match."""
    found, seen, pending = [], set(), [folder]
    while pending:
        if (current := pending.pop()).resolve() not in seen:
            seen.add(current.resolve())
            for path in _visible(current.iterdir()):
                if path.match(pattern) and not (pattern == "*" and path.is_dir()):
                    found.append(path)
                elif path.is_dir():
                    pending.append(path)
    return sorted(found)


def _objects(room: Path) -> list[Path]:
    """Return a room's annotation files. With none, it returns the folder that should hold them."""
    return _visible(room.glob("Annotations/*.[tT][xX][tT]")) or [room / "Annotations"]


def _rows(scan: Scan) -> np.ndarray:
    channels: list[Any] = [scan.find(channel) for channel in CHANNELS]
    if any(channel is None for channel in channels):
        raise ValueError(f"{scan.name} has no red, green and blue")
    return np.column_stack([scan.xyz, *channels])


def _read_s3dis(files: list[Path], notes: Notes) -> np.ndarray:
    if files[0].name == "Annotations":
        raise ValueError(f"{files[0]} holds no <class>_<n>.txt files")
    parts = [np.empty((0, 7))]
    for path in files:
        if not (data := path.read_bytes()).strip():
            notes.append(f"{path} is empty")
            continue
        rows = _rows(TextScan(str(path), _mended(path, data, notes), (*AXES, *CHANNELS)))
        if not np.isfinite(rows).all():
            raise ValueError(f"{path}: point {np.isfinite(rows).all(axis=1).argmin() + 1} lacks a number")
        name = path.stem.partition("_")[0].lower()
        if name not in (*S3DIS.class_names, "stairs"):
            notes.append(f"{path} is of no S3DIS class, and counts as clutter")
        label = S3DIS.class_names.index(name if name in S3DIS.class_names else "clutter")
        parts.append(np.column_stack([rows, np.full(len(rows), label)]))
    return np.concatenate(parts)


def _mended(path: Path, data: bytes, notes: Notes) -> bytes:
    """Mend lines with one control byte. In S3DIS 0x00 stands for a space and 0x10 for a zero: each has lost a bit."""
    strays = len(data) - len(data.translate(None, _CONTROL))
    if not 0 < strays <= 3:
        return data
    lines = data.splitlines(keepends=True)
    for index, line in enumerate(lines):
        if line.translate(None, _CONTROL) != line:
            spaced = line.translate(bytes.maketrans(_CONTROL, b" " * len(_CONTROL)))
            guesses = (line.replace(b"\x10", b"0"), spaced)
            lines[index] = next((g for g in guesses if re.fullmatch(rb"\s*(-?[\d.]+\s+){6}", g + b" ")), b"\n")
            notes.append(
                f"{path}, line {index + 1}: {'mended a' if lines[index].strip() else 'left out, for a'} stray byte"
            )
    return b"".join(lines)


def _scannet_ids(table: Path) -> dict[str, int]:
    """Return the class id of each raw label."""
    known = {name: index for index, name in enumerate(SCANNET.class_names)}
    lines = table.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    for start, line in enumerate(lines):
        for separator in "\t;,":
            header = [cell.strip().lower() for cell in next(csv.reader([line], delimiter=separator), [])]
            if {"raw_category", "nyu40class"} <= set(header):
                rows = csv.DictReader(lines[start + 1 :], header, restval="", delimiter=separator)
                names = {row["raw_category"].strip().lower(): row["nyu40class"].strip().lower() for row in rows}
                ids = {raw: known.get(name, 0) for raw, name in names.items() if raw}
                if not any(ids.values()):
                    raise ValueError(f"{table} has no row that gives a raw_category one of ScanNet's 20 classes")
                return ids
    raise ValueError(f"{table} is not ScanNet's label table in UTF-8: no line names raw_category and nyu40class")


def _read_scannet(ids: Mapping[str, int], files: list[Path], notes: Notes) -> np.ndarray:
    """Return the vertices of each group's segments in turn. A vertex in no group is dropped."""
    mesh, segmentation, aggregation, _ = files
    rows = _rows(read_scan(mesh))
    with parsing(segmentation, "is cut short or not ScanNet's"):
        segments = np.array(json.loads(segmentation.read_bytes())["segIndices"], dtype=np.int64)
    with parsing(aggregation, "is cut short or not ScanNet's"):
        groups = json.loads(aggregation.read_bytes())["segGroups"]
        listed = [(np.int64(part), group["label"].strip().lower()) for group in groups for part in group["segments"]]
    if unknown := sorted({label for _, label in listed} - ids.keys()):
        notes.append(f"{aggregation}: {', '.join(map(repr, unknown))} not in the label table, and so unannotated")
    if segments.shape != (len(rows),):
        raise ValueError(f"{segmentation} has {segments.size} segment ids, but {mesh} has {len(rows)} vertices")
    order = segments.argsort(kind="stable")
    wanted, labels = np.array([(segment, ids.get(label, 0)) for segment, label in listed], np.int64).reshape(-1, 2).T
    starts, ends = (np.searchsorted(segments[order], wanted, side) for side in ("left", "right"))
    vertices = np.concatenate([order[:0], *(order[start:end] for start, end in zip(starts, ends, strict=True))])
    return np.column_stack([rows[vertices], labels.repeat(ends - starts)])
