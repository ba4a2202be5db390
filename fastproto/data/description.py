"""What `prepare` records about a data folder: its classes, its folds, and whether it is complete."""

import json
from pathlib import Path
from typing import Any

from fastproto.data.datasets import DATASETS, Dataset

FORMAT = 1
DESCRIPTION = Path("meta/fastproto.json")
RECORDS = Path("meta/rooms")  # for each room, its sources and its blocks' summaries


def read_record(path: Path) -> dict[str, Any] | None:
    """Return the content of a file that `prepare` wrote, or None if there is none."""
    if not path.exists():
        return None
    try:
        record = json.loads(path.read_bytes())
        later = record["format"] > FORMAT
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged; delete it and run `fastproto prepare` again") from error
    if later:
        raise ValueError(f"{path} has format {record['format']} and this release reads {FORMAT}; upgrade fastproto")
    return record


def stamp(path: Path) -> list[int]:
    """Return what changes when a file does."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def find_dataset(name: str | None, folder: Path | None, default: str | None = None) -> Dataset | None:
    """Return the data set that the folder was prepared as, else the named benchmark, else the default one."""
    record = read_record(folder / DESCRIPTION) if folder else None
    if record is None:
        name = name or default
        if name is not None and name not in DATASETS:
            raise ValueError(f"the classes of {name!r} come from a --data folder made by `fastproto prepare scans`")
        return DATASETS[name] if name else None
    if not record["complete"]:
        raise ValueError(f"{folder} is only partly prepared; repeat its `fastproto prepare` command to finish it")
    if name not in (None, record["name"]):
        raise ValueError(f"{folder} was prepared as {record['name']}, not {name}")
    return Dataset(record["name"], tuple(record["class_names"]), tuple(map(tuple, record["folds"])))
