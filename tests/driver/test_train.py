import json
import shutil
from functools import partial

import pytest
import torch

from fastproto.driver import runs
from fastproto.driver.checkpoints import CHECKPOINT, read_checkpoint, read_weights
from fastproto.driver.evaluate import evaluate
from fastproto.driver.models import EpisodeError, FewShot
from fastproto.driver.runs import METRICS
from fastproto.driver.train import pretrain, train
from fastproto.methods import METHODS
from fastproto.mpti import ConvergenceError
from tests.data.folders import recolour_one_point


@pytest.fixture
def short_train(data, encoder_run):
    return partial(train, data, encoder_weights=encoder_run, points=128, steps=4, device="cpu")


def metrics(run):
    return [json.loads(line) for line in (run / METRICS).read_text().splitlines()]


def files(run):
    return {path.name: path.read_bytes() for path in run.iterdir()}


@pytest.mark.parametrize("method", ["pretrain", "warm", "warm-qge", "protonet", "attmpti-qge"])
def test_resumed_run_equals_an_unbroken_one(method, data, short_train, tmp_path, monkeypatch):
    command = partial(short_train, method=method)
    if method == "pretrain":
        command = partial(pretrain, data, dataset="s3dis", fold=0, batch_size=2, points=128, steps=4, device="cpu")
    command(tmp_path / "unbroken")

    def interrupt_third_save(path, checkpoint, write=runs.write_checkpoint):
        if checkpoint.step == 3:
            raise KeyboardInterrupt
        write(path, checkpoint)

    with monkeypatch.context() as patch:
        patch.setattr(runs.RunFolder, "save_is_due", lambda self: True)
        patch.setattr(runs, "write_checkpoint", interrupt_third_save)
        with pytest.raises(KeyboardInterrupt):
            command(tmp_path / "broken")
    assert "unfinished: step 2 of 4" in read_weights(tmp_path / "broken").notes[0]
    torch.manual_seed(1234)
    command(tmp_path / "broken", resume=True)
    assert files(tmp_path / "broken") == files(tmp_path / "unbroken")


def test_cache_size_does_not_change_the_run(short_train, tmp_path):
    short_train(tmp_path / "cached", steps=20)
    short_train(tmp_path / "tiny", steps=20, cache_gb=3e-4)
    assert files(tmp_path / "cached") == files(tmp_path / "tiny")


@pytest.mark.parametrize("method", sorted(set(METHODS) - {"fps"}))
def test_every_method_trains_by_its_recipe_and_evaluates(method, short_train, data, encoder_run, tmp_path):
    short_train(tmp_path, method=method, ways=2, shots=2, steps=2)
    weights, before = read_weights(tmp_path), read_weights(encoder_run).backbone
    unchanged = all(torch.equal(weights.backbone[name], before[name]) for name in before)
    frozen = method in ("warm", "warm-qge", "discriminant")
    assert (unchanged, weights.encoder_features) == ((True, "edges") if frozen else (False, "attention"))
    report = evaluate(checkpoint=tmp_path, data=data, points=128, repeats=1).report
    assert (report["method"], report["ways"], report["shots"], report["episodes"]) == (method, 2, 2, 15)


def test_pretraining_lowers_its_loss(encoder_run):
    losses = [record["loss"] for record in metrics(encoder_run)]
    assert sum(losses[-5:]) < 0.8 * sum(losses[:5])


def test_steps_scale_the_schedule(warm_run):
    assert [record["rate"] for record in metrics(warm_run)] == pytest.approx([1e-4, 1e-4, 1e-4, 1e-5, 1e-6])


def test_backbone_has_its_own_rate(short_train, encoder_run, tmp_path):
    short_train(tmp_path, method="protonet", steps=1, encoder_rate=1e-5)
    after, before = read_weights(tmp_path).backbone, read_weights(encoder_run).backbone
    # Adam's first step moves a weight by the rate.
    moves = [(after[name] - before[name]).abs().max() for name in before if name.endswith("weight")]
    assert max(moves).item() == pytest.approx(1e-5, rel=0.02)


def test_existing_run_is_left_alone(short_train, tmp_path):
    short_train(tmp_path)
    before = files(tmp_path)
    with pytest.raises(ValueError, match="already holds a run"):
        short_train(tmp_path)
    with pytest.raises(ValueError, match="seed was 0 and is now 1"):
        short_train(tmp_path, resume=True, seed=1)
    short_train(tmp_path, resume=True)
    assert files(tmp_path) == before


def test_a_run_resumes_on_a_copy_of_its_data_but_not_on_other_values(data, encoder_run, tmp_path):
    copy = shutil.copytree(data, tmp_path / "copy", copy_function=shutil.copy)
    settings = {"encoder_weights": encoder_run, "points": 64, "steps": 1, "resume": True}
    train(data, tmp_path / "run", **settings)
    train(copy, tmp_path / "run", **settings)
    recolour_one_point(copy)
    with pytest.raises(ValueError, match="data_checksum was"):
        train(copy, tmp_path / "run", **settings)


def test_encoder_of_the_other_fold_is_refused(short_train, tmp_path):
    with pytest.raises(ValueError, match="was trained on door, floor"):
        short_train(tmp_path / "run", fold=1)
    assert not (tmp_path / "run").exists()


def diverge(loss):
    raise ConvergenceError("no convergence")


@pytest.mark.parametrize("spoil", [lambda loss: loss * torch.nan, lambda loss: (loss - loss).sqrt(), diverge])
def test_numerical_failure_names_the_episode_and_is_not_saved(spoil, short_train, tmp_path, monkeypatch):
    def loss(self, episode, loss=FewShot.loss):
        return spoil(loss(self, episode)) if episode.name == "2" else loss(self, episode)

    monkeypatch.setattr(FewShot, "loss", loss)
    monkeypatch.setattr(runs.RunFolder, "save_is_due", lambda self: True)
    with pytest.raises(EpisodeError, match=r"episode 2 \((floor|wall|window|door|table|sofa)\)"):
        short_train(tmp_path)
    tensors, step, _ = read_checkpoint(tmp_path / CHECKPOINT)
    assert step == 2
    assert all(tensor.isfinite().all() for tensor in tensors.values())
