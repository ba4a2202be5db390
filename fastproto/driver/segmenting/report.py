"""The count per class, and the IoU."""

from typing import NamedTuple

import numpy as np

from fastproto.data.scans import Labels
from fastproto.driver.segmenting.reading import Job


class Scores(NamedTuple):
    ious: np.ndarray  # (classes,) in percent; NaN for a class that the truth lacks
    scored: int  # points
    untaught: np.ndarray  # the classes of the truth that were not taught, whose points are not scored


def score(ids: np.ndarray, labels: np.ndarray, truth: Labels, usable: np.ndarray) -> Scores:
    known = truth.known & usable
    scored = known & np.isin(truth.values, ids)
    found, true = labels[scored], truth.values[scored]
    both, actual = _counts(ids, true[found == true]), _counts(ids, true)
    either = np.where(actual > 0, actual + _counts(ids, found) - both, np.nan)
    return Scores(100 * both / either, len(true), np.unique(truth.values[known & ~scored]))


def table(job: Job, titles: list[str], labels: np.ndarray, scores: Scores | None) -> str:
    counts = _counts(job.ids, labels[job.usable])
    width = max(map(len, ["class", *titles]))
    lines = [f"{'class':<{width}}{'taught by':>13}{'points':>13}{'share':>9}" + (f"{'IoU':>8}" if scores else "")]
    for index, (title, taught, count) in enumerate(zip(titles, job.taught, counts, strict=True)):
        iou = f"{scores.ious[index]:>8.1f}".replace("nan", "  -") if scores else ""
        lines.append(f"{title:<{width}}{taught:>13,}{count:>13,}{count / counts.sum():>9.1%}{iou}")
    if scores:
        mean = f"mIoU {np.nanmean(scores.ious):.1f} on {scores.scored:,} points" if scores.scored else "No mIoU"
        untaught = ", ".join(map(str, scores.untaught))
        lines.append(mean + (f"; in the truth but not taught, and so not scored: {untaught}" if untaught else ""))
    return "\n".join(lines)


def _counts(ids: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return np.bincount(np.searchsorted(ids, labels), minlength=len(ids))
