import pytest
import torch

from fastproto.coseg import convert_state
from fastproto.encoders.kpconv import kernel_points
from fastproto.encoders.stratified import FEATURES, StratifiedSegmenter, StratifiedTransformer, interpolate
from tests import stratified as literal
from tests.stratified import batch


def loaded(model):
    """Return the model with random published weights, and those in float64."""
    state = literal.pretraining_state()
    release = convert_state(state)
    model.backbone.load_state_dict(release.backbone)
    if isinstance(model, StratifiedSegmenter):
        model.classifier.load_state_dict(release.classifier)
    return model.eval(), {key: value.double() for key, value in state.items()}


def assert_near(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=tolerance * expected.abs().max().item())


@pytest.mark.parametrize("features", FEATURES)
def test_features_equal_the_literal_form_of_each_cloud_alone(features):
    (encoder, state), (points, offsets) = loaded(StratifiedTransformer(features)), batch(203, 1, 67, side=0.6)
    expected, rows = [], []
    for cloud, start in zip(points.split(offsets.diff().tolist()), offsets, strict=False):
        _, [(fine, xyz, fine_rows)], [(coarse, coarse_xyz, coarse_rows)] = literal.backbone(state, [cloud])
        upsampled = literal.interpolate(coarse, coarse_xyz, xyz)
        expected.append({"coarse": coarse, "upsampled": upsampled, "joined": torch.cat([fine, upsampled], 1)}[features])
        rows.append(start + (coarse_rows if features == "coarse" else fine_rows))
    result = encoder(points, offsets)
    assert torch.equal(result.rows, torch.cat(rows))
    assert result.offsets.diff().tolist() == [len(part) for part in rows]
    assert result.features.shape[1] == encoder.dim
    assert_near(result.features, torch.cat(expected))


def test_a_coupled_batch_and_its_gradients_equal_the_literal_form():
    torch.manual_seed(1)  # No pooled maximum is then within float32 rounding of a tie, where the gradient jumps.
    (model, state), (points, offsets) = loaded(StratifiedSegmenter(7, coupled=True)), batch(303, 150, 11, side=1.0)
    learned = {key: value.requires_grad_() for key, value in state.items() if "blocks" in key or "0.downs" in key}
    stages = literal.backbone(state, points.split(offsets.diff().tolist()))
    expected, actual = torch.cat([literal.classifier(state, x) for x, *_ in stages[2]]), model(points, offsets).features
    assert_near(actual, expected)
    ((actual + expected) * torch.randn_like(actual)).sum().backward()
    for key, value in learned.items():
        assert_near(model.backbone.get_parameter(key).grad, value.grad, 1e-4)


def test_given_neighbours_replace_the_ball_query():
    encoder, points = StratifiedTransformer().eval(), batch(200, side=0.2)[0]
    assert not torch.allclose(encoder(points, neighbours=torch.arange(200)[:, None])[0], encoder(points)[0])


@pytest.mark.parametrize("coupled", [False, True])
def test_empty_clouds_and_piles_of_one_point_are_legal(coupled):
    encoder = StratifiedTransformer(coupled=coupled).eval()
    result = encoder(torch.ones(43, 6), torch.tensor([0, 0, 40, 40, 43]))
    assert result.offsets.tolist() == [0, 0, 11, 11, 12]
    assert len(result.rows.unique()) == 12
    assert result.features.isfinite().all()
    assert encoder(torch.zeros(0, 6)).features.shape == (0, 192)


def test_bfloat16_autocast_stays_near_float32_and_trains_every_parameter():
    (model, _), (points, offsets) = loaded(StratifiedSegmenter(7)), batch(200, 100)
    expected = model(points, offsets).features
    with torch.autocast("cpu", torch.bfloat16):
        assert_near(model(points, offsets).features, expected, 0.05)
        model.train()(points, offsets).features.square().sum().backward()
    assert all(parameter.grad.isfinite().all() and parameter.grad.any() for parameter in model.parameters())


def test_stochastic_depth_is_per_point_and_grows_with_depth():
    blocks = [block for stage in StratifiedTransformer().backbone.layers for block in stage.blocks]
    assert [block.drop for block in blocks] == pytest.approx([0.3 * number / 11 for number in range(10)])
    added = blocks[9]._add(torch.zeros(20000, 2), torch.ones(20000, 2))
    assert torch.equal(added[:, 0], added[:, 1])
    assert ((added == 0).float().mean(), added.mean()) == pytest.approx((blocks[9].drop, 1), abs=0.02)


def test_fresh_kernel_points_are_a_centre_and_an_even_shell():
    points = kernel_points(0.04) / 0.06
    torch.testing.assert_close(points.norm(dim=1), torch.tensor([0.0] + [1] * 14), rtol=0, atol=0.05)
    assert torch.pdist(points).min() > 0.8


@pytest.mark.parametrize(
    ("points", "offsets", "message"),
    [
        (torch.zeros(9, 9), None, r"points must have shape \(points, 6\)"),
        (torch.full((9, 6), torch.nan), None, "xyz must be finite"),
        (torch.full((9, 6), 4e6), None, "subtract the cloud's minimum"),
        (torch.zeros(9, 6), torch.tensor([0, 8]), "offsets must go from 0"),
    ],
)
def test_bad_input_is_refused(points, offsets, message):
    with pytest.raises(ValueError, match=message):
        StratifiedTransformer()(points, offsets)


def test_interpolation_keeps_to_each_cloud():
    xyz, values = torch.rand(6, 3), torch.tensor([[1.0], [5], [5], [5], [5], [5]])
    result = interpolate(values, xyz, xyz, torch.tensor([0, 1, 6]), torch.tensor([0, 4, 6]))
    assert result[:, 0].tolist() == pytest.approx([1, 1, 1, 1, 5, 5])
    with pytest.raises(ValueError, match="cloud 0 has targets, but no source"):
        interpolate(values, xyz, xyz, torch.tensor([0, 0, 6]), torch.tensor([0, 4, 6]))
