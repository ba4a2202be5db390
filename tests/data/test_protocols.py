import numpy as np

from fastproto.data.protocols import Protocol, classic_rows, make_cloud, uniform_rows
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


def literal_hash(cell):
    value = 14695981039346656037
    for index in cell:
        value = (value * 1099511628211 % 2**64) ^ int(index)
    return value


def test_corrected_keeps_one_original_point_of_each_voxel_in_hash_order():
    block = striped_room(length=1) * (0.2, 0.2, 0.05, 1, 1, 1, 1)
    hashes = np.array(
        [literal_hash(cell) for cell in np.floor((block[:, :3] - block[:, :3].min(axis=0)) / 0.02)], np.uint64
    )
    seen = set()
    for seed in range(60):
        cloud, rows = Protocol.of("corrected").sample(block, np.random.default_rng(seed))
        assert hashes[rows].tolist() == sorted(set(hashes.tolist()))
        seen |= set(rows)
    assert len(rows) < 0.6 * len(block) and len(seen) == len(block)
    np.testing.assert_array_equal(cloud.points, make_cloud(block[rows]).points)


def test_corrected_thins_a_large_cloud_evenly_and_pads_no_small_one():
    block = striped_room(length=4)
    _, rows = Protocol.of("corrected", 1000).sample(block, np.random.default_rng(0))
    assert len(set(rows)) == 1000
    assert np.histogram(block[rows, 0], 4)[0].min() > 200
    assert len(Protocol.of("corrected").sample(block, np.random.default_rng(0))[1]) <= len(block)


def test_corrected_augmentation_scales_jitters_and_drops_colour():
    block, scales, blank = striped_room(length=1), [], 0
    for seed in range(100):
        dataset, jitter = ("s3dis", 0.005) if seed % 2 else ("scannet", 0)
        cloud, rows = Protocol.of("corrected", augment=True, dataset=dataset).sample(block, np.random.default_rng(seed))
        scale, shift = np.polyfit(block[rows, 2], cloud.points[:, 2], 1)
        assert abs((cloud.points[:, 2] - scale * block[rows, 2] - shift).std() - jitter) < 5e-4
        assert cloud.points[:, :3].min(axis=0).tolist() == [0, 0, 0]
        assert cloud.labels.tolist() == block[rows, 6].tolist()
        scales.append(scale)
        blank += not cloud.points[:, 3:6].any()
    assert 0.799 < min(scales) < 0.82 and 1.18 < max(scales) < 1.201
    assert 10 <= blank <= 30
