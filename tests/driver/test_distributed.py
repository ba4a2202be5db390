"""Two gloo processes on loopback, started by torchrun. They run this file as a script, once for all tests."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from fastproto.driver import distributed, runs
from fastproto.driver import train as commands
from fastproto.driver.checkpoints import CHECKPOINT, read_checkpoint
from fastproto.driver.evaluate import evaluate

ROOT = Path(__file__).parents[2]
SMALL = {"points": 128, "device": "cpu"}
RUNS = {
    "pretrain": {"dataset": "s3dis", "fold": 0, "batch_size": 3},
    "warm": {"method": "warm", "batch_size": 3, "options": {"tokens": 8}},
    "protonet": {"method": "protonet"},
}


def run(name, data, encoder, output, **more):
    if name == "pretrain":
        commands.pretrain(data, output, steps=4, **RUNS[name], **SMALL, **more)
    else:
        commands.train(data, output, encoder_weights=encoder, steps=4, **RUNS[name], **SMALL, **more)


def score(data, warm, folder):
    outputs = {"json_file": folder / "scores.json", "predictions_file": folder / "labels.npz"}
    evaluate(checkpoint=warm, data=data, ways=2, repeats=3, **SMALL, **outputs)


def in_each_process(data, encoder, warm, folder):
    fit = commands.fit

    def fit_and_keep(model, *arguments, **keywords):
        fit(model, *arguments, **keywords)
        torch.save(model.state_dict(), folder / f"{arguments[3].name}.{distributed.rank()}.pt")

    def fit_two_steps(model, *arguments, **keywords):
        def loss(batch, loss=model.loss):
            if model.done >= 0.5:
                raise KeyboardInterrupt
            return loss(batch)

        model.loss = loss
        fit(model, *arguments, **keywords)

    runs.RunFolder.save_is_due = lambda self: True
    for name in RUNS:
        commands.fit = fit_and_keep
        run(name, data, encoder, folder / name)
        commands.fit = fit_two_steps
        with pytest.raises(KeyboardInterrupt):
            run(name, data, encoder, folder / f"{name}-resumed")
        commands.fit = fit
        run(name, data, encoder, folder / f"{name}-resumed", resume=True)
    with pytest.raises(ValueError, match="already holds a run"):
        run("warm", data, encoder, folder / "warm")
    score(data, warm, folder)


@pytest.fixture(scope="module")
def shared(data, encoder_run, warm_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    launch = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    result = subprocess.run(
        [
            sys.executable,
            "-m",
            "torch.distributed.run",
            *launch,
            "-m",
            "tests.driver.test_distributed",
            data,
            encoder_run,
            warm_run,
            folder,
        ],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("pre-training dgcnn") == 3  # one process speaks
    return folder


def test_two_processes_count_what_one_does(shared, data, warm_run, tmp_path):
    score(data, warm_run, tmp_path)
    assert json.loads((shared / "scores.json").read_text()) == json.loads((tmp_path / "scores.json").read_text())
    one, two = np.load(tmp_path / "labels.npz"), np.load(shared / "labels.npz")
    assert list(one) == list(two)
    assert all(np.array_equal(one[name], two[name]) for name in one)


@pytest.mark.parametrize("name", RUNS)
def test_replicas_stay_in_step(shared, name):
    first, second = (torch.load(shared / f"{name}.{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("name", RUNS)
def test_resumed_run_equals_an_unbroken_one(shared, name):
    for file in (CHECKPOINT, runs.METRICS):
        assert (shared / name / file).read_bytes() == (shared / f"{name}-resumed" / file).read_bytes()


def test_uneven_shares_of_a_batch_give_one_process_s_gradient(shared, data, encoder_run, tmp_path):
    run("warm", data, encoder_run, tmp_path)
    one, two = (read_checkpoint(folder / CHECKPOINT).tensors for folder in (tmp_path, shared / "warm"))
    for name in (name for name in one if name.endswith("exp_avg")):
        assert (one[name] - two[name]).norm() <= 1e-3 * one[name].norm()


if __name__ == "__main__":
    in_each_process(*map(Path, sys.argv[1:]))
