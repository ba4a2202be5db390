"""The command on files: what comes back, what is printed, and what is refused."""

import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import laspy
import numpy as np
import pytest
from matplotlib.image import imread

from fastproto import segment
from fastproto.data.scans import read_scan
from fastproto.driver.segmenting import default
from tests.driver.test_faults import child
from tests.scans import assert_nothing_lost, clicked, mean_iou, write_las

ROOT = Path(__file__).parents[3]


def test_las_is_completed_in_place_of_its_classes_and_noise_is_left(run, site):
    sparse, withheld = clicked(site), np.arange(len(site)) == 2
    sparse[:, 6] = np.where(sparse[:, 6] < 0, np.arange(len(site)) % 2, sparse[:, 6])
    sparse[:3, 6] = 7, 18, 9
    write_las("site.laz", sparse, crs="EPSG:2154", withheld=withheld, intensity=site[:, 3].astype(np.uint16))
    np.save("truth.npy", site[:, 6])
    status, out, _ = run("site.laz --output out.laz --truth truth.npy --preview out.png")
    result = laspy.read("out.laz")
    labels = np.array(result.classification)
    assert status == 0
    assert_nothing_lost(read_scan("site.laz"), read_scan("out.laz"), labels)
    assert labels[:3].tolist() == [7, 18, 9]
    assert (iou := mean_iou(labels[3:], site[3:, 6])) > 80
    for words in ("in classification, with 0 and 1 as unlabelled", "3 of them withheld or noise", "colour, intensity"):
        assert words in out
    assert f"mIoU {iou:.1f}" in out
    assert f"{np.count_nonzero(labels == 2):,}" in out
    assert len(np.unique((255 * imread("out.png")).astype(int).reshape(-1, 4) @ [1, 256, 65536, 0])) > 100


def test_a_support_in_feet_teaches_a_query_in_metres_and_1_is_a_class(run, site, example):
    example[example[:, 6] == 5, 6] = 1
    write_las("site.las", site, crs="EPSG:2154")
    write_las("feet.las", example / [0.3048, 0.3048, 0.3048, 1, 1, 1, 1], crs="EPSG:2992")
    assert run("site.las --support feet.las --output out.ply")[0] == 0
    assert np.mean(read_scan("out.ply").labels().values == segment(site, example)) > 0.995


@pytest.mark.parametrize(
    "style",
    [
        {"delimiter": ",", "header": "X,Y,Z,R,G,B,Class"},
        {"delimiter": ";", "newline": "\r\n"},
        {"delimiter": "\t", "header": "Survey of 3 May"},
    ],
)
def test_text_in_any_style_gives_the_labels_of_the_array(tmp_path, site, style):
    sparse = clicked(site)
    np.savetxt(tmp_path / "site.txt", sparse, fmt="%.2f", comments="", **style)
    np.testing.assert_array_equal(segment(tmp_path / "site.txt"), segment(sparse))


REFUSALS = {
    "bare.npy --output out.npy": "has no labels",
    "site.npy --support bare.npy --output out.npy": "bare.npy has no labels",
    "blank.npy --output out.npy": "with -1 as unlabelled",
    "site.npy --output out.npy": "none is left to label",
    "site.npy --unlabelled 2,5 --output out.npy": "single class",
    "site.las --support zero.npy --output out.las": "cannot hold the label 0",
    "cut.las --support site.npy --output out.las": "truncated",
    "degrees.las --support site.npy --output out.las": "has x and y in degrees",
    "degrees.npy --support site.npy --output out.npy": "seems to have x and y in degrees",
    "bare.npy --support site.npy --output bare.npy": "in use",
    "bare.npy --support site.npy --output link.npy": "in use",
    "bare.npy --support site.npy --output site.npy/out.npy": "not a writable folder",
    "bare.npy --support site.npy --output out.obj": "must end in",
    "bare.npy --support site.npy --output out.npy --preview out.ply": "not named as a picture",
    "bare.npy --support site.npy --output out.npy --truth": "bare.npy has no labels",
    "bare.npy --support site.npy --output out.npy --truth zero.npy": "in the same order",
    "bare.npy --support site.npy --output out.npy --label-field kind": "no field kind",
    "bare.npy --support site.npy --output out.npy --scale 1 1 1": "each of the 2 scans",
}


@pytest.mark.parametrize("line", REFUSALS)
def test_what_cannot_work_is_refused_before_the_labelling(run, site, example, monkeypatch, line):
    degrees = site / [1e5, 1e5, 1, 1, 1, 1, 1]
    arrays = {"site": site, "bare": site[:, :6], "blank": clicked(site, 0), "degrees": degrees}
    for name, values in (arrays | {"zero": example - [0, 0, 0, 0, 0, 0, 2]}).items():
        np.save(name, values)
    write_las("site.las", site)
    write_las("degrees.las", degrees, crs="EPSG:4326")
    Path("cut.las").write_bytes(Path("site.las").read_bytes()[:-100])
    Path("link.npy").symlink_to("site.npy")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    monkeypatch.delattr(default, "label")
    status, _, errors = run(line)
    assert status == 1
    assert REFUSALS[line] in errors
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize("suffix", ["laz", "ply"])
def test_a_kill_or_a_full_disk_leaves_the_earlier_output(tmp_path, site, suffix):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["fastproto.driver.segmenting", "tests.driver.test_faults", "torch._dynamo"])
    write_las(tmp_path / "site.las", clicked(site).clip(0))
    output = tmp_path / f"out.{suffix}"

    def launch(**fault):
        words, lines = ["segment", f"{tmp_path}/site.las", "--output", str(output)], context.RawValue("q", 0)
        process = context.Process(target=child, args=(words, lines), kwargs=fault)
        process.start()
        process.join()
        return process.exitcode, lines.value

    _, lines = launch()
    whole = output.read_bytes()
    output.write_bytes(b"earlier")
    assert launch(file_limit=len(whole) // 2)[0] == 1
    assert output.read_bytes() == b"earlier"
    for moment in (lines - 3, lines - 12):
        output.write_bytes(b"earlier")
        assert launch(moment=moment)[0] == -9
        assert output.read_bytes() in (b"earlier", whole)
    assert launch()[0] == 0
    assert output.read_bytes() == whole
    assert len(list(tmp_path.iterdir())) == 2


def test_two_processes_share_the_tiles_and_give_the_labels_of_one(tmp_path, site, monkeypatch):
    np.save(tmp_path / "site.npy", clicked(site))
    (tmp_path / "small.py").write_text(
        "import sys\nfrom fastproto.driver import cli\nfrom fastproto.driver.segmenting import default\n"
        "default.TILE = 1000\nsys.exit(cli.main())"
    )
    launch = "--nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    words = f"-m torch.distributed.run {launch} small.py segment site.npy --output out.npy".split()
    more = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "PYTHONPATH": str(ROOT)}
    result = subprocess.run(
        [sys.executable, *words], env=os.environ | more, cwd=tmp_path, capture_output=True, text=True, timeout=600
    )
    assert result.stdout.count("Wrote out.npy") == 1, result.stderr
    monkeypatch.setattr(default, "TILE", 1000)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), np.c_[site[:, :6], segment(clicked(site))])


@pytest.mark.realdata
def test_published_samples_are_labelled_and_come_back_whole(real_data, tmp_path):
    paths = list((real_data / "formats").iterdir())
    assert paths
    for path in paths:
        scan = read_scan(path)
        example = np.c_[scan.xyz, 3 + np.arange(len(scan)) % 2]
        labels = segment(path, example, output=tmp_path / path.name)
        assert np.isin(labels[np.isfinite(scan.xyz).all(axis=1) & ~scan.set_aside()], (3, 4)).all()
        assert_nothing_lost(scan, read_scan(tmp_path / path.name), labels)
