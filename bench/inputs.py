"""Inputs shaped like real ones, made from generated rooms, so that the benchmarks need no data."""

from functools import cache

import numpy as np
import torch

from fastproto.data.protocols import make_cloud
from fastproto.data.rooms import generate_room


@cache
def _rooms(count):
    """Return rooms side by side, shuffled: (points, 7)."""
    rooms, points = [], 0
    while points < count:
        rooms.append(generate_room(len(rooms)) + np.eye(7)[0] * 10 * len(rooms))
        points += len(rooms[-1])
    return np.random.default_rng(0).permutation(np.concatenate(rooms))[:count]


def surface_points(count):
    """Return points (count, 3) on walls and furniture."""
    return torch.tensor(_rooms(count)[:, :3], dtype=torch.float32)


def block_clouds(count, points):
    """Return clouds of 1 m columns along a room's wall, with the lowest 30 % of the points as foreground."""
    room, rng, clouds = generate_room(0, density=points), np.random.default_rng(0), []
    x, y = (room[:, :2] - room[:, :2].min(0)).T
    for index in range(count):
        cloud = make_cloud(rng.choice(room[(abs(x - 0.5 - 0.6 * index) < 0.5) & (y < 1)], points, replace=False))
        heights = cloud.points[:, 2]
        clouds.append(cloud._replace(labels=(heights < np.quantile(heights, 0.3)).astype(np.int64)))
    return clouds


def features(count, dim=192, seed=0):
    """Return features like an encoder's, a smooth function of position and colour, and labels with 30 % foreground."""
    rows = torch.tensor(_rooms(count)[:, :6], dtype=torch.float32)
    rows = (rows - rows.mean(0)) / rows.std(0)
    rng = np.random.default_rng(seed)
    labels = (rows[:, 2] > rows[:, 2].quantile(0.7)).long()
    for width in (64, dim):
        weight = torch.tensor(rng.normal(size=(rows.shape[1], width)), dtype=torch.float32)
        rows = torch.nn.functional.leaky_relu(rows @ weight / len(weight) ** 0.5 + 0.5, 0.2)
    return rows, labels


def differentiated(function, *leaves):
    """Return a call that runs `function` and the backward pass of its result's sum."""
    for leaf in leaves:
        leaf.requires_grad_()
    return lambda: torch.autograd.grad(function().sum(), leaves)
