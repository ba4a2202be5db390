"""`fastproto demo`: the real commands, shortened, on generated rooms."""

from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from fastproto.data.blocks import ROOMS
from fastproto.data.datasets import S3DIS
from fastproto.data.rooms import generate_room
from fastproto.driver.evaluate import evaluate, format_scores
from fastproto.driver.figures import write_episodes
from fastproto.driver.files import atomic_write
from fastproto.driver.train import pretrain, train

ROOM_COUNT = 6
POINTS = 1024
PRETRAINING_STEPS = 60
TRAINING_STEPS = 600
REPEATS = 30


def write_rooms(data: Path, count: int) -> None:
    """Make `data` a data folder of generated rooms. Files that are already there are kept."""
    for seed in range(count):
        if not (path := data / ROOMS / f"generated_{seed}.npy").exists():
            with atomic_write(path) as file:
                np.save(file, generate_room(seed).astype(np.float32))


def demo(output: Path, device: str | None = None) -> None:
    """Run in `output`. A second call there continues the runs of the first, and scores them again."""
    data, encoder, warm = output / "rooms", output / "encoder", output / "warm"
    shared: dict[str, Any] = {"data": data, "dataset": S3DIS.name, "fold": 0, "points": POINTS, "device": device}

    print(f"[1/4] Generating {ROOM_COUNT} furnished rooms in {data}")
    write_rooms(data, ROOM_COUNT)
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
    write_episodes(output / "demo.png", "WARM on generated rooms: the first test episode of each class", examples)
    print(f"\nThese are generated rooms and a short training, not a benchmark. Picture: {output / 'demo.png'}")
