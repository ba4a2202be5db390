"""Furniture as lists of simple solids, in random sizes and colours.

Each piece stands on z = 0, is centred on x = 0, has its back at y = 0 and faces +y. Lengths are metres.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

Span = tuple[float, float]

WOOD = [(176, 132, 88), (132, 92, 60), (204, 170, 122), (96, 66, 48), (214, 206, 192)]
FABRIC = [(52, 84, 132), (150, 52, 48), (58, 60, 66), (70, 118, 96), (196, 142, 56), (112, 84, 128), (130, 134, 140)]
PAINT = [(226, 222, 210), (208, 216, 220), (222, 210, 188), (200, 212, 196), (232, 230, 226)]
METAL = [(62, 64, 68), (150, 154, 160), (36, 36, 40)]
BRIGHT = [*FABRIC, (214, 84, 60), (232, 200, 92), (72, 150, 190), (236, 232, 220)]


class Solid(NamedTuple):
    """A box, or the upright cylinder or the ellipsoid that fills it."""

    name: str  # its S3DIS class
    colour: np.ndarray  # (3,) 0..255
    x: Span
    y: Span
    z: Span
    shape: str = "box"


def pick(rng: Generator, palette: list[tuple[int, int, int]]) -> np.ndarray:
    return palette[rng.integers(len(palette))] + rng.normal(0, 4, 3) + rng.normal(0, 6)


def around(centre: float, size: float) -> Span:
    return centre - size / 2, centre + size / 2


def legs(name: str, colour: np.ndarray, width: float, depth: float, height: float, size: float) -> list[Solid]:
    corners = [(x, y) for x in (size - width / 2, width / 2 - size) for y in (size, depth - size)]
    return [Solid(name, colour, around(x, size), around(y, size), (0, height)) for x, y in corners]


def chair(rng: Generator, colour: np.ndarray) -> list[Solid]:
    width, seat, top = rng.uniform((0.42, 0.42, 0.82), (0.5, 0.48, 1.05))
    x, frame = around(0, width), pick(rng, METAL)
    solids = [
        Solid("chair", colour, x, (0, width), (seat - 0.06, seat)),
        Solid("chair", colour, x, (0, 0.05), (seat + rng.uniform(0, 0.15), top)),
        Solid("chair", frame, around(0, 0.08), (0, 0.03), (seat, seat + 0.15)),
    ]
    if rng.random() < 0.5:
        return solids + legs("chair", frame, width, width, seat - 0.06, 0.035)
    return [
        *solids,
        Solid("chair", frame, around(0, 0.06), around(width / 2, 0.06), (0.07, seat - 0.06), "cylinder"),
        Solid("chair", frame, x, around(width / 2, 0.05), (0.03, 0.07)),
        Solid("chair", frame, around(0, 0.05), (0, width), (0.03, 0.07)),
        *(Solid("chair", frame, around(side, 0.05), (0.03, 0.33), around(seat + 0.2, 0.03)) for side in x),
    ]


def table(rng: Generator, width: float, depth: float) -> list[Solid]:
    height, wood = rng.uniform(0.71, 0.78), pick(rng, WOOD)
    solids = [Solid("table", wood, around(0, width), (0, depth), (height - 0.04, height))]
    solids += legs("table", pick(rng, METAL) if rng.random() < 0.5 else wood, width, depth, height - 0.04, 0.06)
    for x in np.linspace(0.3 - width / 2, width / 2 - 0.3, 3)[rng.random(3) < 0.6]:
        y = rng.uniform(0.2, depth - 0.2)
        if rng.random() < 0.35:
            dark = pick(rng, METAL[::2])
            solids.append(Solid("clutter", dark, around(x, 0.48), around(y, 0.03), (height + 0.1, height + 0.4)))
            solids.append(Solid("clutter", dark, around(x, 0.08), around(y, 0.08), (height, height + 0.1), "cylinder"))
        else:
            pile = (height, height + rng.uniform(0.02, 0.12))
            solids.append(Solid("clutter", pick(rng, BRIGHT), around(x, 0.22), around(y, 0.28), pile))
    return solids


def sofa(rng: Generator) -> list[Solid]:
    width, depth, top = rng.uniform((1.4, 0.75, 0.75), (2.0, 0.9, 0.92))
    colour, seats = pick(rng, FABRIC), np.linspace(0.18 - width / 2, width / 2 - 0.18, rng.integers(3, 5))
    solids = [
        Solid("sofa", colour, around(0, width), (0, 0.2), (0, top)),
        *(Solid("sofa", colour, around(x, 0.18), (0.2, depth), (0, 0.6)) for x in (seats[0] - 0.09, seats[-1] + 0.09)),
    ]
    for left, right in pairwise(seats):
        solids.append(Solid("sofa", colour * 1.12, (left + 0.01, right - 0.01), (0.2, depth), (0, 0.43)))
        solids.append(Solid("sofa", colour * 1.2, (left, right), (0.15, 0.4), (0.42, top), "ellipsoid"))
    return solids


def bookcase(rng: Generator) -> list[Solid]:
    width, depth, height = rng.uniform((0.8, 0.3, 1.2), (1.4, 0.4, 2.1))
    wood, x = pick(rng, WOOD), around(0, width)
    shelves = np.linspace(0.05, height, round(height / 0.38) + 1)
    solids = [Solid("bookcase", wood * 0.7, x, (0, 0.02), (0, height))]
    solids += [Solid("bookcase", wood, around(side, 0.03), (0, depth), (0, height)) for side in x]
    solids += [Solid("bookcase", wood, x, (0, depth), (z - 0.03, z)) for z in shelves]
    for z in shelves[:-1]:
        for left, right in pairwise(np.linspace(x[0] + 0.02, x[1] - 0.02, round(width / 0.11))):
            if rng.random() < 0.75:
                spines = (z, z + rng.uniform(0.18, 0.3))
                solids.append(Solid("bookcase", pick(rng, BRIGHT), (left, right), (depth - 0.05, depth - 0.03), spines))
    return solids


def framed(name: str, panel: np.ndarray, frame: np.ndarray, width: float, z: Span, bars: int = 2) -> list[Solid]:
    """A flat panel on a wall, with `bars` uprights and a rail above and below."""
    x = around(0, width)
    return [
        Solid(name, panel, x, (0, 0.02), z),
        *(Solid(name, frame, around(bar, 0.05), (0, 0.05), z) for bar in np.linspace(*x, bars)),
        *(Solid(name, frame, x, (0, 0.05), around(rail, 0.05)) for rail in z),
    ]


def board(rng: Generator) -> list[Solid]:
    width, low, high = rng.uniform((1.1, 0.85, 1.9), (1.9, 1.05, 2.15))
    surface = pick(rng, [(244, 246, 248), (244, 246, 248), (48, 84, 66)])
    tray = Solid("board", pick(rng, METAL), around(0, width), (0, 0.09), around(low, 0.02))
    return [*framed("board", surface, pick(rng, METAL[1:2]), width, (low, high)), tray]


def window(rng: Generator) -> list[Solid]:
    width, low, high = rng.uniform((1.0, 0.8, 2.0), (1.7, 1.1, 2.3))
    frame = pick(rng, PAINT)
    sill = Solid("window", frame, around(0, width + 0.1), (0, 0.14), around(low, 0.04))
    return [*framed("window", pick(rng, [(150, 196, 228), (176, 206, 222)]), frame, width, (low, high), 3), sill]


def door(rng: Generator) -> list[Solid]:
    width, height = rng.uniform((0.85, 2.0), (1.0, 2.15))
    wood = pick(rng, WOOD[:4])
    handle = Solid("door", pick(rng, METAL), around(width / 2 - 0.15, 0.14), (0.02, 0.08), around(1.02, 0.04))
    return [*framed("door", wood, wood * 0.75, width, (0, height)), handle]


def plant(rng: Generator) -> list[Solid]:
    top = rng.uniform(0.8, 1.3)
    solids = [Solid("clutter", pick(rng, WOOD), around(0, 0.28), around(0.3, 0.28), (0, 0.35), "cylinder")]
    for x, y, z, size in rng.uniform((-0.12, 0.18, 0.45, 0.16), (0.12, 0.42, top, 0.32), (8, 4)):
        leaves = pick(rng, [(64, 124, 62), (92, 148, 70)])
        solids.append(Solid("clutter", leaves, around(x, size), around(y, size), around(z, size), "ellipsoid"))
    return solids
