"""A study's results as CSV and Markdown."""

import csv
import io
from collections.abc import Sequence
from typing import Any

from fastproto.driver.metric import Score
from fastproto.driver.studies.catalogue import Study
from fastproto.driver.studies.trials import Task, Trial

Results = dict[Task, list[Trial]]


def csv_table(results: Results) -> str:
    rows: list[dict[str, Any]] = []
    for task, trials in results.items():
        for trial in trials:
            row = {"setting": trial.setting.label, "method": trial.setting.method, **task._asdict()}
            row |= {name: trial.report[name] for name in ("encoder", "features", "protocol", "episodes")}
            for name, (value, interval) in zip(("miou", "gain"), _scores(trial, trials[0]), strict=True):
                row |= dict(zip((name, f"{name}_low", f"{name}_high"), (value, *(interval or ("", ""))), strict=True))
            rows.append(row | {"steps": trial.steps, "published": _published(trial)} | trial.measures)
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def markdown_table(study: Study, results: Results) -> str:
    lines = [f"# {study.summary[0].upper()}{study.summary[1:]}"]
    for task, trials in results.items():
        first = trials[0]
        episodes = "{episodes} episodes, protocol {protocol}, {encoder} encoder".format_map(first.report)
        lines += ["", f"## {str(task).capitalize()}: {episodes}", ""]
        rows = [_cells(trial, first) for trial in trials]
        columns = [name for name in rows[0] if any(row[name] for row in rows)]
        lines += [_line(columns), _line(["---"] * len(columns)), *(_line([row[c] for c in columns]) for row in rows)]
        if missing := len(first.report["left_out"]):
            lines += ["", f"These are no benchmark scores: the data has too few blocks of {missing} of the classes."]
    lines += ["", "Brackets hold 95 % intervals over episodes; those of a gain are paired."]
    if any(_published(trial) for trials in results.values() for trial in trials):
        lines += ["Published values are for all of S3DIS, with the paper's own encoder, protocol and training."]
    return "\n".join(lines) + "\n"


def _cells(trial: Trial, first: Trial) -> dict[str, str]:
    def cell(score: Score, sign: str = "") -> str:
        bounds = score.interval
        return f"{score.iou:{sign}.1f}" + (f" ({bounds[0]:{sign}.1f} to {bounds[1]:{sign}.1f})" if bounds else "")

    score, gain = _scores(trial, first)
    return {
        "Setting": trial.setting.label,
        "mIoU": cell(score),
        f"Gain over {first.setting.label}": "" if trial is first else cell(gain, "+"),
        "Published": str(_published(trial) or ""),
        **{name.capitalize(): f"{value:.3g}" for name, value in trial.measures.items()},
        "Features": trial.report["features"],
        "Steps": str(trial.steps),
    }


def _scores(trial: Trial, first: Trial) -> tuple[Score, Score]:
    return Score(trial.report["miou"], trial.report["interval"]), trial.tally.gain_over(first.tally)


def _published(trial: Trial) -> float | None:
    return trial.setting.published if (trial.bench.dataset, trial.task) == ("s3dis", Task(0, 1, 1)) else None


def _line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"
