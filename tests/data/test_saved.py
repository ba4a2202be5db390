import os

import h5py
import numpy as np
import pytest
import torch

from fastproto.data.datasets import S3DIS
from fastproto.data.episodes import EvaluationEpisodes, Sampler
from fastproto.data.saved import SavedEpisodes, read_episode
from tests.data.folders import write_coseg_episode, write_episode


@pytest.fixture
def episode(blocks):
    return EvaluationEpisodes(Sampler(blocks, ways=2, shots=2, points=128), 0, 1)[0]


@pytest.mark.parametrize("protocol", ["uniform", "classic"])
def test_episodes_come_back_in_numeric_order_and_the_leak_is_noticed(blocks, tmp_path, protocol):
    episodes = list(EvaluationEpisodes(Sampler(blocks, ways=2, shots=2, protocol=protocol, points=256), 0, 1))
    for episode in episodes:
        write_episode(tmp_path / f"{episode.name}.h5", episode)
    saved = SavedEpisodes(tmp_path, S3DIS)
    assert (saved.ways, saved.shots, saved.points, saved.classes) == (2, 2, 256, S3DIS.test_classes(0))
    assert saved.leaking == (protocol == "classic")
    for read, written in zip(saved, episodes, strict=True):
        assert (read.name, read.classes) == (written.name, written.classes)
        for ours, theirs in zip(read.support + read.query, written.support + written.query, strict=True):
            np.testing.assert_array_equal(ours.points, theirs.points)
            np.testing.assert_array_equal(ours.labels, theirs.labels)


def test_qge_masks_leave_the_other_way_out(episode, tmp_path):
    write_episode(tmp_path / "0.h5", episode, masks=np.resize([0, 1, 2, 0], (4, 128)))
    support = read_episode(tmp_path / "0.h5", S3DIS).support
    assert [cloud.labels[:4].tolist() for cloud in support] == [[0, 1, -1, 0]] * 2 + [[0, -1, 2, 0]] * 2


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("query_labels", None, "lacks query_labels"),
        ("query_labels", np.full((2, 128), 3), "outside 0 to 2"),
        ("query_ptclouds", np.zeros((2, 128, 6)), r"expected \(N, K, P, 9\)"),
        ("query_ptclouds", np.full((2, 128, 9), np.nan), "NaN"),
        ("sampled_classes", [3, 19], "not distinct ids of s3dis"),
        ("support_masks", np.zeros((2, 2, 128), int), "no foreground"),
    ],
)
def test_bad_episode_names_the_file(episode, tmp_path, name, value, message):
    write_episode(tmp_path / "7.h5", episode)
    with h5py.File(tmp_path / "7.h5", "a") as file:
        del file[name]
        if value is not None:
            file[name] = value
    with pytest.raises(ValueError, match=f"7.h5.*{message}"):
        SavedEpisodes(tmp_path, S3DIS)


def test_folder_without_episodes_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"no \.h5 episodes"):
        SavedEpisodes(tmp_path, S3DIS)
    (tmp_path / "0.h5").write_text("not HDF5")
    with pytest.raises(ValueError, match=r"0\.h5 cannot be read"):
        SavedEpisodes(tmp_path, S3DIS)


def test_cosegs_episodes_come_back_with_their_own_sizes(blocks, tmp_path):
    episodes = list(EvaluationEpisodes(Sampler(blocks, ways=2, shots=2, protocol="corrected"), 0, 1))
    for episode in episodes:
        write_coseg_episode(tmp_path / f"{episode.name}.pt", episode)
    saved = SavedEpisodes(tmp_path, S3DIS, workers=2)
    assert (saved.ways, saved.shots, saved.classes, saved.leaking) == (2, 2, S3DIS.test_classes(0), False)
    for read, written in zip(saved, episodes, strict=True):
        for ours, theirs in zip(read.support + read.query, written.support + written.query, strict=True):
            np.testing.assert_allclose(ours.points, theirs.points, rtol=1e-6)
            np.testing.assert_array_equal(ours.labels, theirs.labels)


@pytest.mark.parametrize(
    "change",
    [{"query_feat": 3}, {"query_label": []}, {"query_feat": [torch.zeros(128, 3)] * 2}, {"sampled_classes": 3}],
)
def test_bad_coseg_episode_names_the_file(episode, tmp_path, change):
    write_coseg_episode(tmp_path / "7.pt", episode, **change)
    with pytest.raises(ValueError, match=r"7\.pt.*expected lists"):
        SavedEpisodes(tmp_path, S3DIS)


def test_code_in_an_episode_does_not_run(episode, tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write_coseg_episode(tmp_path / "0.pt", episode, sampled_classes=Call())
    with pytest.raises(ValueError, match=r"0\.pt holds \w+\.mkdir"):
        SavedEpisodes(tmp_path, S3DIS)
    assert not (tmp_path / "ran").exists()
