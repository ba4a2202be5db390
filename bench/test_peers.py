"""Sampling and neighbours beside the fastest other libraries, all exact, on the same threads."""

import pytest
import torch

from bench.inputs import features, surface_points
from bench.measure import best_time
from fastproto import ops

pytestmark = pytest.mark.usefixtures("cpu_only")


def cloud_of(kind, points):
    return surface_points(points) if kind == "rooms" else torch.rand(points, 3)


@pytest.mark.parametrize(
    ("kind", "points", "count"),
    [("rooms", 20480, 5120), ("cube", 50001, 1000), ("rooms", 204800, 51200), ("rooms", 1_000_000, 50_000)],
)
def test_sampling_in_space(compare, kind, points, count):
    fpsample, cloud = pytest.importorskip("fpsample"), cloud_of(kind, points)

    def peer(height):
        return lambda: fpsample.bucket_fps_kdline_sampling(cloud.numpy(), count, height, start_idx=0)

    best = min(map(peer, (5, 6, 7, 8, 9, 10, 11)), key=lambda call: best_time(call, 0, 1))
    compare(lambda: ops.farthest_point_sample(cloud, count), target=2, fpsample=best)


@pytest.mark.parametrize(
    ("kind", "points", "k"),
    [("rooms", 2048, 20), ("rooms", 20480, 16), ("cube", 50001, 3), ("rooms", 20480, 200), ("rooms", 204800, 16)],
)
def test_knn_in_space(compare, kind, points, k):
    spatial, kdtree = pytest.importorskip("scipy.spatial"), pytest.importorskip("pykdtree.kdtree")
    cloud = cloud_of(kind, points)
    array = cloud.numpy()
    peers = (
        lambda: spatial.cKDTree(array, balanced_tree=False).query(array, k, workers=torch.get_num_threads()),
        lambda: kdtree.KDTree(array).query(array, k),
    )
    torch.testing.assert_close(ops.knn(cloud, k).distances, torch.from_numpy(peers[1]()[0]))
    compare(lambda: ops.knn(cloud, k), target=2, kd_tree=min(peers, key=best_time))


@pytest.mark.parametrize(("points", "dim", "k"), [(2048, 64, 20), (2248, 192, 201), (9001, 100, 16)])
def test_knn_features(compare, points, dim, k):
    faiss, rows = pytest.importorskip("faiss"), features(points, dim)[0]
    faiss.omp_set_num_threads(torch.get_num_threads())
    compare(lambda: ops.knn(rows, k), target=1, faiss=lambda: faiss.knn(rows.numpy(), rows.numpy(), k))
