"""The usual way to spread labels over a scan: eigenvalue features at five scales, and scikit-learn's random forest."""

import numpy as np
from scipy.spatial import KDTree
from sklearn.ensemble import RandomForestClassifier

SCALES, NEIGHBOURS, TREES, EXAMPLES = 5, 16, 100, 2000


def at_scale(xyz, colour, cell):
    """Describe one point of each voxel by its neighbours among those points, and hand that to the whole voxel."""
    voxels = (xyz // cell).astype(np.int64)
    keys = np.ravel_multi_index(voxels.T, voxels.max(axis=0) + 1)
    _, firsts, members = np.unique(keys, return_index=True, return_inverse=True)
    points = xyz[firsts]
    neighbours = KDTree(points).query(points, min(NEIGHBOURS, len(points)), workers=-1)[1]
    around = points[neighbours]
    heights, around = around[:, :, 2] - points[:, 2:], around - around.mean(axis=1, keepdims=True)
    spread, axes = np.linalg.eigh(around.mT @ around)
    flat, wide = (spread[:, :2] / np.maximum(spread[:, 2:], 1e-12)).T
    shape = [1 - wide, wide - flat, flat, np.abs(axes[:, 2, ::2]), heights.max(axis=1), heights.min(axis=1)]
    return np.column_stack([*shape, colour[firsts][neighbours].mean(axis=1)])[members]


def describe(scan, cell):
    xyz, colour = scan[:, :3] - scan[:, :3].min(axis=0), scan[:, 3:6]
    scales = [at_scale(xyz, colour, cell * 2**level) for level in range(SCALES)]
    return np.column_stack([xyz[:, 2], xyz[:, 2].max() - xyz[:, 2], colour, *scales])


def segment(query, support, cell):
    """Scans are (points, 7) with -1 for no label. Without a support, the query's own labels teach."""
    features = describe(query, cell)
    examples, labels = (features, query[:, 6]) if support is None else (describe(support, cell), support[:, 6])
    rng = np.random.default_rng(0)
    drawn = [rng.permutation(np.flatnonzero(labels == label))[:EXAMPLES] for label in np.unique(labels[labels >= 0])]
    rows = np.concatenate(drawn)
    return RandomForestClassifier(TREES, n_jobs=-1, random_state=0).fit(examples[rows], labels[rows]).predict(features)
