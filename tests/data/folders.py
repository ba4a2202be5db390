"""Small data folders and episode files for tests."""

import json

import h5py
import numpy as np
import torch

from fastproto.data.blocks import ROOMS
from fastproto.data.datasets import S3DIS


def write_room(data, name, room):
    (data / ROOMS).mkdir(parents=True, exist_ok=True)
    np.save(data / ROOMS / f"{name}.npy", room)


def recolour_one_point(data):
    room = np.load(min((data / ROOMS).iterdir()), "r+")
    room[77, 3] += 1
    room.flush()


def striped_room(seed=0, length=26):
    """A corridor whose metre i is a third class i mod 13, a third the next class, and a third clutter."""
    rng = np.random.default_rng(seed)
    xyz = rng.uniform(0, (length, 1, 3), (length * 1500, 3))
    xyz[0] = 0
    band = xyz[:, 2].astype(int)
    labels = np.where(band == 2, 12, (xyz[:, 0].astype(int) + band) % 13)
    colours = np.random.default_rng(0).uniform(30, 225, (13, 3))[labels] + rng.uniform(-30, 30, xyz.shape)
    return np.column_stack([xyz + np.array([-7.5, 11.25, 2]), colours.round(), labels])


def write_episode(path, episode, masks=None):
    """Save an episode as the releases do, with AttMPTI's binary masks unless others are given."""
    ways, points = len(episode.classes), len(episode.query[0].labels)
    if masks is None:
        masks = np.stack([cloud.labels > 0 for cloud in episode.support])
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file["support_ptclouds"] = np.stack([cloud.points for cloud in episode.support]).reshape(ways, -1, points, 9)
        file["support_masks"] = masks.reshape(ways, -1, points).astype(np.int32)
        file["query_ptclouds"] = np.stack([cloud.points for cloud in episode.query])
        file["query_labels"] = np.stack([cloud.labels for cloud in episode.query])
        file["sampled_classes"] = np.array(episode.classes, dtype=np.int32)


def write_coseg_episode(path, episode, **changes):
    content = {
        "support_feat": [torch.tensor(cloud.points[:, :6]) for cloud in episode.support],
        "support_label": [torch.tensor(cloud.labels > 0).int() for cloud in episode.support],
        "query_feat": [torch.tensor(cloud.points[:, :6]) for cloud in episode.query],
        "query_label": [torch.tensor(cloud.labels) for cloud in episode.query],
        "sampled_classes": np.array(episode.classes),
    }
    torch.save(content | changes, path)


def write_raw_s3dis(source, rooms, make=lambda seed: striped_room(seed, length=3)):
    for seed in range(rooms):
        room, folder = make(seed).round(3), source / f"Area_1/office_{seed}/Annotations"
        folder.mkdir(parents=True)
        for label in np.unique(room[:, 6]).astype(int):
            np.savetxt(
                folder / f"{S3DIS.class_names[label]}_1.txt", room[room[:, 6] == label, :6], "%.3f %.3f %.3f %d %d %d"
            )


def write_raw_scannet(source, groups=(("wall", [0, 10, 20]), ("office chair", [30, 40]))):
    """Return the one scene's vertices and their segments."""
    scene = source / "scans/scene0001_00"
    scene.mkdir(parents=True)
    vertices, segments = striped_room(length=1)[:, :6].round(2), np.arange(1500) % 5 * 10
    properties = [*(f"double {axis}" for axis in "xyz"), *(f"uchar {channel}" for channel in ("red", "green", "blue"))]
    header = ["ply", "format ascii 1.0", "element vertex 1500", *(f"property {entry}" for entry in properties)]
    np.savetxt(
        scene / "scene0001_00_vh_clean_2.ply", vertices, "%g", header="\n".join([*header, "end_header"]), comments=""
    )
    (scene / "scene0001_00_vh_clean_2.0.010000.segs.json").write_text(json.dumps({"segIndices": segments.tolist()}))
    (scene / "scene0001_00.aggregation.json").write_text(
        json.dumps({"segGroups": [{"label": label, "segments": listed} for label, listed in groups]})
    )
    table = "id\traw_category\tnyu40class\n1\twall\twall\n2\toffice chair\tchair\n3\tlamp\tlamp\n"
    (source / "scannetv2-labels.combined.tsv").write_text(table)
    return vertices, segments
