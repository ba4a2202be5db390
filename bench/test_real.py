"""The hot paths on the published encoder's features of real blocks, from FASTPROTO_TEST_DATA."""

import h5py
import numpy as np
import pytest
import torch

from bench import plain
from fastproto import ops
from fastproto.driver.building import load_encoder
from fastproto.driver.checkpoints import read_weights
from fastproto.warm import WARM

pytestmark = pytest.mark.usefixtures("cpu_only")
each_size = pytest.mark.parametrize("points", [2048, 20480])


@pytest.fixture(scope="module")
def real(real_data):
    """Features (20480, 192) of ten blocks, and their labels."""
    encoder = load_encoder(read_weights(real_data / "checkpoints/dgcnn_s3dis_S0.tar"), "edges", learning=False)[0]
    files = [h5py.File(path) for path in sorted((real_data / "golden/classic_S0").glob("*.h5"))[:10]]
    points, labels = (
        torch.tensor(np.concatenate([file[name][0] for file in files])) for name in ("query_ptclouds", "query_labels")
    )
    with torch.no_grad():
        return encoder.eval()(points, torch.arange(0, len(points) + 1, 2048)), labels.long()


@each_size
def test_real_sampling(compare, real, points):
    rows = real[0][:points]
    compare(
        lambda: ops.farthest_point_sample(rows, 100), target=2, plain=lambda: plain.farthest_point_sample(rows, 100)
    )


@pytest.mark.parametrize(("dim", "k"), [(64, 20), (192, 201)])
def test_real_knn(compare, real, dim, k):
    rows = real[0][:2048, :dim].contiguous()
    compare(lambda: ops.knn(rows, k), target=3, plain=lambda: plain.knn(rows, k))


@each_size
@torch.no_grad()
def test_real_head(compare, real, points):
    (support, labels), query = (part[:points] for part in real), real[0].flip(0)[:points]
    ours, theirs = WARM(), plain.Warm()
    compare(
        lambda: ops.min_distance(query, ours(support, labels)),
        plain=lambda: plain.min_distance(query, theirs(support, labels)),
    )
