"""The default labeller beside a random forest, and the whole command from 1 to 10 million points."""

import subprocess
import sys
import time

import laspy
import numpy as np
import pytest

from fastproto import segment
from fastproto.data.rooms import generate_room
from tests.scans import clicked, landscape, mean_iou, write_las

pytestmark = pytest.mark.usefixtures("cpu_only")
INDOOR_CELL, AIRBORNE_CELL = 0.03, 0.6  # the forest's; we choose our own
MEASURED = (
    "import sys; from fastproto import segment; from bench.measure import resident_peak; "
    "segment(sys.argv[1], sys.argv[2], output=sys.argv[3]); print(resident_peak())"
)


def offices(real_data):
    """Return the first three offices, by name, of each area. Their columns are stored as wrapping differences."""
    paths = sorted((real_data / "s3dis").glob("*_office_*.npz"))
    areas = [[path for path in paths if path.name[:6] == area][:3] for area in sorted({p.name[:6] for p in paths})]

    def room(path):
        with np.load(path) as file:
            xyz, rest = (file[name].cumsum(1, file[name].dtype) for name in ("xyz_mm", "rgb_label"))
        return np.column_stack([xyz.T / 1000, rest.T])

    return [list(map(room, area)) for area in areas]


def tasks(name, groups):
    """Return (query, support, truth) triples. A class that the support lacks is not scored."""
    if name == "clicks":
        return [(clicked(scan), None, scan[:, 6]) for group in groups for scan in group[:2]]
    return [
        (scan[:, :6], first, np.where(np.isin(scan[:, 6], first[:, 6]), scan[:, 6], -1))
        for first, *others in groups
        for scan in others
    ]


@pytest.fixture
def against_forest(compare, report):
    pytest.importorskip("sklearn")
    from bench import forest

    def against_forest(work, cell, *, margin, target=None):
        found, truth = {}, np.concatenate([labels for *_, labels in work])

        def job(name, labeller):
            return lambda: found.update({name: np.concatenate([labeller(*scans) for *scans, _ in work])})

        segment(clicked(landscape(0, 1000)))
        peer = job("forest", lambda query, support: forest.segment(query, support, cell))
        compare(job("ours", segment), target=target, once=True, forest=peer)
        ours, theirs = (mean_iou(found[name], truth) for name in ("ours", "forest"))
        report(100 - ours, "forest, 100 - mIoU", 100 - theirs, unit="%")
        assert ours > theirs + margin

    return against_forest


@pytest.mark.parametrize("name", ["support", "clicks"])
def test_segment_generated_rooms(against_forest, name):
    against_forest(tasks(name, [[generate_room(seed, 600) for seed in range(3)]]), INDOOR_CELL, margin=0, target=2)


@pytest.mark.realdata
@pytest.mark.parametrize("name", ["support", "clicks"])
def test_segment_offices(against_forest, real_data, name):
    against_forest(tasks(name, offices(real_data)), INDOOR_CELL, margin=5, target=2)


@pytest.mark.realdata
def test_segment_airborne(against_forest, real_data):
    tile = laspy.read(next((real_data / "lidar").glob("myria3d*")))
    colour = [tile[channel] >> 8 for channel in ("red", "green", "blue")]
    against_forest(
        tasks("clicks", [[np.column_stack([tile.xyz, *colour, tile.classification])]]), AIRBORNE_CELL, margin=0
    )


def test_segment_growth(report, request, tmp_path):
    """LAS in, LAS out, in a fresh process. Airborne is the hard case: most points have a cell to themselves."""
    paths, seconds = [tmp_path / f"{name}.las" for name in ("query", "support", "output")], []
    write_las(paths[1], landscape(0, 200_000))
    for points in (1_000_000, 10_000_000):
        truth = write_las(paths[0], landscape(1, points)).classification.copy()
        start = time.perf_counter()
        peak = int(subprocess.check_output([sys.executable, "-c", MEASURED, *paths], cwd=request.config.rootpath))
        seconds.append(time.perf_counter() - start)
        assert mean_iou(laspy.read(paths[2]).classification, truth) > 90
    report(seconds[1], "ten times 1 million points", 10 * seconds[0], unit="s", target=0.8)
    report(seconds[1], "3 minutes", 180, unit="s", target=1)
    report(peak / 1e9, "4 GB", 4, unit="GB", target=1)
