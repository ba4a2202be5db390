import pytest
import torch

from fastproto.method import Clouds
from fastproto.mpti import AttMPTI, ConvergenceError, seed_count
from fastproto.prototypes import unpack
from tests.episodes import assert_same_values_and_gradients, literal_farthest, random_episode


def literal_clusters(rows, budget):
    if len(rows) <= budget:
        return rows
    seeds = rows[sorted(set(literal_farthest(rows, seed_count(len(rows), budget))))]
    nearest = (rows[:, None] - seeds).square().sum(2).argmin(1)
    return torch.stack([rows[nearest == seed].mean(0) for seed in range(len(seeds))])


def literal_propagation(sets, query, neighbours, sigma):
    nodes = torch.cat([*sets, query])
    squares = (nodes[:, None] - nodes).square().sum(2)
    listed = torch.zeros_like(squares).scatter(1, squares.argsort(dim=1, stable=True)[:, 1 : neighbours + 1], 1)
    weights, identity = listed * torch.exp(-squares / (2 * sigma**2)), torch.eye(len(nodes), dtype=nodes.dtype)
    affinity = (weights + weights.T) * (1 - identity)
    scales = (affinity.sum(1) + 2.22e-16).rsqrt()
    seeds = torch.cat([torch.block_diag(*(rows.new_ones(len(rows), 1) for rows in sets)), 0 * query[:, : len(sets)]])
    return (torch.linalg.inv(identity - 0.99 * scales[:, None] * affinity * scales) @ seeds)[-len(query) :]


@pytest.mark.parametrize("twins", [False, True])
@pytest.mark.parametrize(("budget", "neighbours", "sigma"), [(7, 10, 1.0), (40, 25, 0.6), (7, 200, 5.0)])
def test_logits_equal_the_dense_form(budget, neighbours, sigma, twins):
    support, query = random_episode()
    points = torch.cat([query.features, query.features[:9]]) if twins else query.features
    sets = [literal_clusters(support.features[support.labels == label], budget) for label in range(3)]
    method = AttMPTI(budget, neighbours, sigma, tolerance=1e-13)
    torch.testing.assert_close(unpack(method.prototypes(support)), sets)
    literal = literal_propagation(sets, points, neighbours, sigma)
    assert_same_values_and_gradients(method(support, points), literal, [support.features, query.features], 1e-8)


@pytest.mark.parametrize(("budget", "first", "total"), [(100, [149, 163, 170], 113), (150, [299, 557, 585], 13)])
def test_the_seed_count_is_one_over_where_the_release_is(budget, first, total):
    counts = {size: seed_count(size, budget) for size in range(budget + 1, 2049)}
    over = [size for size, count in counts.items() if count != budget]
    assert (over[:3], len(over), set(counts.values())) == (first, total, {budget, budget + 1})


def test_repeated_points_give_each_prototype_once():
    distinct = torch.randn(3, 5, generator=torch.Generator().manual_seed(0))
    support = Clouds(distinct.repeat(20, 1), torch.ones(60, dtype=torch.int64), torch.tensor([0, 60]), 1)
    torch.testing.assert_close(unpack(AttMPTI(10).prototypes(support)), [distinct[:0], distinct])


def test_a_solve_that_does_not_converge_raises():
    support, query = random_episode()
    with pytest.raises(ConvergenceError, match=r"residual of .* tolerance of 1e-07"):
        AttMPTI(max_iterations=2)(support, query.features)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("budget", [5, 100])
@pytest.mark.parametrize("side", [0, 1])
def test_features_that_are_not_finite_raise(side, budget, value):
    support, query = episode = random_episode(dtype=torch.float32)
    episode[side].features.data[(episode[side].labels == 1).nonzero()[3], 2] = value
    with pytest.raises(ConvergenceError, match="not finite"):
        AttMPTI(budget)(support, query.features)
