import pytest
import torch

from fastproto import ops
from tests.numerics import anisotropic, assert_like_float64, exact_distances, with_gradients

pytestmark = pytest.mark.usefixtures("device")
SIZES = [(20, 1, 1, 1), (130, 3, 7, 3), (100, 2, 40, 67), (70, 2, 9, 193), (40, 1, 300, 5)]


def dense_minimum(points, prototypes):
    return exact_distances(points, prototypes.flatten(0, 1)).unflatten(1, prototypes.shape[:2]).min(2)


def dense_two_way(points, labels, prototypes):
    pairs = exact_distances(points, prototypes.flatten(0, 1)).unflatten(1, prototypes.shape[:2])
    pairs = pairs.masked_fill((labels[:, None] != torch.arange(len(prototypes)))[..., None], torch.inf)
    to_prototype, slots = pairs.flatten(1).min(1)
    return to_prototype, torch.where(labels < 0, -1, slots % prototypes.shape[1]), *pairs.min(0)


def assert_exact(points, labels, prototypes):
    for actual, expected in (
        (ops.min_distance(points, prototypes), dense_minimum(points, prototypes)),
        (ops.two_way_distance(points, labels, prototypes), dense_two_way(points, labels, prototypes)),
    ):
        torch.testing.assert_close(list(actual), list(expected), rtol=1e-6, atol=0, check_dtype=False)


@pytest.mark.parametrize(("count", "classes", "slots", "dim"), SIZES)
def test_values_and_gradients_match_float64(count, classes, slots, dim):
    points, prototypes = torch.randn(count, dim), torch.randn(classes, slots, dim)
    labels = torch.randint(-1, classes, (count,))
    assert_exact(points, labels, prototypes)
    assert_like_float64(ops.min_distance, points, prototypes, oracle=dense_minimum)
    assert_like_float64(ops.two_way_distance, points, labels, prototypes, oracle=dense_two_way)


def test_distances_are_not_squared():
    assert ops.min_distance(torch.zeros(1, 2), torch.tensor([[[3.0, 4]]])).distances.item() == 5
    assert ops.min_distance(torch.tensor([[512695.0]]), torch.tensor([[[512804.0]]])).distances.item() == 109


@pytest.mark.parametrize("dim", [3, 48])
@pytest.mark.parametrize("shift", [100, 1000])
def test_data_far_from_the_origin_keeps_its_neighbours(dim, shift):
    assert_exact(torch.rand(100, dim) + shift, torch.arange(100) % 2, torch.rand(2, 30, dim) + shift)


def test_close_calls_are_settled_when_no_centre_suits_all_clusters():
    places = torch.randn(2, 24) * 1000
    points, prototypes = places.repeat(40, 1) + torch.randn(80, 24), places.repeat(2, 10, 1) + torch.randn(2, 20, 24)
    assert_exact(points, torch.arange(80) // 40, prototypes)


@pytest.mark.parametrize("dim", [4, 67])
@pytest.mark.parametrize("scale", [1e-15, 1, 1e15])
def test_calls_too_close_for_the_screen_are_settled(dim, scale):
    """Each point has prototypes in all directions, at distances that differ by 3e-5 of their own."""
    points = torch.randn(6, dim)
    radii = 0.3 + 1e-5 * torch.stack([torch.randperm(20) for _ in points])
    around = points[:, None] + radii[..., None] * torch.nn.functional.normalize(torch.randn(6, 20, dim), dim=2)
    assert_exact(scale * points, torch.arange(6), scale * around)


@pytest.mark.parametrize("dim", [2, 20])
def test_ties_go_to_the_lowest_index(dim):
    points, prototypes = torch.randint(2, (150, dim)).float(), torch.randint(2, (2, 20, dim)).float().repeat(1, 2, 1)
    assert_exact(points, torch.arange(150) % 2, prototypes)


def test_a_point_on_a_prototype_is_at_zero_with_a_zero_gradient():
    points, labels = anisotropic(12, 192, offset=50), torch.zeros(12, dtype=torch.int64)
    results = with_gradients(ops.min_distance, points, points[None])
    results += with_gradients(ops.two_way_distance, points, labels, points[None])
    assert not any(part.any() for part in results)


def test_empty_slots_never_win_and_get_no_gradient():
    points, prototypes, labels = torch.randn(20, 5), torch.randn(3, 4, 5), torch.arange(20) % 2
    prototypes[0, ::2], prototypes[1] = torch.inf, torch.inf
    distances, slots = ops.min_distance(points, prototypes)
    expected = dense_minimum(points, prototypes[:1, 1::2])
    assert torch.equal(slots[:, 0], 2 * expected.indices[:, 0] + 1)
    assert (distances[:, 1] == torch.inf).all()
    assert (slots[:, 1] == -1).all()
    both = ops.two_way_distance(points, labels, prototypes)
    assert (both.nearest_point >= 0).tolist() == [[False, True, False, True], [False] * 4, [False] * 4]
    assert torch.equal(both.to_point == torch.inf, both.nearest_point == -1)
    assert torch.equal(both.nearest_prototype, torch.where(labels == 0, slots[:, 0], -1))
    for gradient in (
        with_gradients(ops.min_distance, points, prototypes)[-1],
        with_gradients(ops.two_way_distance, points, labels, prototypes)[-1],
    ):
        assert gradient.isfinite().all()
        assert not gradient[prototypes == torch.inf].any()


def test_nan_shows_where_it_belongs_and_nowhere_else():
    points, prototypes = torch.randn(40, 6), torch.randn(2, 5, 6)
    expected = dense_minimum(points, prototypes)
    points[0, 2], points[1, 3], prototypes[1, 3, 4] = torch.nan, torch.inf, torch.nan
    distances, slots = ops.min_distance(points, prototypes)
    assert distances[0].isnan().all()
    assert distances[:, 1].isnan().all()
    assert distances[1, 0] == torch.inf
    assert ((slots >= 0) & (slots < 5)).all()
    assert torch.equal(slots[2:, 0], expected.indices[2:, 0])


def test_two_way_distance_never_reads_ignored_rows_and_shows_other_nan():
    points, prototypes, labels = torch.randn(45, 6), torch.randn(2, 5, 6), torch.arange(45) % 3 - 1
    expected = dense_two_way(points, labels, prototypes)
    points[0], points[5] = torch.nan, torch.nan
    result = ops.two_way_distance(points, labels, prototypes)
    assert torch.equal(result.nearest_point[0], expected[3][0])
    assert result.to_point[1].isnan().all()
    assert result.to_prototype.isnan().nonzero().tolist() == [[5]]


def test_many_points_match_float64(full_size):
    features = anisotropic(6200, 192)
    points, prototypes, labels = features[200:], features[:200].view(2, 100, 192), torch.randint(-1, 2, (6000,))
    assert_exact(points, labels, prototypes)
    assert_like_float64(ops.min_distance, points, prototypes)
