"""COSeg under the commands, trained here or read from files with its release's keys."""

import pytest
import torch

from fastproto.coseg import COSeg, convert_state
from fastproto.data.blocks import Blocks
from fastproto.data.datasets import S3DIS
from fastproto.data.episodes import EvaluationEpisodes, Sampler
from fastproto.driver.building import load_model, method_options
from fastproto.driver.checkpoints import read_weights
from fastproto.driver.evaluate import evaluate
from fastproto.driver.train import train
from fastproto.method import Clouds
from tests.coseg.literal import few_shot_state
from tests.stratified import pretraining_state

SMALL = {"method": "coseg", "options": {"layers": 1}, "points": 256, "batch_size": 1, "device": "cpu"}
FOLD = {"dataset": "s3dis", "fold": 0}


def saved(state, path):
    path.parent.mkdir(exist_ok=True)
    torch.save({"state_dict": {f"module.{key}": value for key, value in state.items()}}, path)
    return path


def raw(clouds, ways):
    points = torch.cat([torch.tensor(cloud.points[:, :6]) for cloud in clouds])
    offsets = torch.tensor([0, *(len(cloud.points) for cloud in clouds)]).cumsum(0)
    return Clouds(points, torch.cat([torch.tensor(cloud.labels) for cloud in clouds]), offsets, ways)


@pytest.mark.parametrize("ways", [1, 2])
def test_a_few_shot_file_predicts_as_the_whole_model(data, ways, tmp_path):
    state = few_shot_state(ways, layers=1)
    release, weights = convert_state(state), read_weights(saved(state, tmp_path / "model/model_best.pth").parents[1])
    whole = COSeg(**release.settings).eval()
    whole.load_state_dict(release.model)
    episode = EvaluationEpisodes(Sampler(Blocks(data, S3DIS), ways=ways, protocol="corrected", points=300), 0, 1)[0]
    query = raw(episode.query, ways)
    expected = whole(raw(episode.support, ways), query.features, query.offsets)
    assert (weights.ways, weights.protocol) == (ways, "corrected")
    torch.testing.assert_close(load_model(weights).logits(episode.support, episode.query, ways), expected)


@pytest.mark.parametrize("learning", [False, True])
def test_training_starts_from_a_pretraining_file_and_the_run_is_evaluated(data, learning, tmp_path):
    state, run = pretraining_state(), tmp_path / "run"
    source = saved(state, tmp_path / "pretrained.pth")
    train(data, run, encoder_weights=source, steps=2, train_encoder=learning, precision="bfloat16", **SMALL, **FOLD)
    weights = read_weights(run)
    for before, after in [
        (state["classifier.3.weight"], weights.classifier["3.weight"]),
        (state["stem_layer.0.kpconv.weight"], weights.backbone["stem.kpconv.weight"]),
    ]:
        assert (after - before).abs().max() < 2e-4  # two steps at 5e-5
        assert torch.equal(after, before) != learning
    assert weights.method_state["base_prototypes"].any()
    assert weights.method_state["layers.0.merge.weight"].flatten()[1] != 0  # The second step was calibrated.
    report = evaluate(checkpoint=run, data=data, points=128, repeats=1).report
    assert (report["method"], report["features"], report["episodes"]) == ("coseg", "joined", 6)
    with pytest.raises(ValueError, match="serve 1-way episodes, not 2-way"):
        evaluate(checkpoint=run, data=data, points=128, repeats=1, ways=2)


def test_our_pretraining_hands_its_classifier_on(data, stratified_run, tmp_path):
    train(data, tmp_path, encoder_weights=stratified_run, steps=1, ways=2, train_encoder=False, **SMALL)
    torch.testing.assert_close(read_weights(tmp_path).classifier, read_weights(stratified_run).classifier)
    assert load_model(read_weights(tmp_path)).method.ways == 2


def test_scannet_has_four_layers():
    assert [method_options("coseg", dataset, {})["layers"] for dataset in ("s3dis", "scannet")] == [2, 4]


def test_weights_that_cannot_serve_are_refused(data, encoder_run, tmp_path):
    with pytest.raises(ValueError, match="needs a Stratified Transformer"):
        train(data, tmp_path / "run", encoder_weights=encoder_run, **SMALL)
    source = saved(pretraining_state(11), tmp_path / "scannet.pth")
    with pytest.raises(ValueError, match="give --dataset and --fold"):
        evaluate(method="fps", encoder_weights=source, data=data)
    with pytest.raises(ValueError, match="10 base classes, so not on the 6 of s3dis"):
        evaluate(method="fps", encoder_weights=source, data=data, **FOLD)
