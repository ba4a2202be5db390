"""Start-up, `prepare`, and the share of a command's time that is spent inside the model."""

import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from bench.measure import best_time
from fastproto.data.rooms import generate_room
from fastproto.driver import loop, models
from fastproto.driver.demo import write_rooms
from fastproto.driver.evaluate import evaluate
from fastproto.driver.prepare import prepare
from fastproto.driver.train import pretrain, train
from tests.data.folders import write_raw_s3dis

pytestmark = pytest.mark.usefixtures("cpu_only")


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, check=True, cwd=Path(__file__).parents[1])


def test_help(report):
    report(1e3 * best_time(lambda: python("-m", "fastproto", "--help")), "limit", 300, unit="ms", target=1)


def test_import_beyond_torch(report):
    code = "import time, torch; start = time.perf_counter(); import fastproto.warm; print(time.perf_counter() - start)"
    report(1e3 * min(float(python("-c", code).stdout) for _ in range(3)), "limit", 150, unit="ms", target=1)


def test_prepare(compare, tmp_path):
    """The peer only reads and saves the rooms, as the published scripts do before they cut blocks."""
    write_raw_s3dis(tmp_path / "raw", 6, lambda seed: generate_room(seed, density=4000))

    def ours():
        shutil.rmtree(tmp_path / "data", ignore_errors=True)
        prepare("s3dis", tmp_path / "raw", tmp_path / "data")

    def peer():
        for folder in (tmp_path / "raw").glob("*/*/Annotations"):
            np.save(tmp_path / "room.npy", np.concatenate([np.loadtxt(path, ndmin=2) for path in folder.glob("*.txt")]))

    compare(ours, loadtxt_alone=peer)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("commands")
    write_rooms(folder, 6)
    pretrain(folder, folder / "encoder", dataset="s3dis", fold=0, steps=3, batch_size=2)
    train(folder, folder / "warm", encoder_weights=folder / "encoder", steps=3)
    return folder


@pytest.mark.parametrize("command", ["pretrain", "train", "evaluate"])
def test_share_in_the_model(report, monkeypatch, runs, tmp_path, command):
    inside = []

    def count(owner, name):
        function = getattr(owner, name)

        def timed(*arguments):
            start = time.perf_counter()
            result = function(*arguments)
            inside.append(time.perf_counter() - start)
            return result

        monkeypatch.setattr(owner, name, timed)

    count(models.FewShot, "predict")
    count(models.FewShot, "loss")
    count(models.Pretraining, "loss")
    count(torch.Tensor, "backward")
    count(loop, "_update")
    calls = {
        "pretrain": lambda: pretrain(runs, tmp_path, dataset="s3dis", fold=0, steps=5),
        "train": lambda: train(runs, tmp_path, encoder_weights=runs / "encoder", steps=800),
        "evaluate": lambda: evaluate(checkpoint=runs / "warm", data=runs),
    }
    report(best_time(calls[command], 0, 1), "inside the model", sum(inside), unit="s", target=0.85)
