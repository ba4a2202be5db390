"""Generated scans and files, and checks on what comes back."""

import laspy
import numpy as np
import pyproj

GROUND, TREE, BUILDING = 2, 5, 6


def landscape(seed, points, density=8):
    """Return an airborne scan (points, 7) at map coordinates: hills, with a house and a tree on each 25 m plot."""
    rng = np.random.default_rng(seed)
    side = (points / density) ** 0.5
    x, y = rng.uniform(0, side, (2, points))
    plots = int(side // 25) + 1
    plot = (x // 25 * plots + y // 25).astype(int)
    width, height, radius, shift = rng.uniform((3, 4, 3, 0), (5, 9, 5, 3), (plots**2, 4)).T
    across, along = x % 25 - 6 - shift[plot], y % 25 - 7
    house = (abs(across) < width[plot]) & (abs(along) < 5)
    crown = radius[plot] ** 2 - (x % 25 - 18) ** 2 - (y % 25 - 17 - shift[plot]) ** 2
    tree = (crown > 0) & (rng.random(points) < 0.75)
    z = 4 * np.sin(x / 40 + seed) + 3 * np.cos(y / 55) + rng.normal(0, 0.03, points)
    z[house] += (height[plot] - 0.5 * abs(across))[house]
    z[tree] += 1.5 * radius[plot[tree]] + np.sqrt(crown[tree]) * rng.uniform(-0.6, 1, tree.sum())
    kind = tree + 2 * house
    colour = np.array([(105, 120, 80), (80, 110, 70), (135, 110, 95)])[kind] + rng.integers(-30, 30, (points, 1))
    xyz = [np.round(axis + origin, 2) for axis, origin in ((x, 870_000), (y, 6_617_000), (z, 180))]
    return np.column_stack([*xyz, colour, np.array([GROUND, TREE, BUILDING])[kind]])


def clicked(cloud, clicks=20):
    """Return a copy in which only a few points of each class keep their label."""
    rng, result = np.random.default_rng(0), cloud.copy()
    for label in np.unique(cloud[:, -1]):
        result[rng.permutation(np.flatnonzero(cloud[:, -1] == label))[clicks:], -1] = -1
    return result


def mean_iou(predicted, truth):
    """In percent, over the classes of `truth`, whose -1 is left out."""
    predicted, truth = predicted[truth >= 0], truth[truth >= 0]
    sides = [(predicted == label, truth == label) for label in np.unique(truth)]
    return 100 * np.mean([(found & true).sum() / (found | true).sum() for found, true in sides])


def write_las(path, cloud, *, layout=7, crs=None, **dimensions):
    header = laspy.LasHeader(version="1.4" if layout > 5 else "1.2", point_format=layout)
    header.offsets, header.scales = np.floor(cloud[:, :3].min(0)), np.full(3, 0.001)
    if crs:
        header.add_crs(pyproj.CRS(crs))
    data = laspy.LasData(header)
    data.xyz, data.classification = cloud[:, :3], cloud[:, 6].astype(np.uint8)
    data.red, data.green, data.blue = cloud[:, 3:6].T.astype(np.uint16) * 257
    for name, values in dimensions.items():
        data[name] = values
    data.write(path)
    return data


def assert_nothing_lost(before, after, labels):
    np.testing.assert_array_equal(after.xyz, before.xyz)
    np.testing.assert_array_equal(after.labels().values, labels)
    for name, values in before.fields.items():
        np.testing.assert_array_equal(after.fields.get(f"original_{name}", after.fields[name]), values)
    assert (after.crs, after.extras) == (before.crs, before.extras)
