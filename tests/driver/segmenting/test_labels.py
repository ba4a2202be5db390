"""What the labels depend on, and what they do not."""

import numpy as np
import pytest
import torch

from fastproto import segment
from fastproto.data.rooms import generate_room
from fastproto.driver.checkpoints import CHECKPOINT, read_checkpoint, write_checkpoint
from fastproto.driver.segmenting import default, trained
from fastproto.driver.segmenting.tiles import split_into_tiles
from tests.scans import clicked, mean_iou


def test_a_room_is_known_again_at_another_density_and_bearing(rooms):
    query = generate_room(0, 500)
    query[:, :2] = query[:, :2] @ np.array([[0.8, 0.6], [-0.6, 0.8]])
    assert mean_iou(segment(query[:, :6], rooms[0]), query[:, 6]) > 80


def test_one_room_teaches_another_in_other_colours(rooms):
    assert np.mean(segment(rooms[1][:, :6], rooms[0]) == rooms[1][:, 6]) > 0.8


@pytest.mark.parametrize("width", [3, 6])
def test_a_few_labels_with_any_ids_are_kept_and_completed(site, width):
    truth = np.array([0, 0, -7, 0, 0, 10**9, 42])[site[:, 6].astype(int)]
    sparse = clicked(np.c_[site[:, :width], truth])
    wrong = np.flatnonzero((truth == -7) & (sparse[:, -1] == -1))[0]
    sparse[wrong, -1] = 42
    labels, confidence = segment(sparse, return_confidence=True)
    given = sparse[:, -1] != -1
    np.testing.assert_array_equal(labels[given], sparse[given, -1])
    assert (confidence[given] == 1).all()
    assert mean_iou(labels + 7, truth + 7) > 80
    assert 0 < confidence[labels != truth].mean() < confidence[labels == truth].mean() <= 1


def test_each_support_may_teach_its_own_classes(site, example):
    supports = [np.c_[example[:, :6], np.where(example[:, 6] == left, -1, example[:, 6])] for left in (5, 6)]
    assert mean_iou(segment(site[:, :6], supports), site[:, 6]) > 90


def test_the_querys_labels_colour_depth_and_array_type_change_nothing(site, example):
    expected = segment(site[:, :6], example)
    for query in (
        site,
        np.c_[site[:, :6], site[::-1, 6]],
        site[:, :6] * [1, 1, 1, 257, 257, 257],
        torch.tensor(site[:, :6] / [1, 1, 1, 255, 255, 255], requires_grad=True),
    ):
        np.testing.assert_array_equal(segment(query, example), expected)


def test_the_callers_torch_settings_change_nothing(site, example):
    expected = segment(site, example)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu"), torch.device("meta"):
            np.testing.assert_array_equal(segment(site, example), expected)
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_origin_unit_and_vertical_axis_hardly_matter(site, example):
    expected, millimetres = segment(site, example), np.array([1000, 1000, 1000, 1, 1, 1, 1])
    feet, y_up = np.array([1 / 0.3048] * 3 + [1] * 4), [1, 2, 0, 3, 4, 5, 6]
    for labels in (
        segment(site - [870_000, 6_617_000, 0, 0, 0, 0, 0], example),
        segment(site * millimetres, example * millimetres),
        segment(site * millimetres, example),
        segment(site, example * millimetres),
        segment(site * feet, example, scale=[0.3048, 1]),
        segment(site[:, y_up], example[:, y_up], up="y"),
    ):
        assert np.mean(labels == expected) > 0.999


def test_points_without_a_position_come_back_unlabelled_and_strays_do_no_harm(site, example):
    expected, odd = segment(site, example), site[:5].copy()
    odd[:3, 0], odd[3:, :3] = (np.nan, np.inf, 3.4e38), [[0], [1e9]]
    labels, confidence = segment(np.r_[odd, site], example, unlabelled=-9, return_confidence=True)
    assert (labels[:3] == -9).all()
    assert not confidence[:3].any()
    assert np.mean(labels[5:] == expected) > 0.98


def test_intensity_is_used_at_any_scale_where_both_scans_have_it(site):
    stripes = site[:, 0] // 7 % 2
    scan, columns = np.c_[site[:, :3], 100 + 80 * stripes + site[:, 3] / 10, stripes], "x,y,z,intensity,label"
    example, query = scan[site[:, 1] < 6_617_025], scan[site[:, 1] >= 6_617_025]
    assert np.mean(segment(query[:, :4] * [1, 1, 1, 256], example, columns=columns) == query[:, 4]) > 0.97


@pytest.mark.parametrize("seed", range(12))
def test_degenerate_scans_get_taught_labels(seed):
    rng = np.random.default_rng(seed)

    def scan():
        count = rng.choice([2, 3, 9, 200])
        xyz = rng.normal(size=(count, 3)) * rng.choice([0, 1e-3, 1, 1e4], 3)
        return np.c_[xyz[rng.integers(count, size=count)], rng.integers(0, 256, (count, 3)), 3 + np.arange(count) % 2]

    labels, confidence = segment(scan()[rng.integers(2) :, :6], scan(), return_confidence=True)
    assert np.isin(labels, (3, 4)).all()
    assert ((confidence > 0.49) & (confidence <= 1)).all()


@pytest.mark.parametrize("seed", range(3))
def test_tiles_cover_each_point_once_and_hold_all_that_is_near(seed):
    xyz = torch.tensor(np.random.default_rng(seed).normal(size=(600, 3)) * [9, 4, 1]).round(decimals=seed).float()
    tiles = split_into_tiles(xyz, 50, 1.5)
    assert torch.cat([tile.rows[: tile.core] for tile in tiles]).sort().values.tolist() == list(range(600))
    for rows, core in tiles:
        near = (torch.cdist(xyz.double(), xyz[rows[:core]].double()).amin(1) < 1.499).nonzero()
        assert core <= 50
        assert torch.isin(near, rows).all()


@pytest.mark.parametrize("own", [False, True])
def test_tiles_leave_no_seams(rooms, monkeypatch, own):
    scans = (clicked(rooms[1]),) if own else rooms
    whole, sure = segment(*scans, return_confidence=True)
    monkeypatch.setattr(default, "TILE", 3000)
    tiled, confidence = segment(*scans, return_confidence=True)
    assert np.mean(tiled == whole) > 0.998
    assert np.abs(confidence - sure).mean() < 0.005


@pytest.fixture
def corner(rooms):
    room = rooms[0][(rooms[0][:, :2] < 1.4).all(axis=1) & (rooms[0][:, 6] < 3)]
    return np.c_[room[:, :6], 10 * room[:, 6]]


@pytest.mark.parametrize("name", ["encoder_run", "warm_run", "stratified_run"])
def test_a_checkpoint_labels_every_point_in_either_way(request, corner, name):
    options = {"checkpoint": request.getfixturevalue(name), "device": "cpu"}
    for labels in (segment(corner[:, :6], corner, **options), segment(clicked(corner), **options)):
        assert mean_iou(labels, corner[:, 6]) > 60


def test_a_checkpoints_labels_depend_neither_on_tiles_nor_on_the_querys_labels(corner, warm_run, monkeypatch):
    whole = segment(corner[:, :6], corner, checkpoint=warm_run, device="cpu")
    monkeypatch.setattr(trained, "TILE", 400)
    monkeypatch.setattr(trained, "TILE_SQUARES", 1)
    np.testing.assert_array_equal(segment(corner, corner, checkpoint=warm_run, device="cpu"), whole)
    with pytest.raises(ValueError, match="--scale"):
        segment(corner * [1000, 1000, 1000, 1, 1, 1, 1], corner, checkpoint=warm_run, device="cpu")


def test_coseg_is_refused(corner, warm_run, tmp_path):
    checkpoint = read_checkpoint(warm_run / CHECKPOINT)
    write_checkpoint(tmp_path / CHECKPOINT, checkpoint._replace(settings=checkpoint.settings | {"method": "coseg"}))
    with pytest.raises(ValueError, match="COSeg, which is tied to its number of classes"):
        segment(corner, corner, checkpoint=tmp_path)
