"""The paths that the GPU kernels take only at sizes, or with input, that the ops' own tests do not reach."""

import pytest
import torch

from fastproto import ops
from tests.numerics import anisotropic, assert_like_float64, error, exact_distances

pytestmark = [pytest.mark.parametrize("backend", ["gpu"], indirect=True), pytest.mark.usefixtures("device")]


@pytest.mark.parametrize("limit", [0, 2**27], ids=["sorted", "counted"])
def test_grouping_is_a_stable_sort(limit, monkeypatch):
    from fastproto._kernels import grouping

    monkeypatch.setattr(grouping, "COUNTING_LIMIT", limit)
    keys = torch.tensor([-1, 0, 2, 3])[torch.randint(4, (5000,))]
    order, starts = grouping.group(keys, 5)
    assert order.tolist() == keys.argsort(stable=True).tolist()
    assert starts.tolist() == torch.bincount(keys + 1, minlength=6).cumsum(0).tolist()


def test_episodes_in_one_call_equal_episodes_alone():
    def head(features, groups, queries):
        mean, covariance, _ = ops.class_moments(features, groups, len(queries))
        attended = ops.whitened_attention(queries, features, groups, mean, covariance)
        return attended, ops.two_way_distance(features, groups, attended).to_point

    # Enough rows that each class is split among programs, the small ones leaving some splits empty.
    features, queries = torch.randn(260, 5), torch.randn(4, 3, 5)
    groups = torch.cat([(torch.rand(200) < 0.1).long(), 2 + torch.arange(60) % 2])
    alone = head(features[200:], groups[200:] - 2, queries[2:])
    torch.testing.assert_close([part[2:] for part in head(features, groups, queries)], list(alone))


@pytest.mark.parametrize("dim", [3, 5])
def test_more_clouds_than_one_launch_carries_stay_apart(dim):
    sizes = torch.zeros(140, dtype=torch.int64, device="cpu")
    sizes[[0, 63, 64, 127, 128, 139]] = 4
    points, offsets = torch.randn(24, dim), [0, *sizes.cumsum(0).tolist()]
    for op in (ops.farthest_point_sample, lambda *arguments, **named: ops.knn(*arguments, **named).indices):
        assert torch.equal(op(points, 3, offsets=offsets), op(points.double(), 3, offsets=offsets))


@pytest.mark.parametrize(("size", "dim", "k"), [(300, 3, 280), (300, 6, 280), (700, 3, 9)])
def test_searches_of_several_rounds_or_sweeps_are_exact(size, dim, k, monkeypatch):
    from fastproto._kernels import neighbours

    monkeypatch.setitem(neighbours._search_space.tiles, "FAN", 2)  # A sweep then covers 128 points, not 32,768.
    points, queries = torch.randint(40, (size, dim)).float(), torch.randint(40, (3, dim)).float()
    expected = exact_distances(queries, points).argsort(dim=1, stable=True)[:, :k]
    assert torch.equal(ops.knn(points, k, queries=queries).indices, expected)


def test_buckets_longer_than_a_warps_batch_are_sampled_exactly():
    points = torch.randint(50, (33_000, 3)).float()
    assert torch.equal(ops.farthest_point_sample(points, 4), ops.farthest_point_sample(points.double(), 4))


def test_a_program_that_takes_several_tiles_sums_their_table_gradients(monkeypatch):
    from fastproto._kernels import windows

    monkeypatch.setattr(windows, "split_count", lambda *_, **__: 1)
    rows = torch.arange(70)
    geometry = torch.rand(70, 3), rows % 20, rows % 10, rows[::2], 0.5
    assert_like_float64(
        lambda *tensors: ops.window_attention(*tensors, *geometry),
        torch.randn(70, 3, 1, 16),
        torch.randn(3, 8, 1, 16, 3),
    )


def test_a_ridge_below_rounding_gives_the_references_roots():
    matrices = anisotropic(3, 12).T.cov()[None]
    for actual, expected in zip(
        *(ops.matrix_roots(part, ridge=1e-7) for part in (matrices, matrices.double())), strict=True
    ):
        assert error(actual, expected) < 2e-3


@pytest.mark.parametrize(
    ("ridge", "lowest"), [(0, [1e-12, 1e-17, 1e-19, -1e-9]), (1e-4, [0, -2.8e-5, -3.5e-5, -4.5e-5, -5.1e-5, -1e-2])]
)
def test_roots_are_right_or_nan(ridge, lowest):
    """The least eigenvalue, with the ridge, sweeps from where the steps converge to below zero."""
    matrices = torch.tensor([[1, value] for value in lowest]).diag_embed()
    values = matrices.double().diagonal(dim1=1, dim2=2)
    values = values + ridge * values.mean(1, keepdim=True)
    for actual, power in zip(ops.matrix_roots(matrices, ridge=ridge), (0.5, -0.5), strict=True):
        given = ~actual.isnan().flatten(1).all(1)
        assert given[0]
        assert not given[-1]
        assert error(actual[given], values[given].pow(power).diag_embed()) < 1e-5


@pytest.mark.parametrize("dim", [400, 2048])
def test_a_class_of_two_points_has_finite_roots_at_any_width(full_size, dim):
    """The default ridge shifts eigenvalues by less as the width grows, and the covariance's rounding does not."""
    covariance = ops.class_moments(torch.randn(2, dim), torch.zeros(2, dtype=torch.int64), 1).covariance
    assert error(ops.matrix_roots(covariance).root, ops.matrix_roots(covariance.double()).root) < 2e-3


def test_a_view_off_the_alignment_gives_the_same_result():
    points, prototypes = torch.randn(21, 3)[1:], torch.randn(1, 4, 3)
    assert torch.equal(ops.min_distance(points, prototypes)[0], ops.min_distance(points.clone(), prototypes)[0])
