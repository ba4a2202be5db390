"""Generated furnished rooms with S3DIS's classes, for the demo and for tests."""

from itertools import pairwise

import numpy as np
from numpy.random import Generator

from fastproto.data import furniture
from fastproto.data.datasets import S3DIS
from fastproto.data.furniture import Solid, around, pick
from fastproto.data.protocols import Stream, generator

FLOORS = [*furniture.WOOD[:3], (120, 124, 130), (96, 108, 124), (168, 160, 146)]
LIGHT = np.array([0.35, 0.25, 0.9])
CORNER = 0.45  # metres of wall kept free at each end


def generate_room(seed: int, density: float = 1200) -> np.ndarray:
    """Return a room (points, 7): x y z in metres, r g b in 0..255, class id. `density` is points per square metre."""
    # The layout has its own random numbers, so a seed gives the same room at every density.
    rng, scanner = generator(seed, Stream.ROOM, 0), generator(seed, Stream.ROOM, 1)
    width, depth, height = rng.uniform((4.6, 4.3, 2.6), (6.0, 5.0, 3.1))
    paint = pick(rng, furniture.PAINT)

    parts = [_scan(_floor_and_ceiling(rng, width, depth, height, paint), scanner, density)]
    corners = [(0, 0), (width, 0), (width, depth), (0, depth)]
    for side, pieces in enumerate(_wall_pieces(rng, height, paint)):
        wall = _scan_wall(pieces, (width, depth)[side % 2], height, paint, rng, scanner, density)
        parts.append(_placed(wall, corners[side], side * np.pi / 2))
    centre = np.array([width, depth]) / 2 + rng.uniform(-0.15, 0.15, 2)
    parts.append(_placed(_scan_seating(rng, scanner, density), centre, rng.uniform(-0.25, 0.25)))

    room = np.concatenate(parts)
    waves = np.sin(room[:, :3] @ rng.normal(0, 1.2, (3, 3)) + rng.uniform(0, 2 * np.pi, 3))
    lighting = rng.uniform(0.88, 1.04) + 0.035 * waves.sum(axis=1, keepdims=True)
    grain = scanner.normal(0, 4, (len(room), 1))
    room[:, 3:6] = (room[:, 3:6] * lighting * rng.uniform(0.97, 1.03, 3) + grain).clip(0, 255).round()
    room[:, :3] += scanner.normal(0, 0.003, (len(room), 3))
    return room


def _floor_and_ceiling(rng: Generator, width: float, depth: float, height: float, paint: np.ndarray) -> list[Solid]:
    floor, edges = pick(rng, FLOORS), np.linspace(0, depth, rng.integers(9, 24))
    solids = [Solid("floor", floor * rng.uniform(0.94, 1.06), (0, width), y, (0, 0)) for y in pairwise(edges)]
    solids.append(Solid("ceiling", pick(rng, furniture.PAINT[-1:]), (0, width), (0, depth), (height, height)))
    size, drop = rng.uniform(0.2, 0.38, 2)
    for x in width * (np.array([0.27, 0.73]) + rng.uniform(-0.06, 0.06)):
        solids.append(Solid("beam", paint * 0.96, around(x, size), (0, depth), (height - drop, height)))
    for y in (0.3 * depth, 0.7 * depth):
        lamp = around(width / 2, 0.7), around(y, 0.2), (height - 0.06, height)
        solids.append(Solid("clutter", np.array([255, 252, 232]), *lamp))
    return solids


def _wall_pieces(rng: Generator, height: float, paint: np.ndarray) -> list[list[list[Solid]]]:
    """Return the pieces of each of four walls. The first two of a wall always fit, so every class occurs."""
    width, depth = rng.uniform((0.35, 0.25), (0.55, 0.45))
    column = [Solid("column", paint * 0.96, around(0, width), (0, depth), (0, height))]
    walls = [
        [furniture.door(rng), furniture.board(rng), column],
        [furniture.sofa(rng), column, furniture.plant(rng)],
        [furniture.window(rng), furniture.bookcase(rng), furniture.plant(rng)],
        [furniture.bookcase(rng), (furniture.board, furniture.window)[rng.integers(2)](rng), column],
    ]
    return [walls[index] for index in rng.permutation(4)]


def _scan_wall(
    pieces: list[list[Solid]],
    length: float,
    height: float,
    paint: np.ndarray,
    rng: Generator,
    scanner: Generator,
    density: float,
) -> np.ndarray:
    """Scan a wall that runs along x, with as many of the pieces against it as fit."""
    widths = np.array([np.ptp([solid.x for solid in piece]) for piece in pieces])
    count = max(2, int((widths.cumsum() < length - 2 * CORNER).sum()))
    gaps = rng.dirichlet(np.full(count + 1, 3)) * (length - 2 * CORNER - widths[:count].sum())
    wall = _scan([Solid("wall", paint, (0, length), (0, 0), (0, height))], scanner, density)
    parts, left = [], CORNER
    for index, gap in zip(rng.permutation(count), gaps, strict=False):
        centre = left + gap + widths[index] / 2
        left = centre + widths[index] / 2
        points = _scan(pieces[index], scanner, density)
        parts.append(_placed(points[points[:, 1] > 0.001], (centre, 0), 0))
        for solid in pieces[index]:
            if solid.y[0] == 0:
                x, z = wall[:, 0] - centre, wall[:, 2]
                wall = wall[(x < solid.x[0]) | (x > solid.x[1]) | (z < solid.z[0]) | (z > solid.z[1])]
    return np.concatenate([wall, *parts])


def _scan_seating(rng: Generator, scanner: Generator, density: float) -> np.ndarray:
    """Scan a table centred on the origin, with chairs along both sides."""
    width, depth = rng.uniform((1.4, 0.75), (2.2, 1.0))
    parts = [_placed(_scan(furniture.table(rng, width, depth), scanner, density), (0, -depth / 2), 0)]
    colour = pick(rng, furniture.FABRIC)
    for side in (0, np.pi):
        for x in np.linspace(0.35 - width / 2, width / 2 - 0.35, int(width / 0.65)):
            chair = _scan(furniture.chair(rng, colour), scanner, density)
            chair = _placed(chair, (x, -depth / 2 - rng.uniform(0.35, 0.6)), rng.normal(0, 0.18))
            parts.append(_placed(chair, (0, 0), side))
    return np.concatenate(parts)


def _placed(points: np.ndarray, position: tuple[float, float] | np.ndarray, angle: float) -> np.ndarray:
    """Turn points about z and then move them, in place."""
    cos, sin = np.cos(angle), np.sin(angle)
    points[:, :2] = points[:, :2] @ np.array([[cos, sin], [-sin, cos]]) + position
    return points


def _scan(solids: list[Solid], rng: Generator, density: float) -> np.ndarray:
    """Return shaded points (points, 7) on the solids' surfaces."""
    parts = []
    for solid in solids:
        low, high = np.transpose([solid.x, solid.y, solid.z])
        size = high - low
        faces = np.roll(size, 1) * np.roll(size, 2)  # the area of the face across each axis
        area = faces.sum() * (2 if size.all() else 1) * (1 if solid.shape == "box" else 0.6)
        unit, normals = _unit_surface(solid.shape, faces, rng.poisson(area * density), rng)
        shade = 0.8 + 0.22 * np.abs(normals @ LIGHT)
        label = np.full(len(unit), S3DIS.class_names.index(solid.name))
        points = np.column_stack([low + (unit + 1) / 2 * size, shade[:, None] * solid.colour, label])
        parts.append(points if solid.name == "floor" else points[points[:, 2] > 0])  # no hidden undersides
    return np.concatenate(parts)


def _unit_surface(shape: str, faces: np.ndarray, count: int, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return points and normals on the shape that fills [-1, 1]^3."""
    if shape == "box":
        normals = np.eye(3)[rng.choice(3, count, p=faces / faces.sum())]
        points = rng.uniform(-1, 1, (count, 3))
        return np.where(normals > 0, np.sign(points), points), normals
    normals = rng.normal(size=(count, 3)) * (1, 1, shape == "ellipsoid")
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    if shape == "ellipsoid":
        return normals, normals
    return np.column_stack([normals[:, :2], rng.uniform(-1, 1, count)]), normals
