"""The studies' figures. Each function draws the trials of one task."""

import json

import numpy as np
import torch
from matplotlib.figure import SubFigure

from fastproto import measures as measure
from fastproto.driver.figures import BACKGROUND, FOREGROUND, draw_cloud
from fastproto.driver.runs import METRICS
from fastproto.driver.studies.probes import foreground, warm_of
from fastproto.driver.studies.trials import Trial

SHOWN_TOKENS = 6
SMOOTHING = 0.02  # of a run's length


def scores(figure: SubFigure, trials: list[Trial]) -> None:
    axes = figure.subplots()
    for row, trial in enumerate(trials):
        axes.plot(trial.report["miou"], row, "o", color=FOREGROUND)
        if interval := trial.report["interval"]:
            axes.hlines(row, *interval, color=FOREGROUND)
    axes.set_yticks(range(len(trials)), [trial.setting.label for trial in trials])
    axes.set(xlabel="mIoU %, with its 95 % interval", ylim=(len(trials) - 0.5, -0.5))
    axes.grid(axis="x", color=BACKGROUND)


def histogram(figure: SubFigure, trials: list[Trial]) -> None:
    values, axes = [trial.report["miou"] for trial in trials], figure.subplots()
    axes.hist(values, bins="auto", color=FOREGROUND)
    axes.set(xlabel=f"mIoU %: worst {min(values):.1f}, best {max(values):.1f}", ylabel="starts")


def measures(figure: SubFigure, trials: list[Trial]) -> None:
    names, axes = list(trials[0].measures), figure.subplots()
    for index, trial in enumerate(trials):
        places = np.arange(len(names)) + (index - (len(trials) - 1) / 2) * 0.8 / len(trials)
        bars = axes.barh(places, list(trial.measures.values()), 0.8 / len(trials), label=trial.setting.label)
        axes.bar_label(bars, fmt="%.3g", padding=2)
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    axes.legend()


def curves(figure: SubFigure, trials: list[Trial]) -> None:
    for axes, name in zip(figure.subplots(1, 2), ("loss", "gradient_norm"), strict=True):
        for trial in trials:
            values = [json.loads(line)[name] for line in (trial.folder / METRICS).read_text().splitlines()]
            window = max(1, round(SMOOTHING * len(values)))
            means = np.convolve(values, np.full(window, 1 / window), "valid")
            axes.plot(np.arange(len(means)) + window, means, label=trial.setting.label)
        axes.set(xlabel="step", ylabel=f"{name.replace('_', ' ')}, running mean", yscale="log")
        axes.legend()


def attention_maps(figure: SubFigure, trials: list[Trial]) -> None:
    for row, trial in zip(figure.subplots(len(trials), SHOWN_TOKENS, squeeze=False), trials, strict=True):
        result = trial.evaluate(1)
        cloud = result.episodes[0].support[0]
        encoded = result.model.encode([cloud])
        kept = slice(None) if encoded.rows is None else encoded.rows.cpu().numpy()
        xyz, own = cloud.points[kept, :3], cloud.labels[kept] == 1
        maps = measure.attention_maps(*warm_of(result).queries_and_keys(encoded.features[own]))
        for axes in row:
            draw_cloud(axes, xyz, np.full(len(xyz), BACKGROUND), size=3)
        for axes, weights in zip(row, maps.cpu().numpy(), strict=False):
            draw_cloud(axes, xyz[own], weights, size=8)
        row[0].set_title(trial.setting.label, loc="left", fontsize=10)
    figure.supxlabel(
        "a token in each column, on the first test episode's support; yellow is its largest weight", size=9
    )


def embedding(figure: SubFigure, trials: list[Trial]) -> None:
    for axes, trial in zip(figure.subplots(1, len(trials), squeeze=False)[0], trials, strict=True):
        result = trial.evaluate(1)
        warm, features = warm_of(result), foreground(result, result.episodes[0])
        prototypes = warm(features, features.new_ones(len(features), dtype=torch.int64))[1]
        sets = {"features": features, "prototypes": prototypes, "tokens": warm.tokens[1]}
        joined = torch.cat(list(sets.values()))
        plane = torch.linalg.svd(joined - joined.mean(0), full_matrices=False).Vh[:2]
        for (name, rows), colour in zip(sets.items(), (BACKGROUND, FOREGROUND, "black"), strict=True):
            axes.scatter(*(plane @ rows.T).cpu().numpy(), s=8, color=colour, label=name)
        axes.set(title=trial.setting.label, xlabel="first two principal components")
        axes.legend()
