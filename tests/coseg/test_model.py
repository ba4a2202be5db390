import pytest
import torch
from torch.nn.functional import cross_entropy

from fastproto.coseg import COSeg, convert_state
from fastproto.method import Clouds
from tests.coseg import literal
from tests.stratified import batch, interpolate


def episode(ways, shots, size=90):
    """Return the support and the query. Way w is base class w + 1."""
    points, offsets = batch(*[size + 7 * cloud for cloud in range(ways * shots)], side=0.5)
    way = torch.arange(ways * shots).repeat_interleave(offsets.diff()) // shots + 1
    support = Clouds(points, way * (points[:, 2] > 0.35), offsets, ways)
    support_base = torch.where(support.labels > 0, way + 1, (points[:, 0] > 0.3).long())
    points, offsets = batch(210, 61, side=0.5)
    query = Clouds(points, torch.randint(-1, ways + 1, (271,)), offsets, ways)
    return support._replace(base_labels=support_base), query._replace(base_labels=torch.randint(5, (271,)))


def apart(clouds, values):
    return values.split(clouds.offsets.diff().tolist())


def published(ways, layers=2):
    state = literal.few_shot_state(ways, layers=layers)
    release = convert_state(state)
    model = COSeg(**release.settings).eval()
    model.load_state_dict(release.model)
    return model, {key: value.double() for key, value in state.items()}


def literal_episode(state, support, query):
    examples = literal.encode(state, apart(support, support.features))
    slots = literal.prototypes(state, examples, apart(support, support.labels > 0), support.ways)
    return slots, literal.encode(state, apart(query, query.features))


@pytest.mark.parametrize(("ways", "shots", "size"), [(1, 1, 90), (2, 1, 40), (1, 5, 140)])
def test_logits_equal_the_literal_form(ways, shots, size):
    (model, state), (support, query) = published(ways), episode(ways, shots, size)
    slots, encoded = literal_episode(state, support, query)
    expected = [
        interpolate(literal.logits(state, slots, features, xyz, state["base_prototypes"]), xyz, cloud[:, :3])
        for (features, xyz, *_), cloud in zip(encoded, apart(query, query.features), strict=True)
    ]
    expected = torch.cat(expected)
    actual = model(support, query.features, query.offsets).double()
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5 * expected.abs().max().item())


@pytest.mark.parametrize("calibrate", [False, True])
def test_the_loss_and_its_gradient_equal_the_literal_form(calibrate):
    (model, state), (support, query) = published(1, layers=1), episode(1, 4, 150 if calibrate else 20)
    stem = state["encoder.stem_layer.0.kpconv.weight"].requires_grad_()
    slots, encoded = literal_episode(state, support, query)
    others = state["base_prototypes"][[0, 2, 3, 4, 5]] if calibrate else None
    logits = torch.cat([literal.logits(state, slots, features, xyz, others) for features, xyz, *_ in encoded])
    rows = torch.cat([part[2] + start for part, start in zip(encoded, query.offsets, strict=False)])
    expected = cross_entropy(logits, query.labels[rows], state["criterion.weight"], ignore_index=-1)
    expected = expected + cross_entropy(torch.cat([part[3] for part in encoded]), query.base_labels[rows])
    actual = model.loss(support, query, calibrate=calibrate)
    assert actual.item() == pytest.approx(expected.item(), rel=1e-5)
    (actual + expected).backward()
    gap = model.encoder.backbone.stem.kpconv.weight.grad - stem.grad
    assert gap.norm() < 1e-4 * stem.grad.norm()


def test_base_prototypes_start_at_a_mean_and_then_follow_slowly():
    head, features = COSeg(1, 3).head, torch.randn(7, 192)
    head.remember(features, torch.tensor([1, 1, 0, -1, 1, 3, 0]), torch.tensor([0, 4, 7]))
    expected = [0.995 * features[:2].mean(0) + 0.005 * features[4], torch.zeros(192), features[5]]
    torch.testing.assert_close(head.base_prototypes, torch.stack(expected))


def test_only_training_moves_the_base_prototypes():
    model, inputs = COSeg(1, 6, layers=1), episode(1, 1)
    model.eval().loss(*inputs)
    assert not model.head.base_prototypes.any()
    model.train().loss(*inputs, calibrate=False)
    assert model.head.base_prototypes.any(1).tolist() == [True] * 4 + [False] * 2


@pytest.mark.parametrize(("ways", "half"), [(1, torch.bfloat16), (2, torch.bfloat16), (1, torch.float16)])
def test_under_autocast_every_parameter_gets_a_finite_gradient(ways, half):
    model, inputs = COSeg(ways, 6, layers=1), episode(ways, 3, 40)
    with torch.autocast("cpu", half):
        loss = model.loss(*inputs)
        logits = model.eval()(inputs[0], inputs[1].features)
    loss.backward()
    assert loss.dtype == logits.dtype == torch.float32
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_a_support_without_foreground_and_queries_without_labels_stay_finite():
    model, (support, query) = COSeg(1, 1, layers=1), episode(1, 1)
    support = support._replace(labels=0 * support.labels, base_labels=0 * support.labels)
    query = query._replace(labels=0 * query.labels - 1, base_labels=0 * query.labels - 1)
    loss = model.loss(support, query)
    loss.backward()
    assert loss == 0
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert model.eval()(support, query.features[:1], torch.tensor([0, 0, 1])).isfinite().all()


def test_it_learns_an_episode():
    model, (support, _) = COSeg(1, 6, layers=1), episode(1, 1, 200)
    optimiser = torch.optim.AdamW(model.head.parameters(), 5e-4, fused=True)
    model.encoder.requires_grad_(False)
    for _ in range(25):
        optimiser.zero_grad()
        model.loss(support, support).backward()
        optimiser.step()
    kept = model.encoder(support.features).rows  # The others are interpolated, which blurs the border.
    assert (model(support, support.features).argmax(1) == support.labels)[kept].float().mean() > 0.9


@pytest.mark.parametrize("everywhere", [False, True])
def test_initialisation_follows_the_release_unless_told_otherwise(everywhere):
    head = COSeg(1, 6, xavier_everywhere=everywhere).head
    assert head.layers[1].merge.weight.flatten().tolist() == [1, 0]
    assert (head.decoder.kpconv.K_points.norm(dim=1).max() > 0.2) == everywhere
    assert (head.layers[0].norm.weight != 1).any() == everywhere


def test_an_episode_of_the_wrong_form_is_refused():
    model, (support, query) = COSeg(2, 6, layers=1), episode(1, 3, 20)
    with pytest.raises(ValueError, match="serve 2-way episodes, not 1-way"):
        model(support, query.features)
    with pytest.raises(ValueError, match="for each way alike, not 3"):
        model(support._replace(ways=2), query.features)
    with pytest.raises(ValueError, match=r"base_labels must have shape \(271,\)"):
        model.loss(support, query._replace(base_labels=query.base_labels[1:]))
    with pytest.raises(ValueError, match="needs the base_labels"):
        model.loss(support, query._replace(base_labels=None))
