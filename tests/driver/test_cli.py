import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from fastproto.driver import cli, recipes
from fastproto.driver.checkpoints import CHECKPOINT, read_checkpoint
from fastproto.methods import METHODS
from tests.data.folders import striped_room, write_room

ROOT = Path(__file__).parents[2]
TRAIN = "train --data {data} --encoder-weights {encoder} --output {out} --points 128 --steps 2"
EVALUATE = "evaluate --data {data} --points 128 --repeats 1"


@pytest.fixture
def run(data, encoder_run, warm_run, tmp_path, capsys):
    def run(line):
        folders = {"data": data, "encoder": encoder_run, "warm": warm_run, "out": tmp_path / "out", "tmp": tmp_path}
        try:
            status = cli.main([word.format_map(folders) for word in line.split()])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def test_help_imports_neither_torch_nor_numpy():
    command = [sys.executable, "-X", "importtime", "-m", "fastproto", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT)
    assert "evaluate" in result.stdout
    assert not re.search(r"\| +(torch|numpy)$", result.stderr, re.MULTILINE)


def test_command_line_offers_every_method():
    assert set(recipes.METHODS) == {*METHODS, "coseg"}


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_help_ends_in_an_example_that_parses(command, run, tmp_path, monkeypatch):
    status, out, _ = run(f"{command} --help")
    assert status == 0
    monkeypatch.chdir(tmp_path)
    (tmp_path / "S3DIS").mkdir()
    assert cli.build_parser().parse_args(shlex.split(out.partition("example:")[2])[1:]).command == command


def test_flags_reach_the_run_and_the_score(run, tmp_path):
    flags = "--method protonet-qge --recipe warm --augment --rate 0.5e-3 --schedule waves --protocol classic --seed 3"
    assert run(f"{TRAIN} {flags}")[0] == 0
    settings = read_checkpoint(tmp_path / "out" / CHECKPOINT).settings
    expected = {"train_encoder": False, "augment": True, "rate": 5e-4, "schedule": "waves", "protocol": "classic"}
    assert {name: settings[name] for name in expected} == expected

    status, out, _ = run(EVALUATE + " --checkpoint {out} --json {tmp}/scores.json")
    assert status == 0
    assert f"{json.loads((tmp_path / 'scores.json').read_text())['miou']:.2f}" in out
    assert "protocol uniform" in out


def test_set_takes_numbers_words_and_switches(run, tmp_path):
    assert run(TRAIN + " --set tokens=4 --set alignment=centre --set restore=False --set ridge=1e-2")[0] == 0
    chosen = read_checkpoint(tmp_path / "out" / CHECKPOINT).settings["options"]
    assert chosen.items() >= {"tokens": 4, "alignment": "centre", "restore": False, "ridge": 0.01}.items()


def test_a_run_that_fails_in_its_first_step_does_not_block_the_corrected_command(run):
    assert "allocate" in run(f"{TRAIN} --points {2**50}")[2]
    assert run(TRAIN)[0] == 0


def test_colours_from_0_to_1_are_refused(run, tmp_path):
    write_room(tmp_path / "scaled", "room", striped_room(length=3) / [1, 1, 1, 255, 255, 255, 1])
    assert "colours from 0 to 1" in run(TRAIN + " --data {tmp}/scaled")[2]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "required: COMMAND"),
        (f"{TRAIN} --set simplification=-1", "simplification must be at least 0"),
        (f"{TRAIN} --set tokens={10**24}", "tokens must be below"),
        ("study tokens --data {data} --encoder-weights {encoder} --output {out} --ways 9", "9 ways"),
        ("train --data {data}", "required: --output"),
        ("pretrain --data {tmp} --dataset s3dis --fold 0 --output {out}", "holds neither"),
        ("pretrain --data {data} --dataset s3dis --fold 2 --output {out}", "folds 0 to 1"),
        ("pretrain --data {data} --fold 0 --output {out}", "give --dataset"),
        ("pretrain --data {data} --dataset scans --fold 0 --output {out}", "prepare scans"),
        (TRAIN + " --data {tmp}/nowhere", "nowhere is not a folder"),
        (TRAIN + " --encoder-weights {tmp}/nothing", "nothing: No such file"),
        (TRAIN + " --output {warm}", "already holds a run"),
        (TRAIN + " --output {warm}/metrics.jsonl", "not a writable folder"),
        (EVALUATE + f" --checkpoint {{warm}} --repeats {10**30}", "repeats"),
        (EVALUATE + " --checkpoint {warm} --json {out} --predictions {out}", "in use"),
        (TRAIN + " --steps 0", "1 or more"),
        (TRAIN + " --steps 1e3", "whole number"),
        ("prepare s3dis {data} {out} --label-field kind", "--label-field is for scans"),
        (TRAIN + " --rate nan", "0 or more"),
        (TRAIN + " --ways 7", "7 ways"),
        (TRAIN + " --shots 50", "too few blocks"),
        (TRAIN + " --method fps", "evaluate --method fps"),
        (TRAIN + " --set tokens", "NAME=VALUE"),
        (TRAIN + " --set tokens=many", "tokens must be an integer"),
        (TRAIN + " --set tokens=0", "tokens"),
        (TRAIN + " --set restore=no", "restore must be true or false"),
        (TRAIN + " --set dim=3", "dim"),
        (TRAIN + " --set colour=red", "colour"),
        (TRAIN + " --features attention", "no layers"),
        (TRAIN + " --device cuda:99", "no device cuda:99"),
        (TRAIN + " --dataset scannet", "give --dataset and --fold"),
        (EVALUATE, "give either --checkpoint"),
        (EVALUATE + " --checkpoint {warm} --method fps", "give either --checkpoint"),
        (EVALUATE + " --checkpoint {warm} --episodes {tmp}", "either --data or --episodes"),
        (EVALUATE + " --checkpoint {encoder}", "only an encoder"),
        (EVALUATE + " --method warm --encoder-weights {encoder}", "train it"),
        (EVALUATE + " --checkpoint {warm} --fold 1", "was trained on"),
        (EVALUATE + " --checkpoint {warm} --set tokens=9", "does not fit"),
        (EVALUATE + " --checkpoint {warm} --json {tmp}", "not a regular file"),
        (EVALUATE + " --checkpoint {warm} --json {warm}/checkpoint.safetensors", "in use"),
    ],
)
def test_mistake_ends_in_one_line_and_writes_nothing(line, cause, run, tmp_path):
    status, _, error = run(line)
    assert status != 0
    assert len(error.splitlines()) == 1
    assert cause in error
    assert not list(tmp_path.iterdir())
