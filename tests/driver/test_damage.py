"""A file that is cut or spoiled anywhere is read, or refused by name. It never hangs or ends the process."""

import random
import struct

import numpy as np
import pytest

from fastproto.data.blocks import Blocks
from fastproto.data.datasets import S3DIS
from fastproto.data.episodes import EvaluationEpisodes, Sampler
from fastproto.data.saved import read_episode
from fastproto.data.scans import convert_scan, read_scan
from fastproto.driver.checkpoints import CHECKPOINT, read_weights
from tests.data.folders import write_coseg_episode, write_episode
from tests.scans import landscape, write_las

TRIES = 100


def assert_read_or_named(path, read, start=0):
    whole, rng, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(TRIES):
        at = start + rng.randrange(min(len(whole) - start, rng.choice((128, 700, len(whole)))))
        damage = rng.choice([bytes(64), rng.randbytes(1)])
        path.write_bytes(whole[:at] + rng.choice([b"", whole[at + 9 :], damage + whole[at + len(damage) :]]))
        try:
            read(path)
        except ValueError as error:
            assert path.name in str(error)
            refused += 1
    assert refused > TRIES / 4


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", ["npy", "las", "laz", "ply", "pcd", "csv"])
def test_a_damaged_scan_is_read_or_named(suffix, tmp_path):
    site, path = landscape(0, 100), tmp_path / f"site.{suffix}"
    np.save(tmp_path / "whole.npy", site)
    with path.open("wb") as file:
        convert_scan(read_scan(tmp_path / "whole.npy"), path).write(file, site[:, 6].astype(int), np.ones(len(site)))
    assert_read_or_named(path, read_scan)


@pytest.mark.parametrize("count", ["records", "records after the points", "chunks"])
def test_a_damaged_count_in_laz_is_refused(count, tmp_path):
    write_las(tmp_path / "site.laz", landscape(0, 100))
    data = bytearray((tmp_path / "site.laz").read_bytes())
    (start,) = struct.unpack_from("<I", data, 96)
    places = {"records": 100, "records after the points": 243, "chunks": struct.unpack_from("<Q", data, start)[0] + 4}
    struct.pack_into("<I", data, places[count], 2**32 - 1)
    (tmp_path / "site.laz").write_bytes(data)
    with pytest.raises(ValueError, match=f"site.laz is truncated.*{count.split()[0]}"):
        read_scan(tmp_path / "site.laz")


@pytest.mark.parametrize(("name", "write"), [("0.h5", write_episode), ("0.pt", write_coseg_episode)])
def test_a_damaged_episode_is_read_or_named(name, write, data, tmp_path):
    write(tmp_path / name, EvaluationEpisodes(Sampler(Blocks(data, S3DIS), points=64), 0, 1)[0])
    assert_read_or_named(tmp_path / name, lambda path: read_episode(path, S3DIS))


def test_a_checkpoint_with_damaged_settings_is_read_or_named(warm_run, tmp_path):
    whole = (warm_run / CHECKPOINT).read_bytes()
    (tmp_path / CHECKPOINT).write_bytes(whole)
    assert_read_or_named(tmp_path / CHECKPOINT, read_weights, whole.index(b"fastproto"))
