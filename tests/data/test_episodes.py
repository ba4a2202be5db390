from itertools import combinations

import numpy as np
import pytest

from fastproto.data.blocks import Blocks
from fastproto.data.datasets import S3DIS
from fastproto.data.episodes import EvaluationEpisodes, PretrainingClouds, Sampler, TrainingEpisodes
from fastproto.data.protocols import Protocol
from tests.data.folders import striped_room, write_room


def contents(clouds):
    return [(cloud.points.tobytes(), cloud.labels.tobytes()) for cloud in clouds]


@pytest.fixture(scope="module")
def telltale(tmp_path_factory):
    """Blocks whose red channel is the class id."""
    data, room = tmp_path_factory.mktemp("telltale"), striped_room(length=52)
    room[:, 3] = room[:, 6]
    write_room(data, "corridor", room)
    return Blocks(data, S3DIS)


def true_classes(cloud):
    return (cloud.points[:, 3] * 255).round().astype(int)


@pytest.mark.parametrize(
    "settings",
    [{}, {"fixed": False}, {"augment": True}, {"protocol": "classic"}, {"protocol": "corrected", "augment": True}],
)
def test_training_episode_depends_on_seed_and_step_alone(blocks, settings):
    def draw(seed, steps):
        episodes = TrainingEpisodes(Sampler(blocks, ways=2, points=128, seed=seed, **settings), 0)
        return {step: contents(episodes[step].support + episodes[step].query) for step in steps}

    forwards = draw(0, range(6))
    assert forwards == draw(0, [5, 2, 0, 4, 1, 3])
    assert forwards[0] != forwards[1]
    assert forwards[0] != draw(1, [0])[0]


@pytest.mark.parametrize("protocol", ["uniform", "corrected", "classic"])
@pytest.mark.parametrize("fold", [0, 1])
def test_training_labels_name_base_classes_only(telltale, protocol, fold):
    episodes = TrainingEpisodes(Sampler(telltale, ways=2, shots=2, protocol=protocol, points=256), fold)
    drawn = set()
    for step in range(30):
        episode = episodes[step]
        drawn |= set(episode.classes)
        assert (len(episode.support), len(episode.query)) == (4, 2)
        for index, cloud in enumerate(episode.support):
            way = index // 2 + 1
            np.testing.assert_array_equal(cloud.labels, way * (true_classes(cloud) == episode.classes[way - 1]))
        for cloud in episode.query:
            truth = true_classes(cloud)
            expected = (truth == episode.classes[0]) + 2 * (truth == episode.classes[1])
            if protocol != "classic":
                expected[np.isin(truth, S3DIS.test_classes(fold))] = -1
            np.testing.assert_array_equal(cloud.labels, expected)
        for cloud in episode.support + episode.query:
            numbered = enumerate(S3DIS.base_classes(fold), start=1)
            np.testing.assert_array_equal(cloud.base_labels, sum(n * (true_classes(cloud) == c) for n, c in numbered))
    assert drawn == set(S3DIS.base_classes(fold))


def test_evaluation_takes_each_combination_in_turn_with_distinct_blocks(blocks):
    episodes = list(EvaluationEpisodes(Sampler(blocks, ways=2, shots=3, points=64), 0, repeats=2))
    assert [episode.classes for episode in episodes[::2]] == list(combinations(S3DIS.test_classes(0), 2))
    assert [episode.name for episode in episodes] == [str(number) for number in range(30)]
    for episode in episodes:
        assert len({cloud.key for cloud in episode.support + episode.query}) == 8
        assert min(cloud.labels.min() for cloud in episode.query) == 0


def test_fewer_repeats_give_a_subset(blocks):
    few, many = (EvaluationEpisodes(Sampler(blocks, points=64), 1, repeats) for repeats in (2, 5))
    assert contents(few[3].query) == contents(many[6].query)


@pytest.mark.parametrize("protocol", ["uniform", "corrected"])
@pytest.mark.parametrize("fixed", [True, False])
def test_points_are_blind_to_labels(tmp_path, fixed, protocol):
    room, drawn = striped_room(), []
    for name in ("plain", "permuted"):
        write_room(tmp_path / name, "corridor", room)
        episode = EvaluationEpisodes(
            Sampler(Blocks(tmp_path / name, S3DIS), protocol=protocol, points=256, fixed=fixed), 0, 1
        )[0]
        drawn.append(episode.query[0])
        metre = (room[:, 0] - room[:, 0].min()).astype(int)
        for rows in (np.flatnonzero(metre == index) for index in range(26)):
            room[rows, 6] = room[rows[::-1], 6]
    np.testing.assert_array_equal(drawn[0].points, drawn[1].points)
    assert (drawn[0].labels != drawn[1].labels).any()


def test_equal_keys_mean_equal_points(blocks):
    seen = {}
    for seed in (0, 1):
        for episode in EvaluationEpisodes(Sampler(blocks, points=64, seed=seed), 0, 10):
            cloud = episode.query[0]
            np.testing.assert_array_equal(seen.setdefault(cloud.key, cloud.points), cloud.points)
    assert len(seen) < 120
    for settings in ({"augment": True}, {"protocol": "classic"}, {"fixed": False}):
        assert TrainingEpisodes(Sampler(blocks, points=64, **settings), 0)[0].query[0].key is None


def test_shortage_names_the_class(blocks):
    with pytest.raises(ValueError, match=r"8-shot episode needs 9.*floor has 8"):
        TrainingEpisodes(Sampler(blocks, shots=8), 0)
    with pytest.raises(ValueError, match="7 ways"):
        TrainingEpisodes(Sampler(blocks, ways=7), 0)
    with pytest.raises(ValueError, match="beam has 8, column has 8"):
        Sampler(blocks, ways=2, shots=7).episode("0", (3, 4), np.random.default_rng(0))


def test_small_sample_keeps_the_classes_that_can_fill_any_episode(tmp_path):
    write_room(tmp_path, "corridor", striped_room(length=5))  # classes 1 to 4 have two blocks each, 0 and 5 have one
    blocks = Blocks(tmp_path, S3DIS)
    assert EvaluationEpisodes(Sampler(blocks, points=64), 0, 1).classes == (3, 4)
    assert Sampler(blocks, ways=2).usable([1, 3, 4]) == (1, 4)  # 3 and 4 share a block


def test_pretraining_hides_test_classes_and_takes_each_block_once_an_epoch(telltale):
    clouds = PretrainingClouds(telltale, 0, Protocol.of("uniform", 128, augment=True), seed=0)
    table = np.zeros(13, dtype=int)
    table[[1, 2, 5, 6, 7, 9]] = range(1, 7)
    for number in (0, clouds.epoch + 1):
        assert contents([clouds[number]]) == contents([clouds[number]])
        np.testing.assert_array_equal(clouds[number].labels, table[true_classes(clouds[number])])
    first, second = ([clouds.describe(start + at) for at in range(clouds.epoch)] for start in (0, clouds.epoch))
    assert first != second
    assert sorted(first) == sorted(set(second))
