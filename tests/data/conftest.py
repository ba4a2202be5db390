import pytest

from fastproto.data.blocks import Blocks
from fastproto.data.datasets import S3DIS
from tests.data.folders import striped_room, write_room


@pytest.fixture(scope="session")
def blocks(tmp_path_factory):
    """52 blocks, in which every class but clutter is eligible eight times."""
    data = tmp_path_factory.mktemp("striped")
    for seed in range(2):
        write_room(data, f"corridor_{seed}", striped_room(seed))
    return Blocks(data, S3DIS)
