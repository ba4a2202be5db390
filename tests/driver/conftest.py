import pytest

from fastproto.driver.train import pretrain, train
from tests.data.folders import striped_room, write_room


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    for seed in range(2):
        write_room(folder, f"corridor_{seed}", striped_room(seed))
    return folder


@pytest.fixture(scope="session")
def encoder_run(data, tmp_path_factory):
    run = tmp_path_factory.mktemp("encoder")
    pretrain(data, run, dataset="s3dis", fold=0, steps=20, batch_size=2, points=128, device="cpu")
    return run


@pytest.fixture(scope="session")
def warm_run(data, encoder_run, tmp_path_factory):
    run = tmp_path_factory.mktemp("warm")
    train(data, run, encoder_weights=encoder_run, options={"tokens": 8}, steps=5, points=128, device="cpu")
    return run


@pytest.fixture(scope="session")
def stratified_run(data, tmp_path_factory):
    run = tmp_path_factory.mktemp("stratified")
    pretrain(data, run, dataset="s3dis", fold=0, encoder="stratified", steps=1, batch_size=2, points=256, device="cpu")
    return run
