"""The Stratified Transformer beside the same network on plain per-pair PyTorch.

The real cloud is a part of the ScanNet scan in FASTPROTO_TEST_DATA. Both clouds have at most one point in
a 2 cm voxel. The generated one fills nearly all voxels of its surfaces, so its windows hold several times the pairs.
"""

from functools import cache

import numpy as np
import pytest
import torch

from bench.inputs import differentiated
from bench.measure import best_time, extra_memory, finished, unit_product
from bench.plain_stratified import pair_attention, pair_list, per_pair
from bench.test_ops import each_pass, passes
from fastproto import ops
from fastproto.data.protocols import make_cloud, voxel_rows
from fastproto.data.raw import scannet_rooms
from fastproto.data.rooms import generate_room
from fastproto.encoders.stratified import BINS, HEAD, WIDTHS, WINDOWS, StratifiedTransformer
from fastproto.encoders.stratified_levels import partitions, sample_levels

POINTS = 20480
pytestmark = pytest.mark.usefixtures("device")
each_cloud = pytest.mark.parametrize("source", ["real", "generated"])


@cache
def _room(folder):
    if folder is None:
        return generate_room(0, density=6000)
    scan = scannet_rooms(folder / "scannet", None)[0]
    return scan.read(scan.files, [])


def cloud(request, source, points=POINTS):
    """Return a shuffled square column of a room, from a corner, as wide as it must be to hold the points."""
    room, rng = _room(request.getfixturevalue("real_data") if source == "real" else None), np.random.default_rng(0)
    room = room[voxel_rows(room[:, :3].T, rng)]
    nearest = (room[:, :2] - room[:, :2].min(0)).max(1).argsort()[:points]
    return torch.tensor(make_cloud(room[rng.permutation(nearest)]).points[:, :6])


def ours_and_plain(points, backward=False):
    encoder = StratifiedTransformer().eval()

    def ours():
        return encoder(points).features

    calls = ours, per_pair()(ours)
    return [differentiated(call, *encoder.parameters()) if backward else torch.no_grad()(call) for call in calls]


def test_the_peer_is_the_same_network(request):
    ours, plain = ours_and_plain(cloud(request, "generated", 1000))
    torch.testing.assert_close(ours(), plain(), rtol=0, atol=1e-4)


@each_cloud
def test_encoder(request, compare, device, source):
    ours, plain = ours_and_plain(cloud(request, source))
    ours()
    compare(ours, target=4, gpu_target=4, once=device.type == "cpu", plain=plain)


def test_encoder_with_gradients(request, compare):
    ours, plain = ours_and_plain(cloud(request, "generated", POINTS // 8), backward=True)
    compare(ours, target=4, gpu_target=4, plain=plain)


@each_cloud
def test_encoder_memory(request, report, device, source):
    ours, plain = (extra_memory(call, device) / 2**20 for call in ours_and_plain(cloud(request, source)))
    report(max(ours, 1), "plain", plain, unit="MB", target=4, gpu_target=4)


@each_cloud
@pytest.mark.usefixtures("cpu_only")
def test_encoder_units(request, report, source):
    call, before = ours_and_plain(cloud(request, source))[0], best_time(unit_product())
    report(best_time(call, 1, 3) / min(before, best_time(unit_product())), "limit", 3, unit="u", target=1)


def test_encoder_on_a_gpu(request, benchmark, report, device):
    """A CPU runs it at a small size, and reports no ratio."""
    call = ours_and_plain(cloud(request, "generated", POINTS if device.type == "cuda" else POINTS // 16))[0]
    torch.set_default_device(None)
    benchmark.pedantic(finished(call), rounds=10, warmup_rounds=1)
    if device.type == "cuda":
        report(1e3 * benchmark.stats.stats.min, "H100 aim", 10, unit="ms", gpu_target=1)


@each_pass
@pytest.mark.parametrize(("stage", "points"), [(0, POINTS // 4), (2, POINTS)])
def test_window_attention(request, compare, stage, points, backward):
    """The peer is given its list of pairs."""
    xyz, window, heads = cloud(request, "generated", points)[:, :3], WINDOWS[stage], WIDTHS[stage] // HEAD
    level = sample_levels(xyz.contiguous(), torch.tensor([0, points], device="cpu"), coupled=False)[stage]
    geometry = level.xyz, *partitions(level, window, coupled=False)[1], level.sparse, window
    leaves = [torch.randn(len(level.xyz), 3, heads, HEAD), torch.randn(3, BINS, heads, HEAD, 3)]
    pairs = pair_list(*geometry, BINS)
    ours, plain = passes(
        backward, leaves, lambda: ops.window_attention(*leaves, *geometry), lambda: pair_attention(*leaves, *pairs)
    )
    compare(ours, target=4, gpu_target=4, plain=plain)
