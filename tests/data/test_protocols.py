import numpy as np

from fastproto.data.protocols import classic_rows, make_cloud, uniform_rows
from tests.data.folders import striped_room


def test_uniform_repeats_points_only_when_it_must():
    rng = np.random.default_rng(0)
    assert len(set(uniform_rows(2048, 2048, rng))) == 2048
    assert len(uniform_rows(1000, 2048, rng)) == 2048


def test_classic_puts_the_target_first_and_nearly_doubles_it():
    rng = np.random.default_rng(0)
    is_target = rng.permutation(np.arange(50_000) < 6000)
    drawn = np.stack([is_target[classic_rows(is_target, 2048, rng)] for _ in range(40)])
    assert drawn[:, :245].all()
    assert not drawn[:, 245].all()
    assert abs(drawn.mean() - 0.12 * (2 - 0.12)) < 0.005


def test_classic_takes_the_whole_target_of_a_small_block():
    rows = classic_rows(np.arange(1000) < 300, 2048, np.random.default_rng(0))
    assert len(rows) == 2048
    assert sorted(rows[:300]) == list(range(300))


def test_channels_of_a_flat_cloud():
    cloud = make_cloud(np.array([[5e6, 1, 2, 255, 0, 51, 3], [5e6 + 0.25, 1.5, 2, 0, 255, 0, 7]]))
    expected = [[0, 0, 0, 1, 0, 0.2, 0, 0, 0], [0.25, 0.5, 0, 0, 1, 0, 1, 1, 0]]
    np.testing.assert_array_equal(cloud.points, np.float32(expected))
    assert cloud.labels.tolist() == [3, 7]


def test_augmentation_turns_about_z_and_jitters_by_a_centimetre():
    sample = striped_room(length=1)
    plain, turned = make_cloud(sample).points, make_cloud(sample, np.random.default_rng(0)).points
    assert np.abs(plain[:, :2] - turned[:, :2]).max() > 0.5
    assert 0.009 < (np.hypot(*plain[:, :2].T) - np.hypot(*turned[:, :2].T)).std() < 0.011
    assert 0.009 < (plain[:, 2] - turned[:, 2]).std() < 0.011
    np.testing.assert_array_equal(plain[:, 3:6], turned[:, 3:6])
    assert turned[:, 6:].min(axis=0).tolist() == [0, 0, 0]
    assert turned[:, 6:].max(axis=0).tolist() == [1, 1, 1]
