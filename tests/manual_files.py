"""A small stand-in for each file and folder that the manual's commands read."""

import hashlib
from functools import partial

import numpy as np
import torch

from fastproto.data.scans import convert_scan
from fastproto.data.scans.array import ArrayScan
from fastproto.driver import published
from tests.coseg.literal import few_shot_state
from tests.data.folders import striped_room, write_raw_s3dis, write_raw_scannet, write_room
from tests.driver.test_published import episodic, pretrained
from tests.scans import clicked


def write_scan(path, *, labelled=lambda room: room):
    room = striped_room(length=2)
    room[:, 6] = np.array([1, 2, 5, 6])[room[:, 6].astype(int) % 4]
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        labels = labelled(room)[:, 6].astype(int)
        convert_scan(ArrayScan("", room[:, :6]), path).write(file, labels, np.ones(len(room)))


def write_data(path):
    for seed in range(3):
        write_room(path, f"corridor_{seed}", striped_room(seed))


def write_published(make, fold, path):
    """The caller restores the table of known files."""
    torch.save(make(), path)
    published._KNOWN[hashlib.sha256(path.read_bytes()).hexdigest()[:16]] = "s3dis", fold


WRITERS = {
    **dict.fromkeys(
        ("room.laz", "labelled_room.laz", "site.laz", "example.laz", "room.ply", "example.ply"), write_scan
    ),
    "clicked.ply": partial(write_scan, labelled=clicked),
    "plant-scans": lambda path: write_scan(path / "hall.ply"),
    "S3DIS": write_data,
    "Stanford3dDataset_v1.2_Aligned_Version": partial(write_raw_s3dis, rooms=1, make=striped_room),
    "scannet-v2": write_raw_scannet,
    "dgcnn_s3dis_S0.tar": partial(write_published, lambda: {"params": pretrained()}, 0),
    "dgcnn_s3dis_S1.tar": partial(write_published, lambda: {"params": pretrained()}, 1),
    "qge_s3dis_S0.tar": partial(write_published, episodic, 0),
    "model_best.pth": lambda path: torch.save({"state_dict": few_shot_state(layers=1)}, path),
}
