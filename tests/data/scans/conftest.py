import numpy as np
import pytest

from fastproto.data.scans import convert_scan


@pytest.fixture
def cloud():
    """Rows of x y z r g b label, at map coordinates with three decimals."""
    rng = np.random.default_rng(0)
    xyz = (rng.integers(0, 9000, (60, 3)) + np.array([870_200_000, 6_617_000_000, 180_000])) / 1000
    return np.c_[xyz, rng.integers(0, 256, (60, 3)), rng.choice([2, 5, 6], 60)]


@pytest.fixture
def rewrite(tmp_path):
    """Write a scan with the labels 3, 4, 3, ... and a confidence of one half."""

    def write(scan, name):
        path, labels = tmp_path / name, 3 + np.arange(len(scan)) % 2
        target = convert_scan(scan, path)
        target.check_labels(np.unique(labels), path)
        with path.open("wb") as file:
            target.write(file, labels, np.full(len(scan), 0.5, np.float32))
        return path, labels

    return write
