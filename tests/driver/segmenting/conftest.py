import pytest

from fastproto.data.rooms import generate_room
from fastproto.driver import cli
from tests.scans import landscape


@pytest.fixture(scope="session")
def rooms():
    return generate_room(0, 150), generate_room(1, 150)


@pytest.fixture
def site():
    return landscape(0, 5000, density=2)


@pytest.fixture
def example():
    return landscape(1, 5000, density=2)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run the command in an empty folder. Return its status, its output and its errors."""
    monkeypatch.chdir(tmp_path)
    return lambda line: (cli.main(["segment", *line.split()]), *capsys.readouterr())
