"""Pictures of clouds and episodes."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure

from fastproto.data.episodes import Episode
from fastproto.data.protocols import Cloud
from fastproto.driver.files import atomic_write

BACKGROUND, FOREGROUND = "#c4c9d0", "#e4572e"
ELEVATION = 0.45
SHADE = 0.88  # keeps white surfaces visible on white


def draw_cloud(axes: Axes, xyz: np.ndarray, colours: np.ndarray, *, size: float, azimuth: float = 0.6) -> None:
    """Draw points in parallel projection, the nearest last."""
    across = xyz[:, 0] * np.cos(azimuth) - xyz[:, 1] * np.sin(azimuth)
    away = xyz[:, 0] * np.sin(azimuth) + xyz[:, 1] * np.cos(azimuth)
    up = xyz[:, 2] * np.cos(ELEVATION) + away * np.sin(ELEVATION)
    order = np.argsort(xyz[:, 2] * np.sin(ELEVATION) - away * np.cos(ELEVATION))
    axes.scatter(across[order], up[order], c=colours[order], s=size, linewidths=0)
    axes.set_aspect("equal")
    axes.set_axis_off()


def draw_room(axes: Axes, room: np.ndarray) -> None:
    """Draw a room (points, 7) with its top and its two near walls cut away."""
    xyz = room[:, :3] - room[:, :3].min(axis=0)
    kept = np.flatnonzero((xyz[:, :2].min(axis=1) > 0.5) & (xyz[:, 2] < 2.3))
    draw_cloud(axes, xyz[kept], room[kept, 3:6] / 255, size=4)


def write_picture(
    path: Path, title: str, rooms: Sequence[np.ndarray], examples: Sequence[tuple[str, Episode, np.ndarray]]
) -> None:
    """Draw rooms, and beside them 1-way 1-shot episodes, each given with its class name and its prediction."""
    rows = (len(examples) + 1) // 2
    figure = Figure(figsize=(17, 2.9 * rows + 0.5), layout="constrained")
    figure.suptitle(title, fontsize=14)
    left, right = figure.subfigures(1, 2, width_ratios=(1, 3), squeeze=False).flat
    for axes, room in zip(left.subplots(len(rooms), squeeze=False).flat, rooms, strict=True):
        draw_room(axes, room)
    panels = right.subfigures(rows, 2, wspace=0.06, squeeze=False).flat
    for panel, (name, episode, predicted) in zip(panels, examples, strict=False):
        panel.suptitle(name, fontweight="bold")
        support, query = episode.support[0], episode.query[0]
        views = {
            "support": (support, None),
            "its labels": (support, support.labels),
            "query": (query, None),
            "prediction": (query, predicted[0]),
            "truth": (query, query.labels),
        }
        for axes, (caption, (cloud, labels)) in zip(panel.subplots(1, len(views)), views.items(), strict=True):
            colours = (
                SHADE * cloud.points[:, 3:6] if labels is None else to_rgba_array([BACKGROUND, FOREGROUND])[labels]
            )
            draw_cloud(axes, cloud.points[:, :3], colours, size=12_000 / len(colours), azimuth=_open_side(cloud))
            axes.set_title(caption, fontsize=10)
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=100)


def _open_side(cloud: Cloud) -> float:
    """Return an azimuth that looks at a block's walls from inside the room."""
    x, y = cloud.points[:, 6:8].mean(axis=0) - 0.5
    return float(np.pi / 2 * np.round(np.arctan2(x, y) / (np.pi / 2)) + 0.6)
