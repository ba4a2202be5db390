import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def real_data():
    """The folder of real scans and published files, for tests marked `realdata`."""
    if not (folder := os.environ.get("FASTPROTO_TEST_DATA")):
        pytest.skip("FASTPROTO_TEST_DATA is not set")
    return Path(folder)
