import errno
import os

import pytest
import safetensors.torch
import torch

from fastproto.driver import checkpoints
from fastproto.driver.checkpoints import CHECKPOINT, Checkpoint, read_checkpoint, read_weights, write_checkpoint


def test_run_holds_its_encoder_options_and_base_classes(warm_run, encoder_run):
    weights = read_weights(warm_run)
    assert (weights.method, weights.encoder_features, weights.dataset, weights.fold) == ("warm", "edges", "s3dis", 0)
    assert weights.base_classes == ["floor", "wall", "window", "door", "table", "sofa"]
    assert (weights.method_options["tokens"], weights.method_options["alignment"]) == (8, "whiten")
    torch.testing.assert_close(weights.backbone, read_weights(encoder_run / CHECKPOINT).backbone, rtol=0, atol=0)


def test_full_disk_keeps_the_earlier_checkpoint(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_checkpoint(tmp_path / CHECKPOINT, Checkpoint({"x": torch.ones(3)}, 1, {}))
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        write_checkpoint(tmp_path / CHECKPOINT, Checkpoint({"x": torch.zeros(3)}, 2, {}))
    assert read_checkpoint(tmp_path / CHECKPOINT).step == 1
    assert [path.name for path in tmp_path.iterdir()] == [CHECKPOINT]


def test_later_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "FORMAT", 99)
        write_checkpoint(tmp_path / CHECKPOINT, Checkpoint({}, 0, {}))
    with pytest.raises(ValueError, match=r"format 99.*upgrade"):
        read_weights(tmp_path)


def test_other_files_are_refused_by_name(tmp_path, warm_run):
    with pytest.raises(ValueError, match="not a run folder"):
        read_weights(tmp_path)
    safetensors.torch.save_file({"x": torch.ones(1)}, tmp_path / "foreign")
    (tmp_path / "cut").write_bytes((warm_run / CHECKPOINT).read_bytes()[:-10])
    (tmp_path / "empty").touch()
    for name in ("foreign", "cut", "empty"):
        with pytest.raises(ValueError, match=name):
            read_weights(tmp_path / name)
