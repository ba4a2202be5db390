import gc
import math
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fastproto.data import blocks as module
from fastproto.data.blocks import BLOCKS, ROOMS, Blocks, cut_room
from fastproto.data.datasets import S3DIS
from tests.data.folders import striped_room, write_room


def literal_blocks(room):
    room = np.column_stack([room[:, :3] - room[:, :3].min(axis=0), room[:, 3:]])
    x, y = room[:, 0], room[:, 1]
    windows = [(i, j) for i in range(math.ceil(x.max() - 1) + 1) for j in range(math.ceil(y.max() - 1) + 1)]
    blocks = [room[(i <= x) & (x <= i + 1) & (j <= y) & (y <= j + 1)] for i, j in windows]
    return [block for block in blocks if len(block) >= 1000]


def test_border_points_belong_to_both_blocks_and_sparse_blocks_are_dropped():
    xy = np.repeat([[0, 0], [1, 0.5], [1.5, 0.5], [2.5, 0.5]], [400, 600, 400, 999], axis=0)
    assert [rows.tolist() for rows in cut_room(xy)] == [list(range(1000)), list(range(400, 1400))]


@pytest.mark.parametrize("row_memory", [1, module.ROW_MEMORY])
def test_rooms_and_ready_blocks_give_the_same_list(tmp_path, monkeypatch, row_memory):
    monkeypatch.setattr(module, "ROW_MEMORY", row_memory)
    (tmp_path / "ready" / BLOCKS).mkdir(parents=True)
    expected = {}
    for seed, name in enumerate(["office_10", "office_1", "office_1_b"]):
        room = striped_room(seed, length=12)
        if seed == 2:
            room[:, :2] = (room[:, :2] * (0.25, 3.3)).round(2)
        write_room(tmp_path / "rooms", name, room)
        expected[name] = literal_blocks(room)
        for number, block in reversed(list(enumerate(expected[name]))):
            np.save(tmp_path / "ready" / BLOCKS / f"{name}_block_{number}.npy", block)
    before = sorted(tmp_path.rglob("*"))

    cut, ready = Blocks(tmp_path / "rooms", S3DIS), Blocks(tmp_path / "ready", S3DIS)
    assert cut.names == ready.names
    assert (cut.fingerprint(), cut.checksum()) == (ready.fingerprint(), ready.checksum())
    in_order = [block for name in sorted(expected) for block in expected[name]]
    assert len(cut) == len(in_order)
    for index, block in enumerate(in_order):
        np.testing.assert_array_equal(cut[index], block)
        np.testing.assert_array_equal(ready[index], block)
    assert sorted(tmp_path.rglob("*")) == before


def test_eligibility_is_strictly_above_5_percent_and_100_points(tmp_path):
    (tmp_path / BLOCKS).mkdir(parents=True)
    for number, (size, count) in enumerate([(1000, 100), (1000, 101), (4019, 200), (4019, 201)]):
        block = np.zeros((size, 7))
        block[:count, 6] = 8
        np.save(tmp_path / BLOCKS / f"room_block_{number}.npy", block)
    assert Blocks(tmp_path, S3DIS).eligible(8).tolist() == [1, 3]


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [(0, np.nan, "NaN"), (4, 4000, "colours"), (6, 13, "class id 13"), (6, 0.5, "class id 0.5"), (6, -2, "id -2")],
)
def test_bad_values_name_the_file(tmp_path, column, value, message):
    room = striped_room(length=1)
    room[5, column] = value
    write_room(tmp_path, "attic", room)
    with pytest.raises(ValueError, match=f"attic.npy.*{message}"):
        Blocks(tmp_path, S3DIS)


@pytest.mark.parametrize(
    ("room", "message"),
    [
        (np.zeros((2000, 6)), r"expected \(points, 7\)"),
        (np.array([{"pickled": 1}]), "not a .npy file of numbers"),
        (striped_room(length=1) * (1000, 1000, 1000, 1, 1, 1, 1), "in metres"),
    ],
)
def test_unusable_rooms_are_refused(tmp_path, room, message):
    write_room(tmp_path, "attic", room)
    with pytest.raises(ValueError, match=message):
        Blocks(tmp_path, S3DIS)


@pytest.mark.parametrize("size", [0, 20, 5000])
def test_truncated_room_is_refused(tmp_path, size):
    write_room(tmp_path, "attic", striped_room(length=1))
    path = tmp_path / ROOMS / "attic.npy"
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(ValueError, match=r"attic\.npy is truncated"):
        Blocks(tmp_path, S3DIS)


def test_empty_folder_names_both_layouts(tmp_path):
    with pytest.raises(ValueError, match=r"scenes/data.*blocks_bs1_s1/data"):
        Blocks(tmp_path, S3DIS)


def test_threads_open_files_while_the_collector_lets_them_switch(tmp_path):
    def pause(phase, _):
        time.sleep(1e-5)

    def opened(depth):
        return opened(depth - 1) if depth else module.open_array(tmp_path / "room.npy").shape

    np.save(tmp_path / "room.npy", np.zeros((2, 7)))
    thresholds = gc.get_threshold()
    gc.set_threshold(10)
    gc.callbacks.append(pause)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert set(pool.map(opened, [1, 2, 3, 4, 5] * 60)) == {(2, 7)}
    finally:
        gc.callbacks.remove(pause)
        gc.set_threshold(*thresholds)
