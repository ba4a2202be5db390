"""What `prepare` records about a data folder: its classes, its folds, and whether it is complete."""

import json
from pathlib import Path
from typing import Any

from fastproto.data.damage import parsing
from fastproto.data.datasets import DATASETS, Dataset

FORMAT = 1
DESCRIPTION = Path("meta/fastproto.json")
RECORDS = Path("meta/rooms")  # for each room, its sources and its blocks' summaries
DAMAGED = "is damaged (`fastproto prepare` writes it again once it is deleted)"


def read_record(path: Path) -> dict[str, Any] | None:
    """Return the content of a file that `prepare` wrote, or None if there is none."""
    if not path.exists():
        return None
    with parsing(path, DAMAGED):
        record = json.loads(path.read_bytes())
        later = record["format"] > FORMAT
    if later:
        raise ValueError(f"{path} has format {record['format']} and this release reads {FORMAT}; upgrade fastproto")
    return record


def stamp(path: Path) -> list[int]:
    """Return what changes when a file does."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def find_dataset(name: str | None, folder: Path | None, default: str | None = None) -> Dataset | None:
    """Return the data set that the folder was prepared as, else the named benchmark, else the default one."""
    if folder is None or (record := read_record(folder / DESCRIPTION)) is None:
        name = name or default
        if name is not None and name not in DATASETS:
            raise ValueError(f"the classes of {name!r} come from a --data folder made by `fastproto prepare scans`")
        return DATASETS[name] if name else None
    with parsing(folder / DESCRIPTION, DAMAGED):
        dataset = Dataset(record["name"], tuple(record["class_names"]), tuple(map(tuple, record["folds"])))
        complete = record["complete"]
    if not complete:
        raise ValueError(f"{folder} is only partly prepared; repeat its `fastproto prepare` command to finish it")
    if name not in (None, dataset.name):
        raise ValueError(f"{folder} was prepared as {dataset.name}, not {name}")
    return dataset
