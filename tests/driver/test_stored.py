"""What users stored with earlier releases still opens.

`stored.json` holds, for each kind of run, the header that release 0.1.0 wrote and a digest of its tensors' names,
types and shapes. Its entries never change: another layout needs a new format, and a migration.
"""

import hashlib
import json
from pathlib import Path

import pytest
import safetensors.torch

from fastproto.data.blocks import Blocks
from fastproto.data.datasets import S3DIS
from fastproto.data.description import DESCRIPTION, RECORDS, find_dataset
from fastproto.driver import cli, runs
from fastproto.driver.checkpoints import CHECKPOINT, read_checkpoint
from tests.data.folders import write_raw_s3dis

STORED = json.loads(Path(__file__).with_name("stored.json").read_text())


def layout(tensors):
    listed = sorted(f"{name} {tensor.dtype} {list(tensor.shape)}" for name, tensor in tensors.items())
    return hashlib.sha256("\n".join(listed).encode()).hexdigest()[:16]


def stop_after_one_step(words, monkeypatch):
    def save(self, checkpoint, save=runs.RunFolder.save):
        save(self, checkpoint)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(runs.RunFolder, "save_is_due", lambda self: True)
        patch.setattr(runs.RunFolder, "save", save)
        assert cli.main(words) == 130


@pytest.mark.parametrize("stored", STORED["runs"], ids=lambda stored: stored["name"])
def test_a_stored_run_resumes_and_is_scored(stored, data, encoder_run, stratified_run, tmp_path, monkeypatch):
    shared = ["--data", str(data), "--points", "128", "--device", "cpu"]
    command = stored["command"].format(dgcnn=encoder_run, stratified=stratified_run).split()
    command += [*shared, "--steps", "2", "--output", str(tmp_path)]
    stop_after_one_step(command, monkeypatch)
    tensors, _, settings = read_checkpoint(tmp_path / CHECKPOINT)
    assert layout(tensors) == stored["layout"]

    header = stored["header"]
    if "encoder_weights" in settings:  # The encoder was trained here, and rounding differs between machines.
        header = header | {"settings": header["settings"] | {"encoder_weights": settings["encoder_weights"]}}
    safetensors.torch.save_file(tensors, tmp_path / CHECKPOINT, {"fastproto": json.dumps(header)})
    assert cli.main([*command, "--resume"]) == 0
    assert read_checkpoint(tmp_path / CHECKPOINT).step == 2
    model = ["--checkpoint"] if command[0] == "train" else ["--method", "fps", "--encoder-weights"]
    assert cli.main(["evaluate", *model, str(tmp_path), *shared, "--repeats", "1"]) == 0


def test_a_stored_data_folder_gives_the_same_blocks(tmp_path):
    write_raw_s3dis(tmp_path / "raw", rooms=1)
    data, stored = tmp_path / "data", STORED["data"]
    assert cli.main(["prepare", "s3dis", str(tmp_path / "raw"), str(data), "--workers", "1"]) == 0
    fresh, path = Blocks(data, S3DIS), data / RECORDS / "Area_1_office_0.json"
    record = json.loads(path.read_text())
    path.write_text(json.dumps(stored["room"] | {"sources": record["sources"], "stamps": record["stamps"]}))
    (data / DESCRIPTION).write_text(json.dumps(stored["description"]))

    opened = Blocks(data, find_dataset(None, data))
    assert (opened.fingerprint(), opened.checksum()) == (stored["fingerprint"], fresh.checksum())
    assert cli.main(["prepare", "s3dis", str(tmp_path / "raw"), str(data), "--workers", "1"]) == 0
    assert json.loads(path.read_text()).keys() == record.keys()
