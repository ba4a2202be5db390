import json

import pytest
import torch

from fastproto.methods import METHODS, build_method, default_options
from tests.episodes import random_episode, shake

VARIANTS = [(name, {}) for name in METHODS] + [
    ("protonet", {"metric": "euclidean"}),
    ("attmpti-qge", {"prototypes": 5, "hr_loss": "release", "bpa_foreground": True}),
    ("protonet-qge", {"hr_distance": "l2"}),
    ("warm-qge", {"hr_distance": "reverse-kl"}),
]
variants = pytest.mark.parametrize(("name", "options"), VARIANTS, ids=str)


def make(name, options):
    torch.manual_seed(0)
    return shake(build_method(name, 6, **options), 0.1).eval()


def relabel(clouds, old, new=-1):
    return clouds._replace(labels=clouds.labels.masked_fill(torch.isin(clouds.labels, torch.tensor(old)), new))


def assert_finite_loss_and_gradients(method, support, query):
    loss = method.train().episode_loss(support, query)
    gradients = torch.autograd.grad(loss, [support.features, query.features, *method.parameters()], allow_unused=True)
    assert all(values.isfinite().all() for values in (loss, *gradients) if values is not None)


@variants
@pytest.mark.parametrize("absent", [[0], [2], [1, 2], [0, 1, 2]], ids=str)
def test_a_class_without_support_is_never_predicted_and_leaves_training_finite(name, options, absent):
    support, query = random_episode(dtype=torch.float32)
    method, support = make(name, options), relabel(support, absent)
    logits = method(support, query.features)
    for label, column in enumerate(logits.T):
        assert (column == -torch.inf).all() if label in absent else column.isfinite().all()
    assert_finite_loss_and_gradients(method, support, query)


@variants
@pytest.mark.parametrize("absent", [[0], [1, 2], [0, 1, 2]], ids=str)
def test_a_query_without_some_classes_leaves_training_finite(name, options, absent):
    support, query = random_episode(dtype=torch.float32)
    assert_finite_loss_and_gradients(make(name, options), support, relabel(query, absent))


@variants
def test_identical_features_leave_training_finite(name, options):
    support, query = random_episode(dtype=torch.float32)
    support.features.data.zero_(), query.features.data.zero_()
    assert_finite_loss_and_gradients(make(name, options), support, query)


@variants
def test_ignored_support_points_are_never_read(name, options):
    support, query = random_episode(dtype=torch.float32)
    method = make(name, options)
    before = method(support, query.features)
    support.features.data[support.labels < 0] = torch.nan
    assert torch.equal(method(support, query.features), before)
    assert_finite_loss_and_gradients(method, support, query)


@variants
def test_an_empty_query_gives_no_logits(name, options):
    support, query = random_episode(dtype=torch.float32)
    assert make(name, options)(support, query.features[:0]).shape == (0, 3)


@variants
def test_autocast_gives_nearly_the_same_labels(name, options):
    support, query = random_episode(dtype=torch.float32)
    method = make(name, options)
    expected = method(support, query.features).argmax(1)
    with torch.autocast("cpu"):
        support, query = (side._replace(features=side.features.bfloat16()) for side in (support, query))
        assert (method(support, query.features).argmax(1) == expected).float().mean() > 0.95
        assert method.episode_loss(support, query).isfinite()


@pytest.mark.parametrize("name", METHODS)
def test_a_label_beyond_the_ways_is_an_error(name):
    support, query = random_episode(dtype=torch.float32)
    for episode in ((relabel(support, [2], 3), query), (support, relabel(query, [2], 3))):
        with pytest.raises(ValueError, match=r"labels must lie in -1..2"):
            make(name, {}).episode_loss(*episode)


@pytest.mark.parametrize("name", METHODS)
def test_stored_default_options_rebuild_the_method(name):
    support, query = random_episode(dtype=torch.float32)
    stored = json.loads(json.dumps(default_options(name)))
    assert torch.equal(*(make(name, options).episode_loss(support, query) for options in ({}, stored)))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("mpti", {}, "method must be one of warm, "),
        ("protonet", {"hr": False}, "protonet has no option 'hr'; its options are metric, scale"),
        ("protonet", {"metric": "l2"}, "metric must be one of cosine, euclidean"),
        ("warm-qge", {"bpa": "false"}, "bpa must be true or false"),
        ("warm-qge", {"bpa_design": "gate"}, "bpa_design must be one of gated"),
        ("fps", {"prototypes": 1.5}, "prototypes must be an integer"),
        ("fps", {"prototypes": True}, "prototypes must be an integer"),
        ("attmpti", {"sigma": 0}, "sigma must be above 0"),
        ("attmpti-qge", {"hr_weight": -1}, "hr_weight must be at least 0"),
    ],
)
def test_bad_options_are_named(name, options, message):
    with pytest.raises(ValueError, match=message):
        build_method(name, 6, **options)
