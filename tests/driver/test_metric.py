import numpy as np
import pytest

from fastproto.driver.metric import Tally


def test_counts_are_summed_by_class_over_episodes_without_background_or_ignored_points():
    tally = Tally([3, 11, 10])
    tally.add([3, 11], np.array([1, 1, 2, 0, 0, 1]), np.array([1, 2, 2, 0, 1, -1]))
    tally.add([10, 3], np.array([2, 2, 2, 1, 0]), np.array([2, 2, 2, 0, 1]))
    mean, each = tally.scores()
    assert {index: score.iou for index, score in each.items()} == pytest.approx({3: 400 / 6, 11: 50, 10: 0})
    assert mean.iou == pytest.approx((400 / 6 + 50) / 3)
    assert mean.interval is None


def test_interval_has_the_width_of_the_binomial_one():
    tally, truth = Tally([0, 1]), np.ones(50, dtype=int)
    for episode in range(400):
        tally.add([0], truth * (episode % 2), truth)
        tally.add([1], truth, truth)
    mean, each = tally.scores()
    assert each[0].interval == pytest.approx((50 - 4.9, 50 + 4.9), abs=0.5)
    assert each[1] == (100, (100, 100))
    assert mean.interval == pytest.approx((75 - 2.45, 75 + 2.45), abs=0.25)
    assert tally.scores() == (mean, each)


def test_a_paired_interval_cancels_what_two_methods_share():
    rng, truth = np.random.default_rng(0), np.ones(100, dtype=int)
    worse, better, fewer = Tally([0]), Tally([0]), Tally([0])
    for found in rng.integers(90, size=50):
        worse.add([0], np.arange(100) < found, truth)
        better.add([0], np.arange(100) < found + 3, truth)
    assert np.ptp(worse.scores()[0].interval) > 10
    gain, interval = better.gain_over(worse)
    assert (gain, *interval) == pytest.approx((3, 3, 3))
    fewer.add([0], truth, truth)
    with pytest.raises(ValueError, match="same episodes"):
        fewer.gain_over(worse)
