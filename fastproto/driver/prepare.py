"""`fastproto prepare`: raw data to a folder of rooms and blocks."""

import json
import multiprocessing
import os
import signal
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from fastproto.data.arrays import write_array
from fastproto.data.blocks import BLOCKS, ROOMS, Blocks, Summary, check_points, cut_room, room_origin, take_block
from fastproto.data.datasets import DATASETS, SCANS, Dataset, own_dataset
from fastproto.data.description import DESCRIPTION, FORMAT, RECORDS, read_record, stamp
from fastproto.data.raw import RawRoom, ScanReader, s3dis_rooms, scan_files, scannet_rooms
from fastproto.driver.files import atomic_write, exclusive, remove_partial, require_writable

MAX_WORKERS = 8  # by default; each holds a room a few times over

Map = Callable[..., Iterator[Any]]


def prepare(
    dataset: str,
    source: Path,
    data: Path,
    *,
    workers: int | None = None,
    label_table: Path | None = None,
    classes: Mapping[int, str] = {},
    folds: Sequence[Sequence[str]] = (),
    **reading: Any,
) -> None:
    """Write the rooms of `source` and their blocks to `data`. Rooms that are there and unchanged are skipped.

    Args:
        classes: for a user's scans, the name of each label; by default the labels found, named by their numbers.
        folds: for a user's scans, the names of each fold's test classes; by default every second class.
        reading: for a user's scans, the fields of `ScanReader`.
    """
    if not source.exists():
        raise ValueError(f"{source} does not exist")
    for_scans = [name for name, value in {"classes": classes, "fold": folds, **reading}.items() if value]
    if for_scans and dataset != SCANS:
        raise ValueError(f"--{for_scans[0].replace('_', '-')} is for {SCANS}, not for {dataset}")
    if label_table and dataset != "scannet":
        raise ValueError(f"--label-table is for scannet, not for {dataset}")
    require_writable(data / DESCRIPTION)
    with _pool(workers or min(os.cpu_count() or 1, MAX_WORKERS)) as in_parallel:
        if dataset == SCANS:
            files, reader = scan_files(source, [data / ROOMS, data / BLOCKS, data / "meta"]), ScanReader(**reading)
            if not classes:
                found = _shown(in_parallel(reader.labels_in, files), "finding classes", len(files))
                classes = {value: f"class {value}" for values in found for value in values}
            benchmark = own_dataset([classes[value] for value in sorted(classes)], folds)
            reader = reader._replace(values=sorted(classes))
            rooms, reading = [RawRoom(name, [path], reader.read) for path, name in files.items()], reader._asdict()
        else:
            benchmark = DATASETS[dataset]
            rooms = s3dis_rooms(source) if dataset == "s3dis" else scannet_rooms(source, label_table)
        with exclusive(data):
            _require_own(data, rooms, benchmark)
            _write(data, rooms, benchmark, json.loads(json.dumps(reading)), in_parallel)
    print(summary(Blocks(data, benchmark), len(rooms)))


def summary(blocks: Blocks, rooms: int) -> str:
    dataset = blocks.dataset
    lines = [f"{blocks.folder} holds {rooms:,} rooms in {len(blocks):,} blocks. Blocks that can stand for each class:"]
    for fold, classes in enumerate(dataset.folds):
        counts = (f"{dataset.class_names[index]} {len(blocks.eligible(index)):,}" for index in classes)
        lines.append(f"  fold {fold} tests {', '.join(counts)}")
    return "\n".join(lines)


def _require_own(data: Path, rooms: list[RawRoom], dataset: Dataset) -> None:
    """Raise if writing the rooms would replace or mix with anything that is not an earlier version of them."""
    names = Counter(room.name.casefold() for room in rooms)
    if twins := [str(room.files[0]) for room in rooms if names[room.name.casefold()] > 1]:
        raise ValueError(f"{' and '.join(twins[:2])} would be rooms of one name; rename or remove one")
    present = {path.stem for path in (data / ROOMS).glob("*.npy")}
    record = read_record(data / DESCRIPTION)
    if record is None and (present or any((data / BLOCKS).glob("*.npy"))):
        raise ValueError(f"{data} already holds rooms or blocks from elsewhere; use it as it is, or choose another")
    if record and present and record["name"] != dataset.name:
        raise ValueError(f"{data} was prepared as {record['name']}; choose another folder for {dataset.name}")
    if others := sorted(present - {room.name for room in rooms}):
        raise ValueError(f"{data} holds the room {others[0]}, which the source does not; choose another folder")


def _write(data: Path, rooms: list[RawRoom], dataset: Dataset, reading: dict[str, Any], in_parallel: Map) -> None:
    for folder in (ROOMS, BLOCKS, RECORDS, DESCRIPTION.parent):
        remove_partial(data / folder)
    description = {"format": FORMAT, **dataset._asdict(), "labels": reading.get("values")}
    pending = [room for room in rooms if not _is_done(data, room, reading)]
    if len(pending) < len(rooms):
        print(f"{len(rooms) - len(pending):,} of {len(rooms):,} rooms are already prepared")
    if pending:
        _write_json(data / DESCRIPTION, description | {"complete": False})
    failures = []
    for notes, failure in _shown(
        in_parallel(partial(_write_room, data, dataset, reading), pending), "preparing", len(pending)
    ):
        failures += [failure] if failure else []
        for note in notes:
            tqdm.write(f"note: {note}")
    if failures:
        for failure in failures[1:]:
            print(f"also: {failure}")
        raise ValueError(
            f"{failures[0]}. {len(failures)} of {len(rooms)} rooms could not be read; the same command, once they are "
            "mended, prepares only those"
        )
    with atomic_write(data / f"meta/{dataset.name}_classnames.txt") as file:
        file.write("".join(f"{name}\n" for name in dataset.class_names).encode())
    _write_json(data / DESCRIPTION, description | {"complete": True})


def _sources(room: RawRoom, reading: dict[str, Any]) -> dict[str, Any]:
    return {"reading": reading, "files": {path.name: stamp(path) for path in room.files if path.exists()}}


def _is_done(data: Path, room: RawRoom, reading: dict[str, Any]) -> bool:
    record = read_record(data / RECORDS / f"{room.name}.json")
    if record is None or "checksums" not in record or record["sources"] != _sources(room, reading):
        return False
    return all((data / name).exists() and stamp(data / name) == made for name, made in record["stamps"].items())


def _write_room(data: Path, dataset: Dataset, reading: dict[str, Any], room: RawRoom) -> tuple[list[str], str | None]:
    """Write a room, its blocks, and last its record. Return the notes, and why the room is unreadable if it is."""
    notes: list[str] = []
    sources = _sources(room, reading)
    try:
        points = room.read(room.files, notes)
        if len(points):
            check_points(points, f"room {room.name}", dataset)
    except OSError as error:
        return notes, f"{error.filename}: {error.strerror}"
    except ValueError as error:
        return notes, str(error)

    def block_name(number: int) -> Path:
        return BLOCKS / f"{room.name}_block_{number}.npy"

    record = data / RECORDS / f"{room.name}.json"
    earlier = [*takewhile(Path.exists, (data / block_name(number) for number in count()))]
    for path in [record, *reversed(earlier)]:
        path.unlink(missing_ok=True)
    stamps, counts, checksums = {}, {}, {}
    stamps[str(ROOMS / f"{room.name}.npy")] = _write_array(data / ROOMS / f"{room.name}.npy", points)
    if len(points):
        origin = room_origin(points)
        for number, rows in enumerate(cut_room(points[:, :2] - origin[:2])):
            block, name = take_block(points, rows, origin), str(block_name(number))
            stamps[name] = _write_array(data / name, block)
            counts[name], checksums[name] = Summary.of(block, dataset)
    if not counts:
        notes.append(f"room {room.name} has no 1 m block with enough points")
    _write_json(
        record, {"format": FORMAT, "sources": sources, "stamps": stamps, "counts": counts, "checksums": checksums}
    )
    return notes, None


def _write_array(path: Path, array: np.ndarray) -> list[int]:
    with atomic_write(path) as file:
        write_array(file, array.astype(np.float64, copy=False))
    return stamp(path)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    with atomic_write(path) as file:
        file.write(f"{json.dumps(content)}\n".encode())


def _shown(results: Iterator[Any], title: str, total: int) -> "tqdm[Any]":
    return tqdm(results, title, total, unit="room", leave=False, disable=None)


@contextmanager
def _pool(workers: int) -> Iterator[Map]:
    """Yield a `map` over processes, as parsing text holds the interpreter's lock."""
    if workers == 1:
        yield map
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _follow_parent)
    try:
        yield pool.map
    finally:
        pool.shutdown(cancel_futures=True)


def _follow_parent() -> None:
    """Leave Ctrl-C to the parent, and end with it even if it is killed."""

    def watch(parent: Any) -> None:
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, args=[multiprocessing.parent_process()], daemon=True).start()
