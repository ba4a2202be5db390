import subprocess
import sys
from pathlib import Path

import pytest
import torch

from bench import plain
from fastproto import ops
from fastproto.method import Clouds
from fastproto.warm import ALIGNMENTS, WARM, WarmMethod, episode_distances, margin_loss, simplification_loss, warm_loss
from tests.numerics import anisotropic, error


def episode(points=300, dim=24, classes=2):
    labels = torch.arange(points) % classes
    return [part for _ in range(2) for part in (anisotropic(points, dim) + labels[:, None], labels)]


def literal_copy(model, dtype):
    literal = plain.Warm(*model.tokens.shape[:0:-1]).to(dtype)
    literal.load_state_dict(model.state_dict() | {"key.bias": torch.randn(model.tokens.shape[2])})
    return literal


def loss_and_gradients(model, loss, tensors, dtype):
    support, labels, query, truth = (part.to(dtype) if part.is_floating_point() else part for part in tensors)
    prototypes = model(support, labels)
    value = loss(prototypes, support, labels, query, truth)
    weights = model.tokens, model.query.weight, model.key.weight, model.value.weight, model.value.bias
    return [part[None] for part in (prototypes, value, *torch.autograd.grad(value, weights))]


def test_head_and_loss_equal_the_papers_literal_form(device):
    model, tensors = WARM(24, 10), episode()
    expected = loss_and_gradients(literal_copy(model, torch.float64), plain.warm_loss, tensors, torch.float64)
    for actual, exact in zip(loss_and_gradients(model, warm_loss, tensors, torch.float32), expected, strict=True):
        assert error(actual, exact) < 1e-3


@pytest.mark.parametrize("points", [150, 3000])
def test_prototypes_are_no_less_accurate_than_the_literal_form_in_float32(full_size, points):
    model, (features, labels, *_) = WARM(), episode(points, 192)
    exact = literal_copy(model, torch.float64)(features.double(), labels)
    assert error(model(features, labels), exact) <= error(literal_copy(model, torch.float32)(features, labels), exact)


@pytest.mark.parametrize("restore", [True, False])
@pytest.mark.parametrize("alignment", ALIGNMENTS)
def test_each_variant_is_its_formula(alignment, restore):
    model, (features, labels, *_) = WARM(24, 5, 3, alignment=alignment, restore=restore).double(), episode(classes=3)
    for label, actual in enumerate(model(features.double(), labels)):
        rows, tokens = features[labels == label].double(), model.tokens[min(label, 1)]
        shift = rows.mean(0) * (alignment != "none")
        spread = {"whiten": rows.T.cov(), "standardise": rows.var(0).diag()}.get(alignment)
        root, inverse = [torch.eye(24).double()] * 2 if spread is None else plain.matrix_roots(spread)
        aligned = (rows - shift) @ inverse
        weights = (model.query(tokens) @ model.key(aligned).T / 24**0.5).softmax(1)
        expected = tokens + weights @ model.value(aligned)
        torch.testing.assert_close(actual, expected @ root + shift if restore else expected)


def test_prototypes_follow_a_shift_and_scaling_of_the_features_and_ignore_their_order():
    model, (features, labels, *_) = WARM(24, 10), episode()
    order = torch.randperm(len(labels))
    for scale in (1e-6, 1e6):
        assert error(model(scale * (features[order] + 3), labels[order]), scale * (model(features, labels) + 3)) < 1e-4


def test_shots_are_averaged_over_those_that_hold_the_class():
    model, (features, labels, *_) = WARM(24, 10), episode()
    labels = labels * (torch.arange(300) < 200)
    first, second, third = (model(features[start:][:100], labels[start:][:100]) for start in (0, 100, 200))
    expected = torch.stack([(first + second + third)[0] / 3, (first + second)[1] / 2])
    assert error(model(features, labels, offsets=torch.tensor([0, 100, 200, 300])), expected) < 1e-6


def test_many_episodes_in_one_call_equal_each_alone(device):
    model, (support, labels, query, _) = WARM(24, 10), episode()
    sizes, query_sizes = [100, 1, 199], [20, 250, 30]
    offsets, query_offsets = (torch.tensor([0, *counts], device="cpu").cumsum(0) for counts in (sizes, query_sizes))
    episodes = zip(support.split(sizes), labels.split(sizes), query.split(query_sizes), strict=True)
    expected = torch.cat([ops.min_distance(points, model(rows, own)).distances for rows, own, points in episodes])
    actual = episode_distances(model.per_cloud(support, labels, offsets=offsets), query, query_offsets)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)


def test_degenerate_classes_have_their_defined_prototypes_and_finite_gradients(device):
    model, features = WARM(8, 4, 5), torch.randn(40, 8)
    labels = torch.tensor([0] * 32 + [1] + [3] * 2 + [4] * 3 + [-1] * 2)
    features[35:38], features[38:] = features[35], torch.nan
    prototypes = model(features.requires_grad_(), labels)
    torch.testing.assert_close(prototypes[[1, 4]], features[[32, 35], None].expand(2, 4, 8))
    assert (prototypes[2] == torch.inf).all()

    query = torch.randn(20, 8)
    assert (ops.min_distance(query, prototypes).distances.argmin(1) != 2).all()
    loss = warm_loss(prototypes, features, labels, query, torch.arange(20) % 6 - 1)
    gradients = torch.autograd.grad(loss, [features, *model.parameters()])
    assert all(part.isfinite().all() for part in (loss, *gradients))


def test_an_empty_class_and_ignored_points_take_no_part_in_the_loss():
    model, (support, labels, query, truth) = WARM(24, 10), episode()
    expected = warm_loss(model(support, labels), support, labels, query[:200], truth[:200])
    truth = torch.cat([truth[:200], torch.tensor([-1, 2]).repeat(50)])
    torch.testing.assert_close(warm_loss(model(support, labels, 3), support, labels, query, truth), expected)


def test_the_rival_is_the_nearest_other_class():
    prototypes = torch.tensor([0.0, 4, 10]).view(3, 1, 1)
    assert margin_loss(prototypes, torch.tensor([[3.0], [9], [1]]), torch.tensor([2, 0, 0])) == (7 - 1) + (9 - 1)


def test_simplification_is_both_means_and_the_largest_gap():
    prototypes, points = torch.tensor([0.0, 10]).view(1, 2, 1), torch.tensor([[1.0], [3]])
    assert simplification_loss(prototypes, points, torch.tensor([0, 0])) == (1 + 3) / 2 + (1 + 7) / 2 + 7


def test_the_features_gradient_is_right():
    model, (support, labels, query, truth) = WARM(3, 2).double(), episode(16, 3)
    assert torch.autograd.gradcheck(
        lambda rows, others: warm_loss(model(rows, labels), rows, labels, others, truth),
        [part.double().requires_grad_() for part in (support, query)],
    )


def test_a_training_step_compiles_as_one_graph():
    model = WARM(24, 10)

    def step(support, labels, query, truth):
        return warm_loss(model(support, labels), support, labels, query, truth)

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    for tensors in episode(), episode(211):
        torch.testing.assert_close(*(torch.autograd.grad(call(*tensors), model.tokens) for call in (compiled, step)))


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_autocast_changes_nothing(half):
    model, (features, labels, *_) = WARM(24, 10), episode()
    expected = model(features.to(half).float(), labels)
    with torch.autocast("cpu", dtype=half):
        assert torch.equal(model(features.to(half), labels), expected)


def test_a_training_step_keeps_nothing_of_the_size_of_a_distance_matrix():
    model, (support, labels, query, truth) = WARM(16, 100), episode(20480, 16)
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: sizes.append(saved.numel()) or saved, lambda x: x):
        warm_loss(model(support, labels), support, labels, query, truth)
    assert max(sizes) <= support.numel()


def test_training_lowers_the_loss():
    method, (support, labels, query, truth) = WarmMethod(24, 10), episode()
    clouds = [Clouds(*pair, torch.tensor([0, 300]), 1) for pair in ((support, labels), (query, truth))]
    optimiser, first = torch.optim.AdamW(method.parameters(), 1e-2), method.episode_loss(*clouds).item()
    for _ in range(30):
        optimiser.zero_grad()
        method.episode_loss(*clouds).backward()
        optimiser.step()
    assert method.episode_loss(*clouds) < 0.7 * first


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: WARM(alignment="white"), "alignment"),
        (lambda: WARM(tokens=0), "tokens"),
        (lambda: WARM(8)(torch.zeros(5, 7), torch.zeros(5).long()), r"features must have shape \(points, 8\)"),
        (lambda: WARM(8)(torch.zeros(5, 8), torch.full((5,), 2)), "labels must lie in"),
        (lambda: margin_loss(torch.zeros(2, 3, 4), torch.zeros(5, 4), torch.full((5,), 255)), "labels must lie in"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_importing_it_loads_no_driver_reader_or_triton():
    script = "import sys, torch; old = set(sys.modules); import fastproto.warm; print(*set(sys.modules) - old)"
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[1], text=True).split()
    assert "fastproto.ops" in loaded
    heavy = ("fastproto.driver", "fastproto.data", "fastproto._kernels", "triton", "h5py", "laspy", "torch._dynamo")
    assert not [name for name in loaded if name.startswith(heavy)]


def test_a_forward_mode_derivative_is_refused_and_never_zero():
    features, labels, *_ = episode()
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda rows: WARM(24, 10)(rows, labels), (features,), (features,))
