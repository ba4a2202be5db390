import pytest
import torch

from fastproto import ops
from tests.numerics import assert_like_float64, exact_distances

pytestmark = pytest.mark.usefixtures("device")


def dense(points, k, queries=None):
    distances, indices = exact_distances(points if queries is None else queries, points).sort(dim=1, stable=True)
    return distances[:, :k], indices[:, :k]


def assert_nearest(points, k, queries=None, rows=slice(None)):
    """Only neighbours whose distances differ by float32 rounding may change places."""
    distances, indices = (part[rows] for part in ops.knn(points, k, queries=queries))
    pairs = exact_distances((points if queries is None else queries)[rows], points)
    expected = pairs.topk(k, largest=False).values
    torch.testing.assert_close([distances.double(), pairs.gather(1, indices)], [expected] * 2, rtol=1e-6, atol=0)
    assert (indices.sort(1).values.diff(dim=1) > 0).all()
    assert ((distances.diff(dim=1) > 0) | ((distances.diff(dim=1) == 0) & (indices.diff(dim=1) > 0))).all()


@pytest.mark.parametrize("dim", [1, 2, 3, 4, 9, 67])
def test_values_and_gradients_match_float64(dim):
    points, queries = torch.randn(90, dim), torch.randn(25, dim)
    assert_nearest(points, 7)
    assert_like_float64(lambda a, b: ops.knn(a, 5, queries=b), points, queries, oracle=lambda a, b: dense(a, 5, b))
    assert_like_float64(lambda a: ops.knn(a, 4), queries, oracle=lambda a: dense(a, 4))


@pytest.mark.parametrize("dim", [3, 10])
@pytest.mark.parametrize("k", [1, 33, 101, 129, 201, 230])
def test_there_is_no_cap_on_k(dim, k):
    assert_nearest(torch.randn(230, dim), k, torch.randn(5, dim))


@pytest.mark.parametrize("dim", [3, 10])
def test_ties_and_duplicates_go_to_the_lowest_index(dim):
    points = torch.randint(3, (160, dim)).float()
    points[20:130] = points[5]
    assert torch.equal(ops.knn(points, 6).indices, dense(points, 6)[1])


def test_a_neighbour_is_found_though_all_its_channels_round_away_from_the_query():
    """Rows are 32,000 long, the C++ screen's units. The nearest rounds outwards and its rivals inwards."""
    rest = torch.cat([torch.full((1, 63), 300.51), 300.49 + 2 * torch.eye(63)])
    points = torch.cat([(32000**2 - rest.square().sum(1, keepdim=True)).sqrt(), rest], 1)
    assert_nearest(torch.cat([points, -points]), 1, 32000 * torch.eye(64)[:1])


@pytest.mark.parametrize("dim", [3, 24])
def test_far_clusters_keep_their_neighbours(dim):
    assert_nearest((torch.randn(2, dim) * 1000).repeat(50, 1) + torch.rand(100, dim), 5)


@pytest.mark.parametrize("dim", [3, 5])
def test_a_shortfall_is_marked_and_clouds_stay_apart(dim):
    points = torch.randn(45, dim)
    points[1] += 2e5
    distances, indices = ops.knn(points, 4, offsets=[0, 0, 3, 45, 45])
    assert torch.equal(indices[:3, :3], dense(points[:3], 3)[1])
    assert (indices[:3, 3] == -1).all()
    assert (distances[:3, 3] == torch.inf).all()
    assert torch.equal(indices[3:], 3 + dense(points[3:], 4)[1])
    found = ops.knn(points, 2, queries=points[:4], offsets=[0, 0, 3, 45], query_offsets=[0, 1, 1, 4]).indices
    assert found[0].tolist() == [-1, -1]
    assert torch.equal(found[1:], 3 + dense(points[3:], 2, points[1:4])[1])


@pytest.mark.parametrize("dim", [3, 5])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("spoilt", [2, 40])
def test_points_that_are_not_finite_are_nobodys_neighbours(dim, value, spoilt):
    points = torch.randn(40, dim)
    points[:spoilt, 1] = value
    distances, indices = ops.knn(points, 3)
    assert distances[:spoilt].isnan().all()
    assert (indices[:spoilt] == -1).all()
    assert indices[spoilt:].tolist() == (spoilt + dense(points[spoilt:], 3)[1]).tolist()


@pytest.mark.parametrize(
    ("size", "dim", "k"), [(30_000, 3, 16), (4000, 3, 700), (5000, 64, 20), (2300, 192, 200), (3000, 6, 1500)]
)
def test_large_clouds_with_an_outlier_and_duplicates_match_float64(full_size, size, dim, k):
    points = (torch.rand(size, dim) * 60).round() * 0.02
    points = points[points[:, 0].argsort(descending=True)]
    points[7], points[100:400] = 1e3, points[99]
    assert_nearest(points, k, rows=slice(7, None, size // 150))
    assert_nearest(points, k, torch.rand(100, dim) * 3 - 1)
