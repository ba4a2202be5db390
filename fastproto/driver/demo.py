"""`fastproto demo`: the real commands, shortened, on generated rooms."""

from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from fastproto.data.arrays import write_array
from fastproto.data.blocks import ROOMS
from fastproto.data.datasets import S3DIS
from fastproto.data.rooms import generate_room
from fastproto.driver.evaluate import evaluate, format_scores
from fastproto.driver.figures import write_picture
from fastproto.driver.files import atomic_write
from fastproto.driver.train import pretrain, train

ROOM_COUNT = 6
POINTS = 1024
PRETRAINING_STEPS = 60
TRAINING_STEPS = 600
REPEATS = 30


def write_rooms(data: Path, count: int) -> list[Path]:
    """Make `data` a data folder of generated rooms. Files that are already there are kept."""
    paths = [data / ROOMS / f"generated_{seed}.npy" for seed in range(count)]
    for seed, path in enumerate(paths):
        if not path.exists():
            with atomic_write(path) as file:
                write_array(file, generate_room(seed).astype(np.float32))
    return paths


def demo(output: Path, device: str | None = None) -> None:
    """Run in `output`. A second call there continues the runs of the first, and scores them again."""
    data, encoder, warm = output / "rooms", output / "encoder", output / "warm"
    shared: dict[str, Any] = {"data": data, "dataset": S3DIS.name, "fold": 0, "points": POINTS, "device": device}

    print(f"[1/4] Generating {ROOM_COUNT} furnished rooms in {data}")
    rooms = write_rooms(data, ROOM_COUNT)
    print("[2/4] Pre-training the encoder, briefly")
    pretrain(output=encoder, steps=PRETRAINING_STEPS, batch_size=4, resume=True, **shared)
    print("[3/4] Training WARM on the frozen encoder")
    train(output=warm, method="warm", encoder_weights=encoder, steps=TRAINING_STEPS, resume=True, **shared)
    print("[4/4] Comparing WARM with FPS + min-dist on the same episodes, of classes that neither was trained on\n")
    ours = evaluate(checkpoint=warm, repeats=REPEATS, **shared)
    baseline = evaluate(method="fps", encoder_weights=encoder, repeats=REPEATS, **shared)
    print(format_scores(ours.report, baseline.report))

    examples = [
        (S3DIS.class_names[episode.classes[0]], episode, ours.predictions[episode.name])
        for episode in islice(ours.episodes, 0, None, REPEATS)
    ]
    title = "WARM on 1 m blocks of generated rooms: the first test episode of each class that it was never trained on"
    write_picture(output / "demo.png", title, [np.load(path) for path in rooms[:3]], examples)
    print(f"\nThese are generated rooms and a short training, not a benchmark. Picture: {output / 'demo.png'}")
