"""The whole WARM head beside the paper's literal form."""

import pytest
import torch

from bench import plain
from bench.inputs import features
from bench.measure import best_time, extra_memory, unit_product
from fastproto import ops
from fastproto.warm import WARM, warm_loss

pytestmark = pytest.mark.usefixtures("device")
TARGETS = {("inference", 20480): 3, ("training", 20480): 4, ("inference", 1280): 1.5, ("training", 1280): 2}
each_step = pytest.mark.parametrize("step", ["inference", "training"])


def head_step(step, model, min_distance, loss, points, dim, wrap=lambda function: function):
    """Return a call that labels a query, or that computes the loss and its gradients."""
    (support, labels), (query, truth) = features(points, dim), (part.flip(0) for part in features(points, dim))
    query = query + 0.05

    @torch.no_grad()
    @wrap
    def inference():
        return min_distance(query, model(support, labels))[0].argmin(1)

    objective = wrap(lambda: loss(model(support, labels), support, labels, query, truth))

    def training():
        model.zero_grad()
        objective().backward()

    return inference if step == "inference" else training


def ours(step, points, dim=192):
    return head_step(step, WARM(dim), ops.min_distance, warm_loss, points, dim)


def literal(step, points, dim=192, **keywords):
    return head_step(step, plain.Warm(dim), plain.min_distance, plain.warm_loss, points, dim, **keywords)


@each_step
@pytest.mark.parametrize(
    ("points", "dim"), [(1280, 192), (5121, 192), (20480, 192), (204800, 192), (5121, 288), (9001, 50)]
)
def test_head(compare, step, points, dim):
    compare(ours(step, points, dim), target=TARGETS.get((step, points)), plain=literal(step, points, dim))


@each_step
def test_head_against_compiled(compare, step):
    compare(ours(step, 20480), target=2, gpu_target=2, compiled=literal(step, 20480, wrap=torch.compile))


@each_step
@pytest.mark.usefixtures("cpu_only")
def test_head_against_its_floor(report, step):
    """The floor is the head's least arithmetic, 4.6 or 8.3 GFLOP, at the rate of torch's large matrix product."""
    floor = best_time(unit_product(), 1) * (4.6e9 if step == "inference" else 8.3e9) / (2 * 2048**3)
    report(1e3 * best_time(ours(step, 20480), 1), "floor", 1e3 * floor, unit="ms", target=1 / 1.3)


@each_step
def test_head_memory(report, device, step):
    extra = [max(extra_memory(call(step, 20480), device), 2**20) / 2**20 for call in (ours, literal)]
    report(extra[0], "plain", extra[1], unit="MB", target=4)
