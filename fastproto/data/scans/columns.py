"""Naming the columns of a table that has no header, where only one reading is plausible."""

from collections.abc import Sequence

import numpy as np

from fastproto.data.scans.names import AXES, CHANNELS, role, unused
from fastproto.data.scans.scan import is_whole

FEW_VALUES = 32
NORMALS = ("nx", "ny", "nz")


def fit_names(given: Sequence[str], width: int) -> list[str] | None:
    """Fit the user's names to a table. One list serves a scan with labels and a scan without."""
    names = list(given)
    unlabelled = [name for name in names if role(name) != "label"]
    for candidate in (names, unlabelled, [*unlabelled, "label"]):
        if len(candidate) == width:
            return distinct(candidate)
    return None


def distinct(names: Sequence[str]) -> list[str]:
    """Number the names that repeat, in a way that keeps their role, and name the empty ones."""
    result: list[str] = []
    for number, name in enumerate(names, start=1):
        result.append(f"{name} ({number})" if name in result else name or unused(f"column_{number}", names))
    return result


def name_columns(source: str, table: np.ndarray, given: Sequence[str] | None) -> list[str]:
    """Return a name for each column of `table` (points, columns): the given ones, or the evident ones."""
    width = table.shape[1]
    if width < 3:
        raise ValueError(f"{source} has {width} columns, but a scan needs at least x, y and z")
    if given is not None:
        if (fitted := fit_names(given, width)) is None:
            raise ValueError(f"{source} has {width} columns, but {len(given)} are named: {','.join(given)}")
        return fitted
    names = list(AXES)
    while width - len(names) >= 3:
        triple = table[:: max(1, len(table) // 100_000), len(names) : len(names) + 3]
        kind = _kind_of_triple(triple[np.isfinite(triple).all(axis=1)].astype(np.float64))
        if kind is None or kind[0] in names:
            break
        names += kind
    if len(names) == width:
        return names
    if len(names) < width - 1:
        problem = f"columns {len(names) + 1} to {width} could mean several things"
    elif not _looks_like_labels(table[:, :3], table[:, -1]):
        problem = "the last column does not look like labels"
    else:
        return [*names, "label"]
    example = ",".join([*names, "intensity", *["other"] * (width - len(names) - 1)])
    raise ValueError(f"{source}: {problem}; name all {width} with --columns, as in --columns {example}")


def _kind_of_triple(values: np.ndarray) -> tuple[str, str, str] | None:
    if not len(values):
        return CHANNELS
    if values.min() < 0:
        lengths = np.linalg.norm(values, axis=1)
        return NORMALS if np.allclose(lengths[lengths > 0], 1, atol=0.02) else None
    top = values.max(axis=0)
    # Intensity beside return numbers or classes has one wide column and a narrow one.
    lopsided = top.max() > 100 and ((top > 0) & (top < top.max() / 8) & (top < FEW_VALUES)).any()
    return None if lopsided or top.max() > 65535 else CHANNELS


def _looks_like_labels(xyz: np.ndarray, values: np.ndarray) -> bool:
    """Labels are whole numbers, and either few or mostly the same as the nearest point's, which intensity is not."""
    present = values[~np.isnan(values)]
    if not is_whole(present).all():
        return False
    if len(np.unique(present)) <= FEW_VALUES:
        return True
    import torch

    from fastproto import ops

    rows = np.flatnonzero(np.isfinite(xyz).all(axis=1))
    rows = rows[:: max(1, len(rows) // 1_000_000)]
    if len(rows) < 2:
        return False
    points = torch.from_numpy((xyz[rows].astype(np.float64) - xyz[rows[0]]).astype(np.float32))
    pairs = ops.knn(points, 2, queries=points[:: max(1, len(rows) // 2000)]).indices.numpy()
    first, second = values[rows[pairs.T]]
    return bool(np.mean((first == second) | np.isnan(first)) > 0.6)
