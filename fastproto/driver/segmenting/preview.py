"""A picture of a labelled scan."""

from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from fastproto.driver.figures import SHADE, draw_cloud
from fastproto.driver.files import atomic_write
from fastproto.driver.segmenting.lesson import Points

POINTS = 200_000
LEGEND = 40  # classes: the most common


def class_colours(count: int) -> np.ndarray:
    """Return (count, 3): the strong colours of a palette, then its pale ones, then those of two more."""
    first = np.r_[0:20:2, 1:20:2]
    palettes = [colormaps["tab20"](first), *(colormaps[name](np.arange(20)) for name in ("tab20b", "tab20c"))]
    return np.resize(np.concatenate(palettes)[:, :3], (count, 3))


def visible(xyz: np.ndarray) -> np.ndarray:
    """Return which points to draw: no far strays, and where the scan has a roof, neither that nor the near walls."""
    low, high = np.quantile(xyz, [0.002, 0.998], axis=0)
    place = (xyz - low) / np.maximum(high - low, 1e-30)
    kept = (np.abs(place - 0.5) < 0.75).all(axis=1)
    column = place[:, :2].clip(0, 0.999) // (1 / 12) @ (12, 1)
    floor, roof = set(column[place[:, 2] < 0.15]), set(column[place[:, 2] > 0.75])
    if len(floor & roof) > 0.7 * len(floor | roof):
        near = np.minimum(*((xyz - low)[:, :2].T)) < 0.06 * (high - low)[2]
        opened = kept & (place[:, 2] < 0.78) & ~near
        return opened if opened.sum() > 0.2 * len(xyz) else kept
    return kept


def write_preview(path: Path, points: Points, labels: np.ndarray, titles: list[str]) -> None:
    """Draw the scan in its own colours or by height, and beside it by label, which counts from 0."""
    rows = np.random.default_rng(0).choice(len(labels), min(len(labels), POINTS), replace=False)
    rows = rows[visible(points.xyz.numpy()[rows])]
    xyz, palette = points.xyz.numpy()[rows], class_colours(len(titles))
    if points.colour is None:
        own = colormaps["cividis"](xyz[:, 2].argsort().argsort() / len(xyz))
    else:
        own = SHADE * points.colour.numpy()[rows] / 255
    figure = Figure(figsize=(14, 5), layout="constrained")
    views = {"scan": own, "labels": palette[labels[rows]]}
    for axes, (title, colours) in zip(figure.subplots(1, 2), views.items(), strict=True):
        draw_cloud(axes, xyz, colours, size=min(40, 700_000 / len(xyz)))
        axes.set_title(title)
    counts = np.bincount(labels, minlength=len(titles))
    listed = np.sort(np.argsort(-counts, kind="stable")[:LEGEND])
    entries = [Patch(color=palette[index], label=titles[index].replace("$", r"\$")) for index in listed]
    figure.legend(handles=entries, frameon=False, loc="outside right center", ncols=1 + (len(entries) > 20))
    with atomic_write(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=100)
