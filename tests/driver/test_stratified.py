"""The commands on an encoder whose features live on a subset of the points."""

import numpy as np
import pytest
import torch

from fastproto.data.blocks import Blocks
from fastproto.data.datasets import S3DIS
from fastproto.data.episodes import EvaluationEpisodes, Sampler
from fastproto.driver.building import load_model
from fastproto.driver.checkpoints import read_weights
from fastproto.driver.evaluate import evaluate
from fastproto.driver.loop import seed_torch
from fastproto.driver.models import Pretraining
from fastproto.driver.recipes import ENCODERS
from fastproto.driver.train import train
from fastproto.encoders import dgcnn, stratified
from tests.data.folders import write_coseg_episode


@pytest.fixture(scope="module")
def episode(data):
    return EvaluationEpisodes(Sampler(Blocks(data, S3DIS), ways=2, protocol="corrected"), 0, 1)[0]


def test_command_line_offers_every_feature():
    offered = {kind: set(own.features) for kind, own in ENCODERS.items()}
    assert offered == {"dgcnn": set(dgcnn.FEATURES), "stratified": set(stratified.FEATURES)}


def test_transformer_blocks_learn_at_a_tenth_of_the_rate(stratified_run):
    seed_torch(0)
    before, after = Pretraining("stratified", 7).encoder.backbone.state_dict(), read_weights(stratified_run).backbone
    # Adam's first step moves a weight by the rate.
    for name, rate in [("stem.kpconv.weight", 6e-3), ("layers.2.blocks.0.mlp.fc1.weight", 6e-4)]:
        assert (after[name] - before[name]).abs().max().item() == pytest.approx(rate, rel=0.02)


@pytest.mark.parametrize("features", stratified.FEATURES)
def test_labels_follow_their_features_and_logits_return_to_every_point(stratified_run, episode, features):
    model = load_model(read_weights(stratified_run), "fps", features=features)
    encoded, cloud = model.encode(episode.query), episode.query[1]
    alone = model.encoder(torch.tensor(cloud.points[:, :6]))
    second = slice(encoded.offsets[1], None)
    assert torch.equal(encoded.features[second], alone.features)
    assert model.labelled(episode.query, 2).labels[second].tolist() == cloud.labels[alone.rows].tolist()
    logits = model.logits(episode.support, episode.query, 2)
    assert len(logits) == sum(len(cloud.points) for cloud in episode.query)
    own = model.method(model.labelled(episode.support, 2), encoded.features)
    torch.testing.assert_close(logits[encoded.rows], own, rtol=1e-4, atol=1e-4)


def test_way_that_no_kept_point_shows_is_never_predicted(stratified_run, episode):
    blank = episode.support[1]._replace(labels=np.zeros_like(episode.support[1].labels))
    predicted = load_model(read_weights(stratified_run), "fps").predict(
        episode._replace(support=[episode.support[0], blank])
    )
    assert set(predicted) == {0, 1}


def test_ragged_queries_are_saved_one_after_another(stratified_run, episode, tmp_path):
    write_coseg_episode(tmp_path / "0.pt", episode)
    evaluate(method="fps", encoder_weights=stratified_run, episodes=tmp_path, predictions_file=tmp_path / "labels.npz")
    assert len(episode.query[0].labels) != len(episode.query[1].labels)
    expected = load_model(read_weights(stratified_run), "fps").predict(episode)
    np.testing.assert_array_equal(np.load(tmp_path / "labels.npz")["0"], expected)


@pytest.mark.parametrize(
    "choices",
    [
        {"method": "warm", "features": "joined"},
        {"method": "warm", "protocol": "uniform", "augment": True},
        {"method": "attmpti-qge", "precision": "bfloat16"},
    ],
)
def test_kind_and_protocol_follow_from_the_weights(choices, data, stratified_run, tmp_path):
    train(data, tmp_path, encoder_weights=stratified_run, steps=2, points=256, device="cpu", **choices)
    report = evaluate(checkpoint=tmp_path, data=data, points=256, repeats=1).report
    assert (report["encoder"], report["protocol"], report["episodes"]) == ("stratified", "corrected", 6)


def test_dgcnn_runs_under_the_corrected_protocol(data, encoder_run):
    result = evaluate(method="fps", encoder_weights=encoder_run, data=data, protocol="corrected", points=128, repeats=2)
    assert result.report["miou"] > 100 / 3  # what calling every point foreground would score
    assert result.predictions["0"].shape == (128,)


def test_features_of_the_other_encoder_are_refused(stratified_run):
    with pytest.raises(ValueError, match="features must be one of coarse"):
        load_model(read_weights(stratified_run), "fps", features="edges")
