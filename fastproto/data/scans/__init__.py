"""Scan files: LAS, LAZ, COPC, PLY, PCD, .npy and text columns, read and written back with labels added."""

from collections.abc import Sequence
from importlib import import_module
from os import PathLike
from pathlib import Path

from fastproto.data.scans.scan import MAX_POINTS, Labels, Scan

__all__ = ["MAX_POINTS", "SUFFIXES", "Labels", "Scan", "convert_scan", "read_scan"]

_FORMATS = {".las": "las", ".laz": "las", ".ply": "ply", ".pcd": "pcd", ".npy": "array"}
_FORMATS |= dict.fromkeys((".txt", ".csv", ".tsv", ".xyz", ".xyzrgb", ".xyzn", ".pts", ".asc", ".dat"), "text")
SUFFIXES = tuple(_FORMATS)


def read_scan(path: str | PathLike[str], *, columns: Sequence[str] | None = None) -> Scan:
    """Read a scan in the format that its suffix names.

    Args:
        columns: what the columns of a .npy or text file hold, where the file leaves that open.
    """
    path = Path(path)
    reader = _format(path)
    if not path.is_file():
        raise ValueError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
    if not path.stat().st_size:
        raise ValueError(f"{path} is empty")
    return reader.read(path, columns)


def convert_scan(scan: Scan, path: Path) -> Scan:
    """Return a scan that writes itself in the format of `path`. Raise if that format would lose a part of it."""
    target = _format(path)
    if isinstance(scan, target):
        return scan.named_for(path)
    if lost := scan.extras - target.carries:
        raise ValueError(
            f"{path} could not hold the {' and the '.join(sorted(lost))} of {scan.name}; write the scan's own format"
        )
    return target.convert(scan, path).named_for(path)


def _format(path: Path) -> type[Scan]:
    """Return the class for a file's suffix, and load its library only now."""
    if (name := _FORMATS.get(path.suffix.lower())) is None:
        raise ValueError(f"{path} is not named as a scan: its name must end in one of {', '.join(SUFFIXES)}")
    return getattr(import_module(f"{__name__}.{name}"), f"{name.title()}Scan")
