"""What every format gives: coordinates, named fields, and their meaning as colour, labels and units."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, ClassVar, NamedTuple, Self

import numpy as np

from fastproto.data.scans.names import AXES, CHANNELS, plain, role, stated_unit, with_role

MAX_POINTS = 100_000_000
CRS = "coordinate system"


class Labels(NamedTuple):
    values: np.ndarray  # (points,) int64, meaningful where known
    known: np.ndarray  # (points,) bool
    field: str
    unlabelled: tuple[int, ...]  # the values that mean no label, beside NaN


class Scan(ABC):
    """A scan in memory, with all that is needed to write it back.

    Attributes:
        xyz: (points, 3) float64, in the file's own units.
        fields: every other value that a point has, by its name in the file; each is (points,).
        units: metres per unit along each axis, or None where the file does not say.
        degrees: whether the file says that x and y are angles.
        crs: the coordinate system as WKT, where there is one that can be put so.
        extras: what else the file holds, in words; only a format that `carries` it can take the scan.
    """

    carries: ClassVar[frozenset[str]] = frozenset()

    def __init__(self, name: str, columns: Mapping[str, np.ndarray]) -> None:
        axes = [with_role(columns, axis) for axis in AXES]
        for axis, found in zip(AXES, axes, strict=True):
            if len(found) != 1:
                problem = f"both {' and '.join(found)} could be {axis}" if found else f"none of them is {axis}"
                raise ValueError(f"{name} has the fields {', '.join(columns)}, and {problem}")
        names = [found[0] for found in axes]
        self.name = name
        self.xyz = np.empty((check_size(name, len(columns[names[0]])), 3))
        for axis_values, key in zip(self.xyz.T, names, strict=True):
            axis_values[:] = columns[key]
        self.fields = {key: values for key, values in columns.items() if key not in names}
        stated = [stated_unit(key) for key in names]
        self.units = None if None in stated else np.array(stated)
        self.degrees = plain(names[1]) in ("lat", "latitude")
        self.crs: str | None = None
        self.extras: set[str] = set()

    def __len__(self) -> int:
        return len(self.xyz)

    @classmethod
    @abstractmethod
    def read(cls, path: Path, columns: Sequence[str] | None) -> Self:
        """Read a file. `columns` concerns only formats whose columns may have no names."""

    @classmethod
    @abstractmethod
    def convert(cls, scan: "Scan", path: Path) -> Self:
        """Return a scan of another format in this one, to be written to `path`."""

    @abstractmethod
    def write(self, file: BinaryIO, labels: np.ndarray, confidence: np.ndarray) -> None:
        """Write the scan with an integer label and a confidence in 0..1 added to each point."""

    def named_for(self, path: Path) -> Self:
        """Return the scan, set to be written as the suffix of `path` asks."""
        return self

    def check_labels(self, ids: np.ndarray, path: Path) -> None:
        """Raise unless `write` can store these class ids."""
        check_range(ids, -(2**31), 2**31 - 1, str(path))

    def blank(self, unlabelled: int) -> int:
        """Return the value that marks an unlabelled point in this format, given the one that the user has."""
        return unlabelled

    def columns(self) -> dict[str, np.ndarray]:
        """Return the coordinates and all fields, under names without spaces."""
        named = {"_".join(name.split()): self.field(name) for name in self.fields}
        return dict(zip(AXES, self.xyz.T, strict=True)) | named

    def field(self, name: str) -> np.ndarray:
        """Return a field's numbers."""
        return self.fields[name]

    def find(self, wanted: str) -> np.ndarray | None:
        """Return the first field that has a role, such as "intensity" or "return number"."""
        found = with_role(self.fields, wanted)
        return self.field(found[0]) if found else None

    def set_aside(self) -> np.ndarray:
        """Return which points the file marks as not to be processed."""
        return np.zeros(len(self), dtype=bool)

    def colour(self) -> np.ndarray | None:
        """Return (points, 3) uint8 from 8 bits, 16 bits or floats; None if there is none, or one for all points."""
        channels = [values for values in map(self.find, CHANNELS) if values is not None]
        if len(channels) == 3:
            top = max(float(np.max(values, initial=0, where=np.isfinite(values))) for values in channels)
            colour = np.stack([_eight_bits(values, top) for values in channels], axis=1)
        elif (packed := self.find("rgb")) is not None and packed.itemsize == 4:
            bits = packed.astype(packed.dtype.newbyteorder("=")).view(np.uint32)
            colour = np.stack([(bits >> shift).astype(np.uint8) for shift in (16, 8, 0)], axis=1)
        else:
            return None
        return colour if (colour != colour[0]).any() else None

    def label_field(self, field: str | None = None) -> str | None:
        """Return the name in the file of the given field, or of the one that evidently holds labels, if any."""
        if field is None:
            found = with_role(self.fields, "label")
            if [role(name) for name in self.fields][-2:] == ["label", "confidence"]:
                return found[-1]  # as we write them
        else:
            found = [field] if field in self.fields else [name for name in self.fields if plain(name) == plain(field)]
        if len(found) > 1:
            raise ValueError(
                f"{self.name}: {' and '.join(found)} could each hold the labels; choose with --label-field"
            )
        return found[0] if found else None

    def labels(self, field: str | None = None, unlabelled: Sequence[int] | None = None, *, own: bool = False) -> Labels:
        """Return the labels in the given field, or in the evident one.

        Args:
            unlabelled: the values that mean no label, beside NaN. By default -1; LAS has its own rule.
            own: whether these are a few labels in a scan that is to be completed.
        """
        if (name := self.label_field(field)) is None:
            wanted = "no labels" if field is None else f"no field {field}"
            fields = f"its fields are {', '.join(self.fields)}" if self.fields else "it holds only coordinates"
            advice = "; give a labelled scan with --support" if own and field is None else ""
            choice = ", and --label-field chooses one" if self.fields and field is None else ""
            raise ValueError(f"{self.name} has {wanted} ({fields}{choice}){advice}")
        values = self.field(name)
        present = ~np.isnan(values)
        if (wrong := np.flatnonzero(present & ~is_whole(values))).size:
            raise ValueError(
                f"{self.name}: labels must be whole numbers, but {name} is {values[wrong[0]]} at point {wrong[0] + 1}"
            )
        ids = np.where(present, values, 0).astype(np.int64)
        blanks = self._unlabelled(name, unlabelled, own)
        return Labels(ids, present & ~np.isin(ids, blanks) & ~self.set_aside(), name, blanks)

    def _unlabelled(self, field: str, given: Sequence[int] | None, own: bool) -> tuple[int, ...]:
        return (-1,) if given is None else tuple(given)


def check_size(name: object, points: int) -> int:
    """Return the number of points, if it is one that we take."""
    if points <= 0:
        raise ValueError(f"{name} has no points")
    if points > MAX_POINTS:
        raise ValueError(f"{name} has {points:,} points, and the limit is {MAX_POINTS:,}; split it into parts")
    return points


def check_range(ids: np.ndarray, low: int, high: int, holder: str, advice: str = "renumber the classes") -> None:
    """Raise unless all class ids lie in low..high."""
    if (outside := ids[(ids < low) | (ids > high)]).size:
        raise ValueError(f"{holder} cannot hold the label {outside[0]}, only {low} to {high}; {advice}")


def is_whole(values: np.ndarray) -> np.ndarray:
    """Return which values are whole numbers that int64 holds."""
    if values.dtype.kind in "bi":
        return np.ones(values.shape, dtype=bool)
    return (np.abs(values) < np.float64(2**63)) & (values == np.round(values))


def _eight_bits(values: np.ndarray, top: float) -> np.ndarray:
    """Scale a colour channel by the largest value of all three. Floats may overshoot 1 a little."""
    scaled = np.nan_to_num(values.astype(np.float32), posinf=0)
    if top > 256:
        scaled //= 256
    elif top < 2 and values.dtype.kind == "f":
        scaled *= 255
    return scaled.round().clip(0, 255).astype(np.uint8)
