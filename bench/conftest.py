"""The `compare` fixture: every figure is a ratio to a peer timed in the same run, and is held to its recorded value."""

import json
import re
import time
from pathlib import Path

import pytest
import torch

from bench.measure import best_time, finished
from fastproto.backends import cpu
from tests.conftest import real_data, seeded  # noqa: F401

RECORDED = Path(__file__).with_name("recorded.json")
SLACK = 0.7  # a ratio under this share of its recorded value fails
ROWS = pytest.StashKey[list]()


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the ops and models run: cpu or cuda")
    parser.addoption("--record", action="store_true", help="store this run's ratios for this kind of machine")
    parser.addoption("--figures", type=Path, help="write every figure to this JSON file")


def pytest_configure(config):
    config.stash[ROWS] = []


def machine(config):
    """Ratios depend on the SIMD width, and on the vendor, by which torch's BLAS chooses its kernels."""
    if config.getoption("device") != "cpu":
        return f"gpu {torch.cuda.get_device_name()}"
    described = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    vendor = re.search(r"vendor_id\s*: (\w+)", described)
    return f"cpu {vendor[1] if vendor else 'other'} {cpu.instruction_set()}"


def recorded_ratio(config, name):
    """Return this kind of machine's value, or else the lowest that any CPU, or any GPU, has recorded."""
    ratios, kind = json.loads(RECORDED.read_text()), machine(config)
    known = [values[name] for other, values in ratios.items() if other[:3] == kind[:3] and name in values]
    return ratios.get(kind, {}).get(name, min(known, default=None))


@pytest.fixture
def device(request):
    """The device that --device names, the default until `compare` starts timing: a default slows every torch call."""
    chosen = torch.device(request.config.getoption("device"))
    torch.set_default_device(None if chosen.type == "cpu" else chosen)
    yield chosen
    torch.set_default_device(None)


@pytest.fixture
def cpu_only(request):
    if request.config.getoption("device") != "cpu":
        pytest.skip("this comparison is for the CPU")


@pytest.fixture
def report(request):
    """Enter `ours` against a peer's figure in `unit`, where less is better. The targets are ratios that we aim for."""

    def report(ours, peer, theirs, *, unit, target=None, gpu_target=None):
        name, config = f"{request.node.name.removeprefix('test_')} / {peer}", request.config
        ratio, recorded = theirs / ours, recorded_ratio(config, name)
        figures = {"name": name, "unit": unit, "ours": ours, "peer": theirs, "ratio": ratio, "recorded": recorded}
        config.stash[ROWS].append(figures | {"target": target if config.getoption("device") == "cpu" else gpu_target})
        if recorded and not config.getoption("record"):
            assert ratio >= SLACK * recorded, f"{name}: {ratio:.2f}x is well under the recorded {recorded}x"

    return report


@pytest.fixture
def compare(benchmark, report):
    """Time `ours` between two timings of each peer: `compare(ours, target=2, plain=other)`.

    The targets apply to the first peer. With `once`, for calls that take seconds, each runs a single time.
    """

    def compare(ours, *, target=None, gpu_target=None, once=False, **peers):
        torch.set_default_device(None)

        def time_peers():
            time.sleep(0.02)  # torch's threads spin for a while after a call, which would slow a peer's own.
            return [best_time(peer, *((0, 1) if once else ())) for peer in peers.values()]

        if once:
            theirs, rounds = time_peers(), 1
        else:
            theirs, rounds = time_peers(), max(3, min(500, int(0.5 / best_time(ours, 0.05))))
        benchmark.pedantic(finished(ours), rounds=rounds)
        theirs = theirs if once else list(map(min, theirs, time_peers()))
        benchmark.extra_info |= dict(zip(peers, theirs, strict=True))
        for index, (peer, seconds) in enumerate(zip(peers, theirs, strict=True)):
            targets = {} if index else {"target": target, "gpu_target": gpu_target}
            report(1e3 * benchmark.stats.stats.min, peer, 1e3 * seconds, unit="ms", **targets)

    return compare


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    if not (rows := config.stash[ROWS]):
        return
    kind, width = machine(config), max(len(row["name"]) for row in rows)
    terminalreporter.section(f"ratios on {kind}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    terminalreporter.line(f"{'':<{width}} {'ours':>10} {'peer':>10}    {'ratio':>8} {'recorded':>8} {'target':>7}")
    for row in rows:
        missed = " missed" if row["target"] and row["ratio"] < row["target"] else ""
        terminalreporter.line(
            "{name:<{width}} {ours:>10.3f} {peer:>10.3f} {unit:<2} {ratio:>7.2f}x".format(**row, width=width)
            + f" {row['recorded'] or '':>8} {format(row['target'], '.3g') if row['target'] else '':>7}{missed}"
        )
    if config.getoption("record"):
        ratios = json.loads(RECORDED.read_text())
        ratios.setdefault(kind, {}).update({row["name"]: float(f"{row['ratio']:.3g}") for row in rows})
        RECORDED.write_text(json.dumps(ratios, indent=1, sort_keys=True) + "\n")
    if path := config.getoption("figures"):
        path.write_text(json.dumps({"machine": kind, "torch": torch.__version__, "rows": rows}, indent=1) + "\n")
