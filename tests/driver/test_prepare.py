import errno
import os
import shutil

import numpy as np
import pytest

from fastproto.data import blocks as blocks_module
from fastproto.data.blocks import BLOCKS, ROOMS, Blocks
from fastproto.data.datasets import S3DIS, SCANNET
from fastproto.data.description import find_dataset
from fastproto.driver import cli
from fastproto.driver.evaluate import evaluate, format_scores
from fastproto.driver.prepare import prepare
from fastproto.driver.train import pretrain, train
from tests.data.folders import striped_room, write_raw_s3dis, write_raw_scannet, write_room


def arrays(data):
    return {str(path.relative_to(data)): path.read_bytes() for path in data.rglob("*.npy")}


@pytest.fixture
def raw(tmp_path):
    write_raw_s3dis(tmp_path / "raw", rooms=2)
    return tmp_path / "raw"


def test_s3dis_gives_the_rooms_and_the_blocks_that_cutting_them_gives(raw, tmp_path):
    prepare("s3dis", raw, tmp_path / "data", workers=1)
    room, expected = np.load(tmp_path / "data" / ROOMS / "Area_1_office_1.npy"), striped_room(1, length=3).round(3)
    assert room.dtype == np.float64
    np.testing.assert_array_equal(np.unique(room, axis=0), np.unique(expected, axis=0))
    assert (tmp_path / "data/meta/s3dis_classnames.txt").read_text().split() == list(S3DIS.class_names)

    shutil.copytree(tmp_path / "data" / ROOMS, tmp_path / "rooms" / ROOMS)
    ready, cut = Blocks(tmp_path / "data", S3DIS), Blocks(tmp_path / "rooms", S3DIS)
    assert (len(ready), ready.fingerprint(), ready.checksum()) == (6, cut.fingerprint(), cut.checksum())
    assert all(np.array_equal(ready[index], cut[index]) for index in range(6))


def test_known_defects_workers_and_directory_order_change_nothing(raw, tmp_path, monkeypatch):
    objects = raw / "Area_1/office_0/Annotations"
    (objects / "wall_2.txt").write_text("-7.0 11.5 2.5 185 187 182\n-7.0 11.5 2.6 103.000000 1 2\n")
    prepare("s3dis", raw, tmp_path / "clean", workers=2)

    (objects / "wall_2.txt").write_bytes(b"\n-7.0 11.5 2.5 185\x00187 182\r\n-7.0 11.5 2.6 103.0\x100000 1 2\r\n\n")
    (objects / "clutter_1.txt").rename(objects / "clutter_1 (1).txt")
    (objects / "._wall_1.txt").write_bytes(b"\0\5\26\7")
    (objects / "sofa_1.txt").touch()
    (objects.parent / "office_0.txt").write_bytes(b"1.\x1a 2")
    (raw / "Area_1/Area_1_alignmentAngle.txt").write_text("office_0 90")
    listdir = os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: sorted(listdir(path), reverse=True))
    prepare("s3dis", raw, tmp_path / "mended", workers=1)
    assert arrays(tmp_path / "mended") == arrays(tmp_path / "clean")


def test_stairs_are_clutter(raw, tmp_path):
    (raw / "Area_1/office_0/Annotations/stairs_1.txt").write_text("-7 11.5 9 1 2 3\n")
    prepare("s3dis", raw / "Area_1", tmp_path / "data", workers=1)
    assert [-7, 11.5, 9, 1, 2, 3, 12] in np.load(tmp_path / "data" / ROOMS / "Area_1_office_0.npy").tolist()


def test_unreadable_room_is_named_and_the_rest_is_kept(raw, tmp_path):
    data, broken = tmp_path / "data", raw / "Area_1/office_0/Annotations/wall_1.txt"
    whole = broken.read_bytes()
    broken.write_bytes(whole[:-14])
    with pytest.raises(ValueError, match=r"wall_1\.txt is truncated.*1 of 2 rooms"):
        prepare("s3dis", raw, data, workers=1)
    with pytest.raises(ValueError, match="only partly prepared"):
        pretrain(data, tmp_path / "run", dataset="s3dis", fold=0)
    kept = (data / ROOMS / "Area_1_office_1.npy").stat()
    broken.write_bytes(whole)
    prepare("s3dis", raw, data, workers=1)
    assert (data / ROOMS / "Area_1_office_1.npy").stat().st_ino == kept.st_ino
    assert find_dataset(None, data) == S3DIS


def test_second_call_follows_the_source_and_mends_the_folder(raw, tmp_path):
    prepare("s3dis", raw, tmp_path / "data", workers=1)
    (raw / "Area_1/office_0/Annotations/beam_1.txt").unlink()
    (tmp_path / "data" / BLOCKS / "Area_1_office_1_block_1.npy").unlink()
    for name in ("data", "fresh"):
        prepare("s3dis", raw, tmp_path / name, workers=1)
    assert arrays(tmp_path / "data") == arrays(tmp_path / "fresh")


def test_recorded_counts_spare_reading_until_a_block_changes(raw, tmp_path, monkeypatch):
    prepare("s3dis", raw, tmp_path / "data", workers=1)
    path = tmp_path / "data" / BLOCKS / "Area_1_office_0_block_0.npy"
    np.save(path, np.load(path)[:1200])
    opened, open_file = [], blocks_module.open_array
    monkeypatch.setattr(blocks_module, "open_array", lambda path: opened.append(path) or open_file(path))
    assert Blocks(tmp_path / "data", S3DIS).sizes[0] == 1200
    assert opened == [path]


def test_full_disk_damages_nothing(raw, tmp_path, monkeypatch):
    prepare("s3dis", raw, tmp_path / "whole", workers=1)
    room_left = iter(range(7))

    def fsync(descriptor):
        if next(room_left, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(OSError, match=r"No space left.*office_1"):
            prepare("s3dis", raw, tmp_path / "data", workers=1)
    assert arrays(tmp_path / "data").items() < arrays(tmp_path / "whole").items()
    prepare("s3dis", raw, tmp_path / "data", workers=1)
    assert arrays(tmp_path / "data") == arrays(tmp_path / "whole")


def test_other_rooms_are_never_replaced_or_mixed_in(raw, tmp_path):
    write_room(tmp_path / "theirs", "Area_1_office_0", striped_room(length=1))
    before = arrays(tmp_path / "theirs")
    with pytest.raises(ValueError, match="from elsewhere"):
        prepare("s3dis", raw, tmp_path / "theirs", workers=1)
    assert arrays(tmp_path / "theirs") == before
    prepare("s3dis", raw, tmp_path / "ours", workers=1)
    shutil.rmtree(raw / "Area_1/office_1")
    with pytest.raises(ValueError, match="office_1, which the source does not"):
        prepare("s3dis", raw, tmp_path / "ours", workers=1)


def test_scannet_room_is_its_groups_segment_by_segment(tmp_path):
    groups = [("office chair", [30, 0]), ("lamp", [10, 99]), ("unheard of", [40]), ("wall", [0])]
    vertices, segments = write_raw_scannet(tmp_path / "raw", groups)
    (tmp_path / "raw/scans_test/scene0707_00").mkdir(parents=True)
    prepare("scannet", tmp_path / "raw", tmp_path / "data", workers=1)
    parts = [(30, 3), (0, 3), (10, 0), (40, 0), (0, 1)]
    expected = [[*vertex, label] for segment, label in parts for vertex in vertices[segments == segment]]
    np.testing.assert_array_equal(np.load(tmp_path / "data" / ROOMS / "scene0001_00.npy"), expected)
    (tmp_path / "raw/scannetv2-labels.combined.tsv").unlink()
    with pytest.raises(ValueError, match="--label-table"):
        prepare("scannet", tmp_path / "raw", tmp_path / "data", workers=1)


@pytest.fixture
def scans(tmp_path):
    """Two rooms in map coordinates, labelled 7, 42, 300 and 1000 with some -1."""
    (tmp_path / "scans/north").mkdir(parents=True)
    rooms = [striped_room(seed, length=6) + np.array([5e5, 5e6, 0, 0, 0, 0, 0]) for seed in range(2)]
    for room in rooms:
        room[:, 6] = np.where(room[:, 6] == 12, -1, np.array([7, 42, 300, 1000])[room[:, 6].astype(int) % 4])
    np.save(tmp_path / "scans/hall.npy", rooms[0])
    np.savetxt(tmp_path / "scans/north/hall.csv", rooms[1], "%.12g", ",", header="x,y,z,r,g,b,label", comments="")
    return tmp_path / "scans"


def test_own_scans_go_through_every_command_under_their_own_names(scans, tmp_path):
    data, small = tmp_path / "data", {"points": 128, "device": "cpu"}
    names = ["--classes", "7=pipe,42=Valve,300=cable tray,1000=duct", "--fold", "cable tray,valve", "--workers", "1"]
    assert cli.main(["prepare", "scans", str(scans), str(data), *names]) == 0
    assert find_dataset(None, data) == ("scans", ("pipe", "Valve", "cable tray", "duct"), ((2, 1), (0, 3)))
    assert np.unique(np.load(data / ROOMS / "north_hall.npy")[:, 6]).tolist() == [-1, 0, 1, 2, 3]
    pretrain(data, tmp_path / "encoder", fold=0, steps=2, batch_size=2, **small)
    train(data, tmp_path / "warm", encoder_weights=tmp_path / "encoder", steps=2, **small)
    report = evaluate(checkpoint=tmp_path / "warm", data=data, repeats=2, **small).report
    assert list(report["classes"]) == ["cable tray", "Valve"]
    with pytest.raises(ValueError, match="was trained on pipe, duct"):
        evaluate(checkpoint=tmp_path / "warm", data=data, fold=1, **small)
    with pytest.raises(ValueError, match="prepared as scans, not s3dis"):
        evaluate(checkpoint=tmp_path / "warm", data=data, dataset="s3dis", **small)


def test_own_scans_need_no_options_and_may_hold_their_data_folder(scans):
    for _ in range(2):
        prepare("scans", scans, scans / "data", workers=1)
    names = ("class 7", "class 42", "class 300", "class 1000")
    assert find_dataset(None, scans / "data") == ("scans", names, ((0, 2), (1, 3)))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("scans {scans} {data} --classes 7=pipe,42=valve", "label 300; add it to --classes"),
        ("scans {scans} {data} --classes 7=pipe,7=valve", "exactly one name"),
        ("scans {scans} {data} --classes 7=pipe,42=Pipe", "distinct names"),
        ("scans {scans} {data} --classes 7=pipe", "another to train on"),
        ("scans {scans} {data} --classes a,b --fold c", "--fold names c"),
        ("scans {scans} {data} --classes a,b --fold a --fold a,b", "a twice"),
        ("scans {scans} {data} --label-field kind", "no field kind"),
        ("scans {scans} {data} --scale 1000", "must be in metres"),
        ("scans {scans}/nowhere {data}", "does not exist"),
        ("scans {scans} {scans}/hall.npy", "not a writable folder"),
        ("s3dis {scans} {data}", "holds no Area_"),
        ("s3dis {scans} {data} --scale 2", "not for s3dis"),
        ("scannet {scans} {data}", "holds no scans/scene"),
    ],
)
def test_mistake_ends_in_one_line(line, cause, scans, tmp_path, capsys):
    try:
        status = cli.main(["prepare", *line.format(scans=scans, data=tmp_path / "data").split(), "--workers", "1"])
    except SystemExit as stop:
        status = stop.code
    (error,) = capsys.readouterr().err.splitlines()
    assert status
    assert cause in error


@pytest.mark.realdata
def test_one_raw_scannet_scan_gives_a_score_that_names_what_it_lacks(real_data, tmp_path):
    data, small = tmp_path / "data", {"points": 256, "device": "cpu"}
    prepare("scannet", real_data / "scannet", data, workers=1)
    pretrain(data, tmp_path / "encoder", fold=0, steps=2, **small)
    train(data, tmp_path / "warm", encoder_weights=tmp_path / "encoder", steps=4, **small)
    report = evaluate(checkpoint=tmp_path / "warm", data=data, repeats=2, **small).report
    assert "floor" in report["classes"]
    assert "bathtub" in report["left_out"]
    assert sorted([*report["classes"], *report["left_out"]]) == SCANNET.names(SCANNET.test_classes(0))
    assert "is no benchmark score" in format_scores(report)
