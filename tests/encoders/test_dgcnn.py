import copy

import pytest
import torch
from torch.nn.functional import leaky_relu
from torch.utils._python_dispatch import TorchDispatchMode

from fastproto.encoders import layers
from fastproto.encoders.dgcnn import DGCNN, FEATURES, DGCNNSegmenter
from tests.episodes import assert_same_values_and_gradients

OFFSETS = torch.tensor([0, 45, 45, 52, 53, 83])  # an empty cloud, and two with fewer points than neighbours


def literal_stage(stage, features, offsets):
    edges, centres = [], []
    for begin, cloud in zip(offsets.tolist(), features.split(offsets.diff().tolist()), strict=False):
        nearest = (cloud[:, None] - cloud).square().sum(2).argsort(dim=1, stable=True)[:, :20]
        own = cloud[:, None].expand(-1, nearest.shape[1], -1)
        edges.append(torch.cat([cloud[nearest] - own, own], 2).flatten(0, 1))
        centres.append(torch.arange(len(cloud)).repeat_interleave(nearest.shape[1]) + begin)
    hidden = leaky_relu(stage.first_norm(stage.first(torch.cat(edges))), 0.2)
    values = leaky_relu(stage.second_norm(stage.second(hidden)), 0.2)
    return torch.stack([rows.amax(0) for rows in values.split(torch.cat(centres).bincount().tolist())])


def literal_model(model, points, offsets):
    def layer(block, rows):
        return block.norm(block.linear(rows))

    def leaky_layers(blocks, rows):
        return leaky_relu(layer(blocks[1], leaky_relu(layer(blocks[0], rows), 0.2)), 0.2)

    levels = [points]
    for stage in model.backbone.stages:
        levels.append(literal_stage(stage, levels[-1], offsets))
    edges = torch.cat(levels[1:], 1)
    if getattr(model, "features", None) == "edges":
        return edges
    context = leaky_layers(model.backbone.mlp, edges)
    cloud = torch.arange(len(offsets) - 1).repeat_interleave(offsets.diff())
    if isinstance(model, DGCNNSegmenter):
        pooled = torch.stack([context[cloud == own].amax(0) for own in cloud])
        return model.head[3](leaky_layers(model.head, torch.cat([edges, pooled], 1)))
    if model.features == "linear":
        mapped = model.linear(context)
    else:
        scores = model.attention.query(context) @ model.attention.key(context).T / 8
        mapped = scores.masked_fill(cloud[:, None] != cloud, -torch.inf).softmax(1) @ model.attention.value(context)
    return torch.cat([levels[1], mapped, layer(model.base[1], layer(model.base[0], context).relu())], 1)


def make_model(kind):
    """Return a model without dropout whose batch norms have scales of both signs."""
    torch.manual_seed(0)
    model = DGCNNSegmenter(5) if kind == "segmenter" else DGCNN(kind)
    for module in model.modules():
        if isinstance(module, layers.BatchNorm):
            for values in (module.weight.data, module.bias.data, module.running_mean):
                values.normal_(0, 0.7)
            module.running_var.uniform_(0.3, 2)
        elif isinstance(module, layers.SelfAttention):
            module.dropout = 0.0
        elif isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return model


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("kind", [*FEATURES, "segmenter"])
def test_values_gradients_and_running_statistics_equal_the_per_edge_network(kind, training):
    model = make_model(kind).double().train(training)
    twin = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
    points = (torch.rand(83, 9, dtype=torch.float64) + 1).requires_grad_()
    ours, literal = model(points, OFFSETS), literal_model(twin, points, OFFSETS)
    assert_same_values_and_gradients(ours, literal, [points, *model.parameters()], 1e-8)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=1e-12, rtol=1e-10)


@pytest.mark.parametrize("training", [False, True])
def test_a_float32_stage_is_as_accurate_as_the_per_edge_form_far_from_the_origin(training):
    stage = make_model("edges").backbone.stages[0].train(training)
    points = torch.rand(83, 9) + 30
    exact = literal_stage(copy.deepcopy(stage).double(), points.double(), OFFSETS)
    plain = literal_stage(copy.deepcopy(stage), points, OFFSETS)
    assert (stage(points, OFFSETS) - exact).norm() <= 2 * (plain - exact).norm()


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def test_inference_stores_nothing_per_edge_or_per_pair():
    with torch.no_grad(), LargestTensor() as largest:
        DGCNN("attention").eval()(torch.rand(700, 9))
    assert largest.size == 700 * 512


def test_training_saves_nothing_per_edge():
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: sizes.append(saved.numel()) or saved, lambda x: x):
        DGCNN()(torch.rand(200, 9))
    assert max(sizes) == 200 * 64


def test_attention_in_slabs_keeps_its_mean_and_its_gradient(monkeypatch):
    monkeypatch.setattr(layers, "_STORED_SCORES", 30)
    torch.manual_seed(0)
    attention, offsets = layers.SelfAttention(3, 2).double(), torch.tensor([0, 10])
    features = torch.randn(10, 3, dtype=torch.float64, requires_grad=True)

    def seeded(features):
        torch.manual_seed(1)
        return attention(features, offsets)

    assert torch.autograd.gradcheck(seeded, features, fast_mode=True)
    attention.dropout = 1e-12
    torch.testing.assert_close(seeded(features), attention.eval()(features, offsets))


@pytest.mark.parametrize("training", [False, True])
def test_autocast_gives_finite_float32_features(training):
    with torch.autocast("cpu"):
        features = DGCNN("attention").train(training)(torch.rand(83, 9), OFFSETS)
    assert features.dtype == torch.float32
    assert features.isfinite().all()


def test_every_variant_has_the_same_backbone_keys():
    assert len({tuple(make_model(kind).backbone.state_dict()) for kind in (*FEATURES, "segmenter")}) == 1


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="features must be one of edges"):
        DGCNN("edge")
    with pytest.raises(ValueError, match=r"points must have shape \(points, 9\).*\(30, 6\)"):
        DGCNN()(torch.rand(30, 6))
    with pytest.raises(ValueError, match="offsets must go from 0"):
        DGCNN()(torch.rand(30, 9), OFFSETS)
