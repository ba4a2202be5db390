"""The figures that matter on a GPU, beside the times that we aim for on an H100. A CPU runs them at a small size."""

import pytest
import torch

from bench import plain
from bench.inputs import features, surface_points
from bench.measure import best_time
from bench.test_episodes import episode_step
from bench.test_warm import each_step, literal, ours
from fastproto import ops
from fastproto.warm import WARM, episode_distances
from tests.gpu.test_hardware import captured


@pytest.fixture
def size(device):
    return lambda full: full if device.type == "cuda" else full // 16


def replayed(call, device):
    return captured(call)[0].replay if device.type == "cuda" else call


@each_step
def test_captured_head(compare, report, device, size, step):
    call, eager = replayed(ours(step, size(20480)), device), literal(step, size(20480))
    compare(call, gpu_target=10, eager=eager)
    if device.type == "cuda":
        report(1e3 * best_time(call), "H100 aim", 0.4 if step == "inference" else 1, unit="ms", gpu_target=1)


@torch.no_grad()
def test_episodes_in_one_call(compare, size):
    episodes, points = size(64), 2048
    (rows, labels), warm = features(episodes * points), WARM()
    offsets = torch.arange(episodes + 1, device="cpu") * points
    parts = list(zip(rows.split(points), labels.split(points), strict=True))
    compare(
        lambda: episode_distances(warm.per_cloud(rows, labels, offsets=offsets), rows, offsets),
        one_by_one=lambda: [ops.min_distance(part[0], warm(*part)) for part in parts],
    )


def test_sampling_against_gpu_peers(compare, device, size):
    cloud, count = surface_points(size(20480)), size(5120)
    peers = {"plain": lambda: plain.farthest_point_sample(cloud, count)}
    if device.type == "cuda":
        sample, mask = pytest.importorskip("torch_fps").farthest_point_sampling, torch.ones(1, len(cloud), dtype=bool)
        peers = {"torch_fps": lambda: sample(cloud[None], mask, count, random_start=False, validate=False)}
    compare(lambda: ops.farthest_point_sample(cloud, count), gpu_target=2, **peers)


def test_qge_episode(benchmark, report, device, size):
    call = episode_step("inference", points=size(2048), device=device)
    call()
    benchmark.pedantic(call, rounds=10)
    if device.type == "cuda":
        report(1e3 * benchmark.stats.stats.min, "H100 aim", 5, unit="ms", gpu_target=1)
