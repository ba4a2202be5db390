import pytest
import torch

from fastproto import ops, reference
from tests.numerics import exact_distances

pytestmark = pytest.mark.usefixtures("device")


def picks_of(points, count, **options):
    return ops.farthest_point_sample(torch.as_tensor(points, dtype=torch.float32), count, **options).tolist()


def reference_picks(points, count):
    offsets, counts = torch.tensor([0, len(points)], device="cpu"), torch.tensor([count], device="cpu")
    return reference.farthest_point_sample(points.cpu(), offsets, counts, count, 0)[0].tolist()


def assert_each_pick_is_farthest(points, picks):
    assert len(set(picks)) == len(picks)
    nearest = exact_distances(points[picks], points).cummin(0).values[:-1]
    taken = nearest.gather(1, torch.tensor(picks[1:])[:, None])[:, 0]
    assert (taken >= nearest.amax(1) * (1 - 1e-6)).all()


@pytest.mark.parametrize("dim", [1, 2, 3, 4, 9, 191, 192, 193])
def test_each_pick_is_the_farthest_in_any_dimension(dim):
    points = torch.randn(150, dim) + 100
    picks = picks_of(points, 12, start=7)
    assert picks[0] == 7
    assert_each_pick_is_farthest(points, picks)


@pytest.mark.parametrize("dim", [3, 8])
def test_duplicate_points_give_distinct_indices(dim):
    a, b = torch.randn(2, dim)
    assert picks_of(torch.stack([a, a, b]), 3) == [0, 2, 1]
    assert picks_of(a.expand(50, dim), 50) == list(range(50))


def test_no_coordinate_means_padding():
    assert picks_of([[1], [0], [0.9]], 2) == [0, 1]


@pytest.mark.parametrize("dim", [3, 8])
@pytest.mark.parametrize("power", [-40, 9, 40])
def test_scaling_by_a_power_of_two_changes_nothing(dim, power):
    points = torch.randn(60, dim)
    assert picks_of(points * 2.0**power, 8) == picks_of(points, 8)


def test_distant_points_do_not_tie():
    assert picks_of([[0], [300], [1000]], 2) == [0, 2]
    assert ops.farthest_point_sample(torch.tensor([[0], [300], [1000]]).half(), 2).tolist() == [0, 2]


def test_the_count_is_exact():
    assert len(picks_of(torch.randn(732, 3), 100)) == 100


def test_ties_go_to_the_lowest_index():
    assert picks_of([[0, 0], [1, 0], [0, 1], [1, 1]], 4) == [0, 3, 1, 2]
    lattice = torch.cartesian_prod(*[torch.arange(11.0)] * 3)[torch.randperm(1331)] * 0.02
    assert picks_of(lattice, 60) == reference_picks(lattice, 60)
    integers = torch.randint(3, (300, 6)).float()
    assert picks_of(integers, 20) == reference_picks(integers, 20)


def test_sampling_is_repeatable_and_leaves_the_generator_alone():
    points = torch.randn(80, 5)
    state = torch.get_rng_state()
    assert picks_of(points, 9) == picks_of(points, 9)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("dim", [3, 7])
def test_ragged_clouds_are_sampled_apart(dim):
    points = torch.randn(90, dim)
    first, second = picks_of(points[:30], 5, start=2), [30 + row for row in picks_of(points[30:], 5, start=2)]
    assert picks_of(points, 5, offsets=[0, 0, 30, 90, 90], start=2) == [[-1] * 5, first, second, [-1] * 5]
    assert picks_of(points, [2, 5], offsets=[0, 30, 90], start=2) == [first[:2] + [-1] * 3, second]


def test_a_batch_counts_within_each_cloud():
    batch = torch.randn(3, 40, 3)
    assert picks_of(batch, 6) == [picks_of(cloud, 6) for cloud in batch]


def test_nothing_can_be_sampled_from_nothing():
    assert picks_of(torch.randn(3, 3), 0) == picks_of(torch.empty(0, 3), 0) == []
    for size in (0, 3):
        with pytest.raises(ValueError, match=f"count is 100, but there are only {size} points"):
            picks_of(torch.randn(size, 3), 100)


@pytest.mark.parametrize("dim", [3, 6])
@pytest.mark.parametrize("rows", [[0], [5, 17], list(range(50))])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_rows_that_are_not_finite_are_picked_once_and_harm_no_other_cloud(dim, rows, value):
    points = torch.randint(9, (100, dim)).float()
    points[rows, 1] = value
    spoilt, clean = picks_of(points, 45, offsets=[0, 50, 100])
    assert spoilt == reference_picks(points[:50], 45)
    assert len(set(spoilt)) == 45
    assert clean == [50 + row for row in reference_picks(points[50:], 45)]


@pytest.mark.parametrize(("size", "count"), [(600, 600), (9000, 700), (40_000, 300), (5_000_000, 4)])
def test_large_clouds_with_an_outlier_and_duplicates_match_the_reference(full_size, size, count):
    points = (torch.rand(size, 3) * torch.tensor([50, 50, 2])).round() * 0.02
    points[size // 2] = 1e6
    assert picks_of(points, count) == reference_picks(points, count)


def test_large_feature_clouds_are_sampled_exactly(full_size):
    points = torch.randn(9000, 12) @ torch.randn(12, 100)
    assert_each_pick_is_farthest(points, picks_of(points, 40))
