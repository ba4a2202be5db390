"""Rewrite the chart and the tables of docs/speed.md from a file of `pytest bench --figures`."""

import json
import re
import sys
from itertools import groupby
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
MARK = "<!-- Written by bench/page.py -->"
NOT_PEERS = (
    "limit",
    "floor",
    "inside the model",
    "warm",
    "one by one",
    "3 minutes",
    "4 GB",
    "ten times 1 million points",
    "forest, 100 - mIoU",
)


def parse(row):
    test, case, peer = re.fullmatch(r"(\w+)(?:\[(.*)\])? / (.*)", row["name"]).groups("")
    return row | {"test": test.replace("_", " "), "case": case.replace("-", " "), "against": peer.replace("_", " ")}


def grouped(rows):
    order = list(dict.fromkeys((row["test"], row["against"]) for row in rows))

    def place(row):
        return order.index((row["test"], row["against"]))

    return [list(group) for _, group in groupby(sorted(rows, key=place), place)]


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def table(header, rows):
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def cells(row):
    target = row["target"] and f"{row['target']:.3g}" + (", **missed**" if row["ratio"] < row["target"] else "")
    ours, peer = (f"{number(row[side])} {row['unit']}" for side in ("ours", "peer"))
    return [row["test"], row["case"], ours, row["against"], peer, number(row["ratio"]), target or ""]


def growth(rows):
    """Yield how much longer each benchmark takes at ten times the points."""
    times = {(row["test"], row["case"]): row["ours"] for row in rows}
    for (test, case), large in times.items():
        small = re.sub(r"\b51200\b", "5120", re.sub(r"\b204800\b", "20480", case))
        if small != case and (test, small) in times:
            yield [test, small, number(large / times[test, small])]


def chart(groups, machine):
    figure = Figure(figsize=(8, 0.26 * len(groups) + 1), layout="constrained")
    axes = figure.subplots()
    for place, group in enumerate(groups):
        axes.plot([row["ratio"] for row in group], [place] * len(group), "o", color="#e4572e", markersize=4)
    axes.set_yticks(range(len(groups)), [f"{group[0]['test']} / {group[0]['against']}" for group in groups], size=8)
    axes.set(xscale="log", ylim=(len(groups) - 0.5, -0.5), title=machine)
    axes.set_xticks(ticks := (1, 2, 5, 10, 20, 50, 100), [f"{tick}x" for tick in ticks])
    axes.set_xlabel("the peer's time or memory over ours; a dot for each case")
    axes.axvline(1, color="black", linewidth=1)
    axes.grid(color="#e3e6ea")
    figure.savefig(DOCS / "speed.png", dpi=100)


def main(path):
    figures = json.loads(Path(path).read_text())
    rows = [parse(row) for row in figures["rows"]]
    groups = grouped(rows)
    chart([group for group in groups if group[0]["against"] not in NOT_PEERS], figures["machine"])
    header = ["Benchmark", "Case", "Ours", "Against", "Its figure", "Ratio", "Target"]
    parts = [
        "## Growth",
        table(["Benchmark", "Case", "Time at ten times the points"], growth(rows)),
        "## Every figure",
        table(header, [cells(row) for group in groups for row in group]),
    ]
    page = DOCS / "speed.md"
    page.write_text("\n\n".join([page.read_text().partition(MARK)[0].rstrip(), MARK, *parts]) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
