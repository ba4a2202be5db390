"""From files or arrays to a labelled scan. Whatever can be refused is refused before the labelling starts."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastproto.data.scans import Scan, convert_scan
from fastproto.driver.files import atomic_write, remove_partial, require_writable
from fastproto.driver.segmenting import default, report
from fastproto.driver.segmenting.reading import Job, Source, open_scan, read_truth
from fastproto.driver.segmenting.tiles import Crew

Name = str | os.PathLike[str]
PICTURES = (".png", ".jpg", ".jpeg", ".pdf")


@contextmanager
def _plain_torch() -> Iterator[None]:
    """Set aside the caller's default device, default type, autocast and gradients."""
    earlier = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
            yield
    finally:
        torch.set_default_dtype(earlier)


@_plain_torch()
def segment(
    query: Source,
    support: Source | Sequence[Source] | None = None,
    *,
    output: Name | None = None,
    preview: Name | None = None,
    truth: Source | bool = False,
    classes: Mapping[int, str] = {},
    label_field: str | None = None,
    unlabelled: int | Sequence[int] | None = None,
    columns: str | Sequence[str] | None = None,
    scale: float | Sequence[float] | None = None,
    up: str = "z",
    cell: float | None = None,
    checkpoint: Name | None = None,
    device: str | None = None,
    return_confidence: bool = False,
    verbose: bool = False,
    together: bool = False,
) -> Any:
    """Return a label (points,) int64 for each point of `query`, in its order and with the ids that were taught.

    A scan is a path, or an array (points, 3 or 6) of x y z and r g b, with one more column when it is labelled.

    Args:
        support: one labelled scan or several. Without it, the labelled points of `query` teach, and keep their labels.
        output: where to write `query` with a label and a confidence added.
        preview: where to write a picture.
        truth: print each class's IoU against these labels, or the same points labelled; True takes those of `query`.
        classes: names by id, for the table and the legend.
        label_field: the field that holds the labels, if it is not evident.
        unlabelled: the labels that mean none: by default -1, and in LAS 0. Points with no position get the first.
        columns: what the columns of arrays and of text without a header hold.
        scale: metres per unit, for all scans or for each, `query` first. By default the files' own.
        up: the vertical axis.
        cell: the finest detail, in metres if the unit is known and else in that of `query`.
        checkpoint: a run folder or file with an encoder and a method, in place of the default, which needs none.
        device: where the checkpoint's model runs. The default labeller runs on the CPU.
        return_confidence: return the labels and a confidence (points,) float32 in 0..1.
        verbose: print the choices in force and the count per class, and show progress.
        together: under `torchrun`, share the tiles out. Every process must then make the same call.
    """
    if support is None or isinstance(support, str) or not isinstance(support, Sequence):
        support = [] if support is None else [support]
    elif not support:
        raise ValueError("support is an empty list; give labelled scans, or None to learn from the query's own labels")
    if cell is not None and (checkpoint is not None or not 0 < cell < np.inf):
        raise ValueError(f"the cell must be above 0, and has no use with a checkpoint, but is {cell}")
    if truth is True and not support:
        raise ValueError("without --support the scan's own labels are not the truth; give --truth a file")
    crew = Crew(device or (None if checkpoint else "cpu"), together, verbose)
    output, preview = (None if path is None else Path(path) for path in (output, preview))
    if preview and preview.suffix.lower() not in PICTURES:
        raise ValueError(f"{preview} is not named as a picture: its name must end in one of {', '.join(PICTURES)}")
    inputs = [Path(item) for item in (query, *support, truth) if isinstance(item, str | os.PathLike)]
    trained = None
    if checkpoint is not None:
        from fastproto.driver.segmenting.trained import Trained

        trained = Trained(Path(checkpoint), crew.device)
        inputs.append(trained.path)
    crew.in_main(lambda: require_writable(output, preview, inputs=inputs))

    names = columns.split(",") if isinstance(columns, str) else columns
    blanks = None if unlabelled is None else np.ravel(unlabelled).tolist()
    scan = open_scan(query, "the query", names)
    target = None if output is None else convert_scan(scan, output)
    supports = (open_scan(item, f"support {number}", names) for number, item in enumerate(support, start=1))
    job = Job(scan, supports, label_field, blanks, up)
    labels = job.untouched(target or scan)
    if target and output:
        target.check_labels(job.ids, output)
    true = None if truth is False else read_truth(scan if truth is True else truth, scan, names, label_field, blanks)

    lesson = job.lesson(None if scale is None else np.ravel(scale).tolist())
    if trained:
        job.notes += trained.check(lesson)
    else:
        cell = cell or default.common_cell(lesson)
        job.notes.append(f"Cell: {cell:.3g} {job.unit}")
    crew.say("\n".join(job.notes))
    answer = trained.label(lesson, crew) if trained else default.label(lesson, cell or 0, crew)
    confidence = job.fill(labels, answer)

    titles = [f"{label} {classes.get(label, '')}".strip() for label in job.ids.tolist()]

    def write() -> None:
        if target and output:
            _write_scan(target, output, labels, confidence)
        if preview:
            from fastproto.driver.segmenting.preview import write_preview

            write_preview(preview, lesson.query, np.searchsorted(job.ids, labels[job.usable]), titles)

    crew.in_main(write)
    scores = None if true is None else report.score(job.ids, labels, true, job.usable)
    if verbose or scores:
        crew.say(report.table(job, titles, labels, scores), always=True)
    crew.say("\n".join(f"Wrote {path}" for path in (output, preview) if path))
    return (labels, confidence) if return_confidence else labels


def _write_scan(scan: Scan, path: Path, labels: np.ndarray, confidence: np.ndarray) -> None:
    remove_partial(path.parent, path.name)
    with atomic_write(path) as file:
        scan.write(file, labels, confidence)
