"""Turning scans into a lesson: which points count, what the labels are, and what all the scans have in common."""

import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from fastproto.data.arrays import open_array
from fastproto.data.scans import Labels, Scan, read_scan
from fastproto.data.scans.array import ArrayScan
from fastproto.data.scans.names import AXES
from fastproto.driver.segmenting.lesson import Answer, Lesson, Points
from fastproto.driver.segmenting.units import find_scales, refuse_degrees

Source = str | os.PathLike[str] | np.ndarray | torch.Tensor
MAX_CLASSES = 1000
NOWHERE = 1e12  # coordinates beyond it mark a missing position, as the largest float often does
SIGNALS = ("intensity", "return number", "number of returns")
SIGNAL_SPAN = 0.3  # beside 1 for brightness


class Prepared(NamedTuple):
    """The usable points of a scan, in its own unit."""

    name: str
    xyz: np.ndarray  # (points, 3) float32, from their median, with z up
    units: np.ndarray | None
    colour: np.ndarray | None
    signals: dict[str, np.ndarray]
    labels: Labels | None


def open_scan(source: Source, name: str, columns: Sequence[str] | None) -> Scan:
    if isinstance(source, str | os.PathLike):
        return read_scan(source, columns=columns)
    return ArrayScan(name, _as_array(source), columns)


def read_truth(
    source: Source | Scan, query: Scan, columns: Sequence[str] | None, field: str | None, blanks: Sequence[int] | None
) -> Labels:
    """Return the true labels of the query's points, from a scan of the same points or from a plain list of labels."""
    name = str(source) if isinstance(source, str | os.PathLike) else "the truth"
    if name.lower().endswith(".npy") and os.path.isfile(name):  # noqa: PTH113
        source = open_array(name)
    if not isinstance(source, str | os.PathLike | Scan) and (values := _as_array(source)).shape[1:] in ((), (1,)):
        if values.size != len(query):
            raise ValueError(f"{name} has {values.size:,} labels, but {query.name} has {len(query):,} points")
        source, columns, field = np.column_stack([query.xyz, values]), (*AXES, "label"), None
    scan = source if isinstance(source, Scan) else open_scan(source, name, columns)
    if len(scan) != len(query):
        raise ValueError(f"{name} has {len(scan):,} points, but {query.name} has {len(query):,}")
    rows = slice(None, None, max(1, len(scan) // 10_000))
    theirs, ours = scan.xyz[rows], query.xyz[rows]
    if (both := np.isfinite(theirs + ours).all(axis=1)).any():
        theirs, ours = theirs[both], ours[both]
        if np.median(np.abs(theirs - ours).max(axis=1)) > 0.01 * np.abs(ours - np.median(ours, axis=0)).mean():
            raise ValueError(f"{name} must hold the points of {query.name} in the same order, but has others")
    return scan.labels(field if scan.label_field(field) else None, blanks)


class Job:
    """A query and what teaches it.

    Attributes:
        usable: (points,) bool, the points of the query that get a label.
        ids: (classes,), rising; `taught` counts the labelled points of each.
        notes: the choices in force, as lines to print.
    """

    def __init__(
        self, query: Scan, supports: Iterable[Scan], field: str | None, blanks: Sequence[int] | None, up: str
    ) -> None:
        if up not in AXES:
            raise ValueError(f"up must be x, y or z, not {up!r}")
        self.notes: list[str] = []
        self.unit = "units"
        self._query, self._blanks, self._axes = query, blanks, np.roll(range(3), 2 - AXES.index(up))
        self._supports = [self._prepare(scan, scan.labels(field, blanks))[0] for scan in supports]
        self._given = None if self._supports else query.labels(field, blanks, own=True)
        self._prepared, self.usable = self._prepare(query, self._given)
        teachers = self._supports or [self._prepared]
        found = [labels.values[labels.known] for item in teachers if (labels := item.labels)]
        self.ids, self.taught = np.unique(np.concatenate(found), return_counts=True)
        self._check_classes(teachers)

    def untouched(self, target: Scan) -> np.ndarray:
        """Return labels for all points, in which those that we do not label have their final value."""
        blank = target.blank(self._blanks[0] if self._blanks else -1)
        labels, aside = np.full(len(self._query), blank), self._query.set_aside()
        if aside.any():
            labels[aside] = self._query.fields["classification"][aside]
        return labels

    def lesson(self, scales: Sequence[float] | None) -> Lesson:
        """Bring the scans to one unit, and keep the channels that all of them have. It can be called once."""
        scans = [self._prepared, *self._supports]
        factors, self.unit, notes = find_scales([(scan.name, scan.xyz, scan.units) for scan in scans], scales)
        coloured = all(scan.colour is not None for scan in scans)
        shared = [name for name in SIGNALS if all(name in scan.signals for scan in scans)]
        signals = [_normalised([scan.signals[name] for scan in scans], name) for name in shared]
        self.notes += [*notes, f"Using: {', '.join(['shape', *['colour'] * coloured, *shared])}"]
        points = [
            Points(
                torch.from_numpy(scan.xyz).mul_(torch.tensor(factor, dtype=torch.float32)),
                torch.from_numpy(scan.colour) if coloured else None,
                [torch.from_numpy(values[index]) for values in signals],
                None if scan.labels is None else torch.from_numpy(self._classes(scan.labels)),
            )
            for index, (scan, factor) in enumerate(zip(scans, factors, strict=True))
        ]
        del self._prepared, self._supports
        return Lesson(points[0], points[1:], len(self.ids))

    def fill(self, labels: np.ndarray, answer: Answer) -> np.ndarray:
        """Enter the answer and the labels that were given. Return the confidence, which is 1 for those."""
        confidence = np.zeros(len(labels), np.float32)
        labels[self.usable], confidence[self.usable] = self.ids[answer.labels.numpy()], answer.confidence.numpy()
        if self._given is not None:
            known = self._given.known & self.usable
            labels[known], confidence[known] = self._given.values[known], 1
        return confidence

    def _classes(self, labels: Labels) -> np.ndarray:
        classes = np.full(len(labels.values), -1, np.int32)
        classes[labels.known] = np.searchsorted(self.ids, labels.values[labels.known])
        return classes

    def _prepare(self, scan: Scan, labels: Labels | None) -> tuple[Prepared, np.ndarray]:
        placed, aside = np.logical_and.reduce([np.abs(axis) < NOWHERE for axis in scan.xyz.T]), scan.set_aside()
        if not (usable := placed & ~aside).any():
            raise ValueError(f"{scan.name} has no point to use: all are NaN, withheld or noise")
        rows = slice(None) if usable.all() else usable
        xyz = np.empty((np.count_nonzero(usable), 3), np.float32)
        for column, axis in zip(xyz.T, self._axes, strict=True):
            along = scan.xyz[:, axis][rows]
            column[:] = along - np.median(along)
        refuse_degrees(scan, self._axes)
        note = f"{scan.name}: {len(scan):,} points"
        for left, kind in ((~placed, "without a position"), (aside, "withheld or noise")):
            note += f", {np.count_nonzero(left):,} of them {kind}" if left.any() else ""
        note += "; it says that x and y are degrees, but they are too large for that" if scan.degrees else ""
        if labels is not None:
            labels = labels._replace(values=labels.values[rows], known=labels.known[rows])
            blanks = " and ".join(map(str, labels.unlabelled)) or "nothing"
            note += f"; {np.count_nonzero(labels.known):,} labels in {labels.field}, with {blanks} as unlabelled"
            if not labels.known.any():
                advice = "label a few points of each class, or give --support" if scan is self._query else "label some"
                raise ValueError(
                    f"{scan.name} has no labels: with {blanks} as unlabelled, {labels.field} holds none; {advice}"
                )
        self.notes.append(note)
        found = {name: values[rows] for name in SIGNALS if (values := scan.find(name)) is not None}
        signals = {name: values for name, values in found.items() if np.fmin.reduce(values) < np.fmax.reduce(values)}
        colour, units = scan.colour(), None if scan.units is None else scan.units[self._axes]
        return Prepared(scan.name, xyz, units, None if colour is None else colour[rows], signals, labels), usable

    def _check_classes(self, teachers: list[Prepared]) -> None:
        names, labels = " and ".join(item.name for item in teachers), teachers[0].labels
        assert labels is not None
        if len(self.ids) == 1:
            advice = "label some of what is not that class too"
            if self._given is not None and 1 in labels.unlabelled and self._blanks is None:
                advice += ", or give --unlabelled 0 if 1 is a class"
            raise ValueError(
                f"{names}: {labels.field} holds a single class, {self.ids[0]}, and two are needed; {advice}"
            )
        if len(self.ids) > MAX_CLASSES:
            raise ValueError(
                f"{names}: {labels.field} holds {len(self.ids):,} different values, and the limit is {MAX_CLASSES:,} "
                "classes; if it is not the labels, choose them with --label-field or --columns"
            )
        if self._given is not None and labels.known.all():
            common = self.ids[self.taught.argmax()]
            raise ValueError(
                f"every point of {names} has a label in {labels.field}, so none is left to label; "
                f"if {common} means unlabelled give --unlabelled {common}, or teach it with --support"
            )


def _as_array(source: object) -> np.ndarray:
    return source.numpy(force=True) if isinstance(source, torch.Tensor) else np.asarray(source)


def _normalised(scans: list[np.ndarray], name: str) -> list[np.ndarray]:
    """Scale a signal of each scan to SIGNAL_SPAN. Intensities share a scale unless their ranges differ widely."""
    if name != "intensity":
        return [np.nan_to_num(values.astype(np.float32), nan=1).clip(1, 4) * (SIGNAL_SPAN / 3) for values in scans]
    ranges = np.array([np.quantile(values[np.isfinite(values)], [0.01, 0.99]) for values in scans])
    widths = ranges[:, 1] - ranges[:, 0]
    if np.ptp(ranges) < 4 * widths.min():
        ranges[:] = ranges[:, 0].min(), ranges[:, 1].max()
    scaled = ((values - low) / (high - low or 1) for values, (low, high) in zip(scans, ranges, strict=True))
    return [np.nan_to_num(values.astype(np.float32), nan=0.5).clip(0, 1) * SIGNAL_SPAN for values in scaled]
