import shutil

import pytest

from tests.api.daemons import Home
from tests.support.tiny_models import build


@pytest.fixture(scope="session")
def tiny_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return [build("qwen3moe", folder / f"{seed}.gguf", seed=seed, context=2**17) for seed in range(2)]


@pytest.fixture
def home(tmp_path):
    with Home(tmp_path / "node") as home:
        yield home


@pytest.fixture
def first(tmp_path, tiny_files):
    """For `up`, which serves it as "first"."""
    return shutil.copy(tiny_files[0], tmp_path / "first.gguf")


@pytest.fixture
def second(home, tiny_files):
    """Installed as "maker/second:Q4_K_M"."""
    folder = home.path / "models/downloads/maker/second"
    folder.mkdir(parents=True)
    return shutil.copy(tiny_files[1], folder / "second-Q4_K_M.gguf")
