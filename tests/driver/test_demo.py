import matplotlib.image

from fastproto.driver import demo
from fastproto.driver.cli import main


def test_demo_runs_twice_with_the_same_scores(tmp_path, monkeypatch, capsys):
    for name, value in {
        "ROOM_COUNT": 2,
        "POINTS": 256,
        "PRETRAINING_STEPS": 2,
        "TRAINING_STEPS": 3,
        "REPEATS": 2,
    }.items():
        monkeypatch.setattr(demo, name, value)
    tables = []
    for _ in range(2):
        assert main(["demo", "--output", str(tmp_path)]) == 0
        tables.append(capsys.readouterr().out.partition("IoU %")[2])
    assert tables[0] == tables[1]
    assert all(word in tables[0] for word in ("warm", "fps", "chair", "mIoU", "protocol uniform"))
    assert matplotlib.image.imread(tmp_path / "demo.png")[..., :3].std() > 0.02
