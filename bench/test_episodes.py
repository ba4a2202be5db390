"""DGCNN and whole episodes, encoder included.

The authors' AttMPTI + QGE code is not at hand, so its times are carried over in units: they were taken beside a 2048^3
float32 matrix product, which is timed again here.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from bench import plain
from bench.inputs import block_clouds, features
from bench.measure import best_time, unit_product
from fastproto.data.episodes import Episode
from fastproto.driver.features import FeatureCache
from fastproto.driver.models import FewShot
from fastproto.encoders.dgcnn import DGCNN
from fastproto.method import Clouds
from fastproto.methods import build_method


def episode_step(step, ways=1, points=2048, device="cpu"):
    """Return a call that labels an episode, or takes a training step on it."""
    clouds = block_clouds(2 * ways, points)
    clouds = [cloud._replace(labels=cloud.labels * (1 + index % ways)) for index, cloud in enumerate(clouds)]
    episode = Episode("0", tuple(range(ways)), clouds[:ways], clouds[ways:])
    model = FewShot(DGCNN("attention"), build_method("attmpti-qge", 192), frozen=False, cache=FeatureCache(0)).to(
        device
    )
    # Untrained batch norms would leave all features alike, and the graph unlike a real one.
    with torch.no_grad():
        for _ in range(20 if points <= 2048 else 0):
            model.encode(clouds[:1])
    if step == "inference":
        return lambda: model.eval().predict(episode)
    optimiser = torch.optim.Adam(model.parameters(), 1e-6, fused=True)

    def training():
        optimiser.zero_grad()
        model.loss(episode).backward()
        optimiser.step()

    return training


def report_units(report, benchmark, call, published, target):
    before = best_time(unit_product())
    call()
    benchmark.pedantic(call, rounds=8)
    units = benchmark.stats.stats.min / min(before, best_time(unit_product()))
    report(units, "published code", published, unit="u", target=published / target)


@pytest.mark.usefixtures("cpu_only")
@torch.no_grad()
def test_dgcnn_units(report, benchmark):
    encoder, points = DGCNN("attention").eval(), torch.from_numpy(block_clouds(1, 2048)[0].points)
    report_units(report, benchmark, lambda: encoder(points), 1.8, 0.45)


@pytest.mark.usefixtures("cpu_only")
@pytest.mark.parametrize(
    ("step", "ways", "published", "target"),
    [("inference", 1, 22, 1.5), ("inference", 2, 112, 5), ("training", 1, 87, 12)],
)
def test_qge_units(report, benchmark, step, ways, published, target):
    report_units(report, benchmark, episode_step(step, ways=ways), published, target)


@pytest.mark.usefixtures("cpu_only")
@pytest.mark.parametrize(
    ("step", "ways", "points", "limit"),
    [("training", 1, 2048, 1500), ("training", 2, 2048, 1500), ("inference", 1, 20480, 2000)],
)
def test_qge_process_memory(report, step, ways, points, limit):
    code = f"from bench import measure, test_episodes as t; t.episode_step({step!r}, ways={ways}, points={points})()"
    command = [sys.executable, "-c", f"{code}; print(measure.resident_peak())"]
    peak = subprocess.run(command, capture_output=True, check=True, cwd=Path(__file__).parents[1]).stdout
    report(int(peak) / 1e6, "limit", limit, unit="MB", target=1)


@pytest.mark.parametrize(("clouds", "points"), [(1, 2048), (4, 2048), (1, 7001)])
@pytest.mark.parametrize("step", ["inference", "training"])
def test_dgcnn(compare, device, step, clouds, points):
    batch = torch.tensor(np.stack([cloud.points for cloud in block_clouds(clouds, points)]))
    offsets, training = torch.arange(clouds + 1, device="cpu") * points, step == "training"
    ours, theirs = DGCNN().train(training), plain.EdgeStages().train(training)

    def run(forward):
        return (lambda: forward().sum().backward()) if training else torch.no_grad()(forward)

    compare(run(lambda: ours(batch.flatten(0, 1), offsets)), target=2, plain=run(lambda: theirs(batch)))


@pytest.mark.parametrize("points", [2048, 20480])
@pytest.mark.parametrize("step", ["inference", "training"])
def test_discriminant(compare, device, step, points):
    """The heads alone. It may take twice WARM's time."""
    rows, labels = features(points)
    clouds = Clouds(rows, labels, torch.tensor([0, points], device="cpu"), 1, labels)

    def call(name):
        method = build_method(name, 192)
        if step == "training":
            return lambda: method.episode_loss(clouds, clouds).backward()
        return torch.no_grad()(lambda: method(clouds, rows))

    compare(call("discriminant"), target=0.5, warm=call("warm"))
