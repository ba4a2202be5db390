import json
import shutil

import numpy as np
import pytest

from fastproto.data.blocks import Blocks
from fastproto.data.datasets import S3DIS
from fastproto.data.episodes import EvaluationEpisodes, Sampler
from fastproto.driver.evaluate import evaluate, format_scores
from fastproto.driver.weights import Weights
from tests.data.folders import write_episode


def save_episodes(folder, data, fold, protocol):
    for episode in EvaluationEpisodes(Sampler(Blocks(data, S3DIS), protocol=protocol, points=128), fold, 2):
        write_episode(folder / f"{episode.name}.h5", episode)


def test_json_and_predictions_agree(data, warm_run, tmp_path):
    run = shutil.copytree(warm_run, tmp_path / "moved")
    outputs = {"json_file": tmp_path / "new/scores.json", "predictions_file": tmp_path / "labels.npz"}
    episodes = evaluate(checkpoint=run, data=data, points=128, repeats=3, **outputs).episodes
    report, predictions = json.loads(outputs["json_file"].read_text()), np.load(outputs["predictions_file"])
    assert list(predictions) == [str(number) for number in range(18)]
    assert (report["protocol"], report["leak"], report["fold"]) == ("uniform", False, 0)

    predicted = np.stack(list(predictions.values())).reshape(6, -1) == 1
    truth = np.stack([episode.query[0].labels for episode in episodes]).reshape(6, -1) == 1
    ious = 100 * (predicted & truth).sum(axis=1) / (predicted | truth).sum(axis=1)
    assert [score["iou"] for score in report["classes"].values()] == pytest.approx(ious)
    assert report["miou"] == pytest.approx(ious.mean())
    assert report["interval"][0] <= report["miou"] <= report["interval"][1]


@pytest.mark.parametrize("protocol", ["uniform", "classic"])
def test_saved_episodes_score_as_drawn_ones(protocol, data, encoder_run, tmp_path):
    save_episodes(tmp_path, data, 0, protocol)
    model = {"method": "fps", "encoder_weights": encoder_run}
    drawn = evaluate(**model, data=data, protocol=protocol, points=128, repeats=2).report
    saved = evaluate(**model, episodes=tmp_path).report
    assert saved["classes"] == drawn["classes"]
    assert drawn["miou"] > 100 / 3  # what calling every point foreground would score
    for report, name in [(drawn, protocol), (saved, "from file")]:
        assert f"protocol {name}" in format_scores(report)
        assert ("leak" in format_scores(report)) == (protocol == "classic")


def test_trained_classes_are_not_scored(data, warm_run, tmp_path):
    save_episodes(tmp_path, data, 1, "uniform")
    for source in ({"data": data, "fold": 1}, {"episodes": tmp_path}, {"data": data, "dataset": "scannet", "fold": 0}):
        with pytest.raises(ValueError, match="was trained on door, floor"):
            evaluate(checkpoint=warm_run, **source)


def test_unknown_weights_need_their_fold(tmp_path):
    weights = Weights(tmp_path, {})
    with pytest.raises(ValueError, match="give --dataset and --fold"):
        weights.benchmark("s3dis", None)
    assert weights.benchmark("s3dis", 1)[2] == ["ceiling", "beam", "column", "chair", "bookcase", "board"]


@pytest.mark.realdata
@pytest.mark.parametrize(("fold", "miou"), [(0, 85.70), (1, 79.91)])
def test_published_checkpoint_gives_the_authors_labels(real_data, fold, miou):
    golden = real_data / f"golden/classic_S{fold}"
    report, predictions = evaluate(checkpoint=real_data / f"checkpoints/qge_s3dis_S{fold}.tar", episodes=golden)[:2]
    expected = np.load(f"{golden}_qge_labels.npz")["labels"]
    assert (np.stack(list(predictions.values())) == expected).mean() >= 0.995
    assert report["miou"] == pytest.approx(miou, abs=0.2)
    assert report["leak"]
