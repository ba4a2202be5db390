import numpy as np
import pytest

from fastproto.data.rooms import generate_room


def test_a_seed_fixes_the_room():
    np.testing.assert_array_equal(generate_room(3, density=100), generate_room(3, density=100))
    sizes = [np.ptp(generate_room(seed, density)[:, :3], axis=0) for seed, density in [(3, 100), (3, 300), (4, 100)]]
    assert np.abs(sizes[0] - sizes[1]).max() < 0.02 < np.abs(sizes[0] - sizes[2]).max()


@pytest.mark.parametrize("seed", range(12))
def test_room_has_every_class_between_its_floor_and_ceiling(seed):
    room = generate_room(seed, density=150)
    xyz, colours, labels = room[:, :3], room[:, 3:6], room[:, 6]
    assert set(labels) == set(range(13))
    assert 0 <= colours.min() < colours.max() <= 255
    floor, ceiling = xyz[labels == 1], xyz[labels == 0]
    assert np.abs(floor[:, 2]).max() < 0.02
    assert (xyz > -0.03).all()
    assert (xyz < ceiling.max(axis=0) + 0.05).all()
