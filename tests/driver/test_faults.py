"""Commands that are killed, run out of disk, or meet each other."""

import multiprocessing
import random
import resource
import signal
import sys

import pytest
import torch

from fastproto.driver import cli, runs
from fastproto.driver.evaluate import evaluate
from fastproto.driver.files import exclusive
from fastproto.driver.train import train
from tests.data.folders import write_raw_s3dis

COMMANDS = {
    "prepare": "prepare s3dis {raw} {out} --workers 1",
    "pretrain": "pretrain --data {data} --dataset s3dis --fold 0 --batch-size 2 --points 64 --steps 4 --output {out}",
    "train": "train --data {data} --encoder-weights {encoder} --set tokens=4 --points 64 --steps 4 --output {out}",
}
KILLS = 4
WRITERS = ("files.py", "runs.py", "checkpoints.py", "prepare.py")


def files(folder):
    """Return what a folder holds, but for the records of when its files were written."""
    paths = (path for path in folder.rglob("*") if path.is_file() and path.parent.name != "rooms")
    return {path.relative_to(folder): path.read_bytes() for path in paths}


def child(words, lines, moment=None, file_limit=None):
    """Run a command, count the lines of the code that writes files, and die at the line numbered `moment`."""

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.endswith(WRITERS) or frame.f_code.co_name.startswith(("<", "under", "read")):
            return None
        lines.value += 1
        if lines.value == moment:
            signal.raise_signal(signal.SIGKILL)
        return trace

    torch.set_num_threads(1)
    runs.RunFolder.save_is_due = lambda self: True
    if file_limit:
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))
    sys.settrace(trace)
    sys.exit(cli.main(words))


@pytest.fixture(params=COMMANDS)
def launch(request, data, encoder_run, tmp_path):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["fastproto.driver.train", "fastproto.driver.prepare", "pytest", "torch._dynamo"])
    write_raw_s3dis(tmp_path / "raw", rooms=2)
    line = COMMANDS[request.param] + ("" if request.param == "prepare" else " --resume --device cpu")

    def launch(out, **fault):
        folders = {"raw": tmp_path / "raw", "data": data, "encoder": encoder_run, "out": out}
        lines = context.RawValue("q", 0)
        process = context.Process(
            target=child, args=([word.format_map(folders) for word in line.split()], lines), kwargs=fault
        )
        process.start()
        process.join()
        return process.exitcode, lines.value

    return launch


def test_command_that_is_killed_or_out_of_space_resumes_to_the_same_files(launch, tmp_path):
    status, lines = launch(tmp_path / "unbroken")
    assert status == 0
    expected, rng = files(tmp_path / "unbroken"), random.Random(0)
    for number in range(KILLS):
        out = tmp_path / f"killed{number}"
        assert launch(out, moment=rng.randrange(number * lines // KILLS, (number + 1) * lines // KILLS) + 1)[0] == -9
        assert launch(out)[0] == 0
        assert files(out) == expected

    # A limit on the size of files makes writes fail part of the way, as a full disk does.
    largest = max(map(len, expected.values()))
    assert launch(tmp_path / "full", file_limit=largest * 3 // 4)[0] == 1
    assert not list((tmp_path / "full").rglob("*.partial"))
    assert launch(tmp_path / "full")[0] == 0
    assert files(tmp_path / "full") == expected


@pytest.mark.parametrize("choices", [{}, {"method": "protonet", "protocol": "corrected", "batch_size": 2}])
def test_loader_workers_change_nothing(choices, data, encoder_run, tmp_path):
    reports = []
    for workers in (0, 3):
        small, run = {"points": 64, "workers": workers, "device": "cpu"}, tmp_path / str(workers)
        train(data, run, encoder_weights=encoder_run, steps=6, **small, **choices)
        reports.append(evaluate(checkpoint=run, data=data, repeats=3, **small).report["classes"])
    assert files(tmp_path / "0") == files(tmp_path / "3")
    assert reports[0] == reports[1]


def test_run_that_is_being_written_is_refused(data, encoder_run, tmp_path):
    with exclusive(tmp_path), pytest.raises(ValueError, match="another fastproto command"):
        train(data, tmp_path, encoder_weights=encoder_run, steps=1, resume=True)
    assert not list(tmp_path.iterdir())
