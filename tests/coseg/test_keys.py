import pytest
import torch

from fastproto.coseg import COSeg, convert_state
from fastproto.encoders.stratified import StratifiedSegmenter
from tests.coseg.literal import few_shot_state
from tests.stratified import pretraining_state

BUFFERS = ("running_mean", "running_var", "num_batches_tracked", "base_prototypes", "criterion.weight")


def counts(state):
    return len(state), sum(value.numel() for key, value in state.items() if not key.endswith(BUFFERS))


@pytest.mark.parametrize(("classes", "parameters", "prefix"), [(7, 3_919_540, ""), (11, 3_920_312, "module.")])
def test_pretraining_files_of_the_published_sizes_load(classes, parameters, prefix):
    state = pretraining_state(classes)
    assert counts(state) == (175, parameters)
    release, model = convert_state({prefix + key: value for key, value in state.items()}), StratifiedSegmenter(classes)
    model.backbone.load_state_dict(release.backbone)
    model.classifier.load_state_dict(release.classifier)
    assert (release.base_classes, release.model) == (classes - 1, None)
    assert torch.equal(model.backbone.stem.kpconv.K_points, state["stem_layer.0.kpconv.K_points"])


@pytest.mark.parametrize(
    ("ways", "base_classes", "layers", "expected"),
    [
        (1, 6, 2, (276, 6_113_534)),
        (2, 6, 2, (276, 8_045_708)),
        (1, 10, 4, (338, 7_747_078)),
        (2, 10, 4, (338, 9_679_252)),
    ],
)
def test_few_shot_files_of_the_published_sizes_load(ways, base_classes, layers, expected):
    state = few_shot_state(ways, base_classes, layers)
    assert counts(state) == expected
    release = convert_state({f"module.{key}": value for key, value in state.items()})
    assert release.settings == {"ways": ways, "base_classes": base_classes, "layers": layers, "coupled": True}
    model = COSeg(**release.settings)
    model.load_state_dict(release.model)
    torch.testing.assert_close(model.encoder.backbone.state_dict(), release.backbone)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lin1.0.bias": None}, r"missing \(1\): lin1.0.bias"),
        ({"encoder.layers.2.downsample.linear.weight": None}, "missing .*downsample.linear.weight"),
        ({"cls.3.bias": None}, "no cls.3.bias"),
        ({"lin2.weight": torch.zeros(1)}, r"unexpected \(1\): lin2.weight"),
        ({"base_prototypes": torch.zeros(10, 192)}, r"base_prototypes is \(10, 192\) where \(6, 192\)"),
        ({"cls.0.bias": torch.full((192,), torch.nan)}, r"not finite \(1\): cls.0.bias"),
        ({"cls.0.bias": [0.0] * 192}, "missing .*cls.0.bias"),
    ],
)
def test_a_mismatch_is_named(change, message):
    state = {key: value for key, value in (few_shot_state() | change).items() if value is not None}
    with pytest.raises(ValueError, match=f"best.pth .*{message}"):
        convert_state(state, "best.pth")
