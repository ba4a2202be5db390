from dataclasses import replace

import numpy as np
import pytest
import torch

from fastproto.data.blocks import Blocks
from fastproto.data.datasets import S3DIS
from fastproto.data.episodes import EvaluationEpisodes, Sampler
from fastproto.driver.building import load_model, method_options
from fastproto.driver.checkpoints import read_weights
from fastproto.driver.features import FeatureCache
from fastproto.driver.models import FewShot
from fastproto.encoders.dgcnn import DGCNN
from fastproto.methods import build_method


@pytest.fixture
def episodes(data):
    return EvaluationEpisodes(Sampler(Blocks(data, S3DIS), points=128), 0, 2)


@pytest.fixture
def model():
    """Its cache holds three clouds."""
    torch.manual_seed(0)
    return FewShot(DGCNN(), build_method("fps", 192), frozen=True, cache=FeatureCache(3.5 * 128 * 192 * 4 / 1e9))


def test_cache_is_bounded_and_spares_the_encoder(model, episodes):
    for episode in episodes:
        first = model.predict(episode)
        assert len(model.cache.entries) <= 3
    model.encoder.register_forward_hook(lambda *_: pytest.fail("the encoder ran again"))
    np.testing.assert_array_equal(model.predict(episode), first)


def test_prediction_needs_no_query_labels(model, episodes):
    blind = episodes[0]._replace(query=[cloud._replace(labels=None) for cloud in episodes[0].query])
    np.testing.assert_array_equal(model.predict(blind), model.predict(episodes[0]))


def test_logits_that_are_not_finite_give_no_labels(model, episodes):
    model.method.register_forward_hook(lambda module, inputs, logits: logits.index_fill(1, torch.tensor(1), torch.nan))
    with pytest.raises(FloatingPointError):
        model.predict(episodes[0])


def test_scannet_has_its_published_sigma_unless_told_otherwise():
    assert [method_options("attmpti", dataset, {})["sigma"] for dataset in ("s3dis", "scannet")] == [1, 5]
    assert method_options("attmpti", "scannet", {"sigma": 2})["sigma"] == 2
    assert "sigma" not in method_options("warm", "scannet", {})


def test_a_shared_cache_serves_only_the_same_weights_and_points(data, encoder_run, warm_run):
    weights, cache = read_weights(encoder_run), FeatureCache(1)
    other = replace(weights, backbone={name: 2 * value for name, value in weights.backbone.items()})

    def features(source, seed=0):
        episode = EvaluationEpisodes(Sampler(Blocks(data, S3DIS), points=128, seed=seed), 0, 1)[0]
        return load_model(source, "fps", cache=cache).encode(episode.query).features

    first = features(weights)
    assert features(weights) is first
    assert features(read_weights(warm_run)) is first
    assert not torch.equal(features(other), first)
    assert not torch.equal(features(weights, seed=1), first)
