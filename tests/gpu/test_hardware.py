"""What only a real GPU can show: streams, devices, CUDA graphs, waits, and addresses past 32 bits."""

from contextlib import contextmanager

import pytest
import torch

from fastproto import backends, ops
from fastproto.backends import gpu
from fastproto.warm import WARM, warm_loss
from tests.gpu.workload import calls

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
each_call = pytest.mark.parametrize("name", calls("meta"))


@pytest.fixture(autouse=True)
def forced():
    with backends.use("gpu"):
        yield


def call_of(name, device="cuda"):
    kernel, arguments = calls(device)[name]
    if reason := gpu.missing(kernel):
        pytest.skip(reason)
    return getattr(gpu, kernel), arguments


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, check_device=False)


def captured(function):
    """Return a CUDA graph of the function, and the results that each replay overwrites."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    with torch.cuda.graph(graph, stream=stream):
        return graph, function()


@contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def episode(foreground, points=5000):
    return [part for _ in range(2) for part in (torch.randn(points, 192), (torch.rand(points) < foreground).long())]


def head(warm, tensors):
    """Return the distances of the query, the loss and its gradients."""
    prototypes = warm(*tensors[:2])
    loss = warm_loss(prototypes, *tensors)
    distances = ops.min_distance(tensors[2], prototypes.detach()).distances
    return distances, loss.detach(), *torch.autograd.grad(loss, list(warm.parameters()))


@each_call
def test_results_repeat_and_the_host_never_waits(name):
    kernel, arguments = call_of(name)
    expected = kernel(*arguments)
    with no_waiting():
        results = [kernel(*arguments) for _ in range(5)]
    assert_identical(results, [expected] * 5)


@each_call
def test_kernels_run_on_the_current_stream(name):
    kernel, arguments = call_of(name)
    expected, late = kernel(*arguments), torch.zeros_like(arguments[0])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # A kernel on any other stream would see the zeros.
        actual = kernel(late.copy_(arguments[0]), *arguments[1:])
    torch.cuda.synchronize()
    assert_identical(actual, expected)


@each_call
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is no second GPU")
def test_kernels_run_on_their_tensors_device(name):
    kernel, arguments = call_of(name, "cuda:1")
    with torch.cuda.device(1):
        expected = kernel(*arguments)
    with torch.cuda.device(0):
        assert_identical(kernel(*arguments), expected)
        assert torch.cuda.current_device() == 0


@each_call
def test_a_graph_replays_on_new_values(name):
    kernel, arguments = call_of(name)
    graph, results = captured(lambda: kernel(*arguments))
    arguments[0].copy_(arguments[0].flip(0))
    graph.replay()
    assert_identical(results, kernel(*arguments))


def test_one_graph_of_a_training_step_serves_any_class_sizes():
    warm, tensors = WARM().cuda(), [part.cuda() for part in episode(0.3)]
    graph, results = captured(lambda: head(warm, tensors))
    for foreground in (0.9, 0.01, 0):
        for tensor, values in zip(tensors, episode(foreground), strict=True):
            tensor.copy_(values)
        with no_waiting():
            graph.replay()
            expected = head(warm, tensors)
        torch.testing.assert_close(results, expected)


def test_rows_past_two_billion_elements_are_reached():
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("this needs 12 GiB of GPU memory")
    points = torch.zeros(2**23 + 3, 256, device="cuda")
    points[-1], last = 1, len(points) - 1
    labels = (points[:, 0] - 1).long()
    assert (ops.class_moments(points, labels, 1).mean == 1).all()
    assert ops.min_distance(points, points[None, :1]).distances[-2:, 0].tolist() == [0, 16]
    assert ops.two_way_distance(points, labels, points[None, :1]).nearest_point.item() == last
    assert ops.knn(points, 1, queries=points[-1:], offsets=[0, last, last + 1], query_offsets=[0, 0, 1])[1] == last
    if not gpu.missing("farthest_point_sample"):
        assert ops.farthest_point_sample(points, 2).tolist() == [0, last]
