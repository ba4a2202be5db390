import csv
import math
import shutil

import pytest
from matplotlib.image import imread

from fastproto.data import blocks
from fastproto.driver import cli
from fastproto.driver.demo import write_rooms
from fastproto.driver.evaluate import evaluate
from fastproto.driver.studies import trials
from fastproto.driver.studies.catalogue import STUDIES
from fastproto.driver.studies.study import study
from tests.data.folders import recolour_one_point

TINY = {"steps": 1, "repeats": 1, "points": 64, "starts": 3, "device": "cpu"}


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    return tmp_path_factory.mktemp("studies")


@pytest.fixture(scope="module")
def rooms(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rooms")
    write_rooms(folder, 2)
    return folder


def read(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.mark.parametrize("name", STUDIES)
def test_each_study_writes_its_table_and_figure(name, rooms, encoder_run, output):
    results = study(name, rooms, output, encoder_weights=[encoder_run], shots=[1], train_once=True, **TINY)
    rows, table = read(output / f"{name}.csv"), (output / f"{name}.md").read_text()
    ran = [trial for group in results.values() for trial in group]
    assert [row["setting"] for row in rows] == [trial.setting.label for trial in ran]
    for row, trial in zip(rows, ran, strict=True):
        assert f"| {row['setting']} | {float(row['miou']):.1f}" in table
        assert trial.setting.options.items() <= trial.report["options"].items()
        assert bool(trial.measures) == bool(STUDIES[name].probe)
        assert all(math.isfinite(float(row[measure])) for measure in trial.measures if measure != "same class")
    assert imread(output / f"{name}.png").std() > 0.02


def test_the_comparison_equals_evaluate_and_is_taken_up_again(data, encoder_run, tmp_path, monkeypatch):
    line = f"study comparison --data {data} --encoder-weights {encoder_run} --output {tmp_path} --methods warm fps"
    line += " --ways 1 --shots 1 2 --points 64 --steps 2 --repeats 3"
    assert cli.main(line.split()) == 0
    rows = read(tmp_path / "comparison.csv")
    alone = evaluate(method="fps", encoder_weights=encoder_run, data=data, points=64, shots=2, repeats=3).report
    assert [(row["method"], row["shots"], row["steps"]) for row in rows[2:]] == [("warm", "2", "2"), ("fps", "2", "0")]
    assert float(rows[3]["miou"]) == alone["miou"]
    assert float(rows[3]["gain"]) == pytest.approx(alone["miou"] - float(rows[2]["miou"]))

    monkeypatch.setattr(trials, "train", lambda **_: pytest.fail("it trained again"))
    assert cli.main(line.split()) == 0
    assert read(tmp_path / "comparison.csv") == rows
    with pytest.raises(pytest.fail.Exception):
        cli.main([*line.split(), "--seed", "1"])


def test_the_data_is_read_once_and_no_result_serves_other_values(data, encoder_run, tmp_path, monkeypatch):
    def folders():
        results = study("attention", copy, tmp_path, encoder_weights=[encoder_run], **TINY)
        return {trial.folder for group in results.values() for trial in group}

    copy, cuts, cut_room = shutil.copytree(data, tmp_path / "copy"), [], blocks.cut_room
    monkeypatch.setattr(blocks, "cut_room", lambda xy: cuts.append(xy) or cut_room(xy))
    first = folders()
    assert len(cuts) == 2  # its rooms
    recolour_one_point(copy)
    assert first.isdisjoint(folders())


@pytest.mark.parametrize(
    ("keywords", "message"),
    [({"fold": 1}, "trained on"), ({"methods": ["fps"]}, "--methods"), ({"options": {"sigma": 1}}, "--set sigma")],
)
def test_a_mistake_is_refused_before_any_run(keywords, message, data, encoder_run, tmp_path):
    with pytest.raises(ValueError, match=message):
        study("tokens", data, tmp_path, encoder_weights=[encoder_run], **TINY, **keywords)
    assert not any(tmp_path.iterdir())
