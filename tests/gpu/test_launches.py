"""On a GPU the head is bound by launches. These tests count them on meta tensors, which cannot be read back.

As no value is there to steer the host, every episode of one shape has the same launches, whatever its class sizes:
that is what a CUDA graph needs.
"""

import pytest
import torch

pytest.importorskip("triton")

from fastproto import ops
from fastproto.backends import gpu
from fastproto.encoders.stratified import StratifiedTransformer
from fastproto.warm import WARM, episode_distances, warm_loss
from tests.gpu.tracing import traced
from tests.gpu.workload import calls


def trace_head(points, *, training, ways=1):
    with torch.device("meta"):
        warm = WARM(classes=ways + 1)
        support, query = ((torch.empty(points, 192), torch.empty(points, dtype=torch.int64)) for _ in range(2))
    with traced() as trace, torch.set_grad_enabled(training):
        prototypes = warm(*support)
        if training:
            warm_loss(prototypes, *support, *query).backward()
        else:
            ops.min_distance(query[0], prototypes).distances.argmin(1)
    return trace


@pytest.mark.parametrize(("training", "ours", "torch_ops"), [(False, 40, 40), (True, 50, 200)])
def test_the_head_makes_few_launches_and_the_same_for_any_episode(training, ours, torch_ops):
    first, *others = (
        trace_head(points, training=training, ways=ways) for points, ways in ((20_480, 1), (1, 1), (7777, 5))
    )
    assert len(first.launches) <= ours
    assert len(first.torch_ops) <= torch_ops
    assert [trace.launches for trace in others] == [first.launches] * 2
    assert others[0].torch_ops == first.torch_ops


def test_many_episodes_take_the_launches_of_two():
    def trace_episodes(episodes):
        offsets = torch.arange(episodes + 1) * 2048
        with torch.device("meta"):
            warm, labels = WARM(), torch.empty(episodes * 2048, dtype=torch.int64)
            features = torch.empty(len(labels), 192)
        with traced() as trace, torch.no_grad():
            episode_distances(warm.per_cloud(features, labels, offsets=offsets), features, offsets)
        return trace.launches, trace.torch_ops

    assert trace_episodes(64) == trace_episodes(2)


def test_the_stratified_transformer_never_waits_for_the_device():
    with torch.device("meta"):
        encoder, points = StratifiedTransformer(), torch.empty(30_000, 6)
    with traced() as trace:
        encoder(points, torch.tensor([0, 20_480, 30_000])).features.sum().backward()
    assert (trace.launches.count("window_sums"), trace.launches.count("window_gradients")) == (10, 20)


@pytest.mark.parametrize("name", calls("meta"))
@pytest.mark.parametrize("points", [300, 200_000])
def test_no_kernel_waits_for_the_device(name, points):
    kernel, arguments = calls("meta", points)[name]
    with traced() as trace:
        getattr(gpu, kernel)(*arguments)
    assert trace.launches


def test_the_trace_notices_a_wait():
    values = torch.empty(3, device="meta")
    for wait in (values.tolist, values.nonzero, lambda: bool(values.sum()), lambda: torch.ones(3).to("meta")):
        with pytest.raises((RuntimeError, AssertionError)), traced():
            wait()


def test_input_beyond_the_kernels_reach_is_refused():
    with torch.device("meta"):
        rows, pairs = torch.empty(2**30, 1), torch.empty(2**20, 2**10, dtype=torch.int64)
    with pytest.raises(ValueError, match=r"shorter than 2\*\*30"), traced():
        ops.knn(rows, 1)
    with pytest.raises(ValueError, match=r"fewer than 2\*\*30 pairs or edges"), traced():
        ops.propagate_labels(pairs, pairs.float(), rows[: 2**20])
    with pytest.raises(ValueError, match="too large for the GPU kernel sum_for_queries"):
        gpu.pair_differences(rows[: 2**22].T, rows[: 2**22].T, pairs[:1, :1], rows[:1], True, False)
