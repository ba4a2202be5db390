"""Each op beside plain PyTorch, forward and backward, at small, large and awkward sizes."""

import pytest
import torch

from bench import plain
from bench.inputs import differentiated, features, surface_points
from fastproto import ops

pytestmark = pytest.mark.usefixtures("device")
each_size = pytest.mark.parametrize(("points", "dim"), [(1280, 192), (20480, 192), (7001, 100), (204800, 192)])
each_pass = pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])


def passes(backward, leaves, *functions):
    return [differentiated(function, *leaves) if backward else function for function in functions]


@pytest.mark.parametrize(("points", "count"), [(2048, 512), (20480, 5120)])
def test_sampling_in_space(compare, points, count):
    cloud = surface_points(points)
    compare(lambda: ops.farthest_point_sample(cloud, count), plain=lambda: plain.farthest_point_sample(cloud, count))


@each_size
def test_sampling_features(compare, points, dim):
    rows, _ = features(points, dim)
    compare(
        lambda: ops.farthest_point_sample(rows, 100), target=2, plain=lambda: plain.farthest_point_sample(rows, 100)
    )


def test_sampling_noise(compare):
    rows = torch.randn(20480, 192)
    compare(
        lambda: ops.farthest_point_sample(rows, 100), target=2, plain=lambda: plain.farthest_point_sample(rows, 100)
    )


@each_size
@each_pass
def test_moments(compare, points, dim, backward):
    rows, labels = features(points, dim)
    ours, peer = passes(
        backward, [rows], lambda: ops.class_moments(rows, labels, 2)[1], lambda: plain.class_moments(rows, labels, 2)[1]
    )
    compare(ours, target=2, plain=peer)


@pytest.mark.parametrize(("batch", "dim"), [(2, 192), (10, 192), (2, 288), (64, 40)])
@each_pass
def test_roots(compare, batch, dim, backward):
    matrices = torch.stack([features(1000, dim, seed)[0].T.cov() for seed in range(batch)])
    ours, peer = passes(
        backward, [matrices], lambda: ops.matrix_roots(matrices)[1], lambda: plain.matrix_roots(matrices)[1]
    )
    compare(ours, target=1, plain=peer)


@each_size
@each_pass
def test_attention(compare, points, dim, backward):
    rows, labels = features(points, dim)
    mean, covariance, _ = ops.class_moments(rows, labels, 2)
    inputs = 0.1 * torch.randn(2, 100, dim), rows, labels, mean, ops.matrix_roots(covariance).inverse_root
    ours, peer = passes(
        backward,
        inputs[:1],
        lambda: ops.whitened_attention(*inputs),
        lambda: plain.whitened_attention(*inputs, dim**-0.5),
    )
    compare(ours, target=2, plain=peer)


@each_size
@each_pass
def test_min_distance(compare, points, dim, backward):
    rows, _ = features(points, dim)
    prototypes = rows[:200].view(2, 100, dim) + 0.1
    ours, peer = passes(
        backward,
        [prototypes],
        lambda: ops.min_distance(rows, prototypes)[0],
        lambda: plain.min_distance(rows, prototypes)[0],
    )
    compare(ours, target=3 if backward else 1.7, plain=peer)


@each_size
@each_pass
def test_two_way_distance(compare, points, dim, backward):
    rows, labels = features(points, dim)
    prototypes = rows[:200].view(2, 100, dim) + 0.1
    ours, peer = passes(
        backward,
        [prototypes],
        lambda: sum(part.sum() for part in ops.two_way_distance(rows, labels, prototypes)[::2]),
        lambda: sum(part.sum() for pair in plain.two_way_distance(rows, labels, prototypes) for part in pair),
    )
    compare(ours, plain=peer)


@pytest.mark.parametrize(
    ("points", "dim", "k"), [(2048, 9, 20), (2048, 64, 20), (2248, 192, 201), (4396, 192, 201), (9001, 100, 16)]
)
@each_pass
def test_knn_features(compare, points, dim, k, backward):
    rows, _ = features(points, dim)
    ours, peer = passes(backward, [rows], lambda: ops.knn(rows, k)[0], lambda: plain.knn(rows, k)[0])
    compare(ours, target=3, plain=peer)


@pytest.mark.parametrize("points", [2048, 20480])
@each_pass
def test_edge_conv(compare, points, backward):
    terms, weight = torch.randn(2, points, 64), torch.randn(64, 64) / 8
    neighbours = ops.knn(surface_points(points), 20).indices
    ours, peer = passes(
        backward,
        [terms, weight],
        lambda: ops.edge_conv(*terms, neighbours, weight),
        lambda: plain.edge_values(*terms, neighbours, weight).max(1).values,
    )
    compare(ours, plain=peer)


@pytest.mark.parametrize("points", [2248, 4396])
@each_pass
def test_propagation(compare, points, backward):
    rows, labels = features(points)
    distances, neighbours = (part[:, 1:].contiguous() for part in ops.knn(rows, 201))
    weights = torch.exp(-0.5 * (distances / distances.mean()).square())
    seeds = torch.nn.functional.one_hot(labels).float() * (torch.arange(points) < 200)[:, None]
    ours, peer = passes(
        backward,
        [weights],
        lambda: ops.propagate_labels(neighbours, weights, seeds)[0],
        lambda: plain.propagate_labels(neighbours, weights, seeds),
    )
    compare(ours, plain=peer)
