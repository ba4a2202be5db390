"""IoU per class from counts summed over all episodes, with a bootstrap interval."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastproto.data.protocols import Stream, generator

RESAMPLES = 2000


class Score(NamedTuple):
    """In percent. The 95 % interval is None when some combination of classes has a single episode."""

    iou: float
    interval: tuple[float, float] | None


class Tally:
    """Each episode's intersection and union, by class. Background is not a class."""

    def __init__(self, classes: Sequence[int]) -> None:
        self.classes = list(classes)
        self._counts: dict[frozenset[int], list[np.ndarray]] = {}

    def count(self, classes: Sequence[int], predicted: np.ndarray, truth: np.ndarray) -> np.ndarray:
        """Count an episode in which label n means `classes[n - 1]`. Points whose truth is -1 are left out."""
        counts = np.zeros((2, len(self.classes)), dtype=np.int64)
        for way, class_id in enumerate(classes, start=1):
            claimed, true = (predicted == way) & (truth >= 0), truth == way
            counts[:, self.classes.index(class_id)] = np.count_nonzero(claimed & true), np.count_nonzero(claimed | true)
        return counts

    def add(self, classes: Sequence[int], predicted: np.ndarray, truth: np.ndarray) -> None:
        self.record(classes, self.count(classes, predicted, truth))

    def record(self, classes: Sequence[int], counts: ArrayLike) -> None:
        """Take an episode that `count` has counted, perhaps in another process."""
        self._counts.setdefault(frozenset(classes), []).append(np.asarray(counts))

    def scores(self) -> tuple[Score, dict[int, Score]]:
        """Return the mean IoU and each class's."""
        *each, mean = _scores(*self._resampled())
        return mean, dict(zip(self.classes, each, strict=True))

    def gain_over(self, other: "Tally") -> Score:
        """Return the difference in mean IoU from another method's tally of the same episodes, resampled in pairs."""
        sizes = [[(group, len(counts)) for group, counts in tally._counts.items()] for tally in (self, other)]
        if sizes[0] != sizes[1]:
            raise ValueError("a paired difference needs two tallies of the same episodes")
        (values, resamples), (their_values, theirs) = self._resampled(), other._resampled()
        return _scores(values - their_values, None if resamples is None else resamples - theirs)[-1]

    def episodes(self) -> list[tuple[list[int], list[list[int]]]]:
        """Return the arguments of every `record`, as JSON values."""
        return [(sorted(group), counts.tolist()) for group, each in self._counts.items() for counts in each]

    def _resampled(self) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the IoUs and their resamples, which are drawn alike for all tallies of the same episodes.

        The protocol fixes the number of episodes of each combination of classes, so each is resampled on its own.
        """
        groups = [np.stack(counts) for counts in self._counts.values()]  # (episodes, 2, classes)
        values = _ious(np.concatenate(groups).sum(axis=0))
        if min(map(len, groups)) == 1:
            return values, None
        rng, totals = generator(0, Stream.BOOTSTRAP), np.zeros((RESAMPLES, 2, len(self.classes)))
        for counts in groups:
            repeats = rng.multinomial(len(counts), np.full(len(counts), 1 / len(counts)), RESAMPLES)
            totals += np.tensordot(repeats, counts, 1)
        return values, _ious(totals)


def _scores(values: np.ndarray, resamples: np.ndarray | None) -> list[Score]:
    if resamples is None:
        return [Score(value, None) for value in values.tolist()]
    intervals = np.percentile(resamples, [2.5, 97.5], axis=0).T.tolist()
    return [Score(value, (low, high)) for value, (low, high) in zip(values.tolist(), intervals, strict=True)]


def _ious(counts: np.ndarray) -> np.ndarray:
    """Turn counts (..., 2, classes) into IoUs (..., classes + 1), their mean last."""
    ious = 100 * counts[..., 0, :] / np.maximum(counts[..., 1, :], 1)
    return np.concatenate([ious, ious.mean(axis=-1, keepdims=True)], axis=-1)
