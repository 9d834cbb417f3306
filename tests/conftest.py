import os
import subprocess
import sys
import time
from dataclasses import replace

import pytest
from hypothesis import settings
from platformdirs import user_cache_path

from edgeserve import collector

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Kept between runs: converting the model and compiling the kernels take minutes.
TEST_CACHE = user_cache_path("edgeserve") / "tests"
KERNEL_CACHE = TEST_CACHE / "kernels"
os.environ["EDGESERVE_KERNEL_CACHE"] = str(KERNEL_CACHE)
# No test may announce itself or listen on a real network.
os.environ["EDGESERVE_INTERFACES"] = "none"
# Nor depend on whether this machine has a GPU.
os.environ["EDGESERVE_GPUS"] = "none"
# What a command prints must not depend on how busy the machine is.
os.environ["EDGESERVE_PROGRESS"] = "off"
# Tests run side by side. A thread that spins while it waits then takes the core of the one that it waits for.
os.environ |= {"GOMP_SPINCOUNT": "1000", "OPENBLAS_NUM_THREADS": "1"}
# Container images often set this, and each of hundreds of child processes would compile the sources again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# Started first, so that no process is left with a long file when the others have ended.
LONGEST_FIRST = [
    "experts/test_attention",
    "experts/",
    "models/verify/",
    "engine/",
    "daemon/",
    "cli/",
    "pool/",
    "tui/",
    "api/",
    "placement/",
]


def pytest_configure(config):
    """No test needs fresh rates, and each that found them due would measure for seconds."""
    from edgeserve.placement.profile import shelf

    for file in [] if hasattr(config, "workerinput") else KERNEL_CACHE.glob("profile/*.json"):
        if ledger := shelf.load(file):
            shelf.save(file, replace(ledger, measured_at=time.time()))


def pytest_collection_modifyitems(items):
    def rank(item):
        starts = (item.nodeid.startswith(f"tests/{start}") for start in [*LONGEST_FIRST, ""])
        return next((index for index, matches in enumerate(starts) if matches), 0)

    items.sort(key=rank)
    collector.settle()


@pytest.fixture(autouse=True)
def edgeserve_home(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGESERVE_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def granite():
    from edgeserve.models.library import obtain

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EDGESERVE_HOME", str(TEST_CACHE))
        return obtain("granite-1b").path


@pytest.fixture(scope="session")
def minilm():
    """A folder with the makers' checkpoint of an embedding model, and minilm.gguf from llama.cpp's converter."""
    from filelock import FileLock
    from huggingface_hub import snapshot_download

    from installers.bootstrap import engine_source

    folder = TEST_CACHE / "minilm"
    with FileLock(TEST_CACHE / "minilm.lock"):
        if not (folder / "minilm.gguf").exists():
            files = ["*.json", "vocab.txt", "model.safetensors"]
            snapshot_download("sentence-transformers/all-MiniLM-L6-v2", local_dir=folder, allow_patterns=files)
            convert = [sys.executable, engine_source() / "convert_hf_to_gguf.py", folder, "--outtype", "f16"]
            subprocess.run([*convert, "--outfile", folder / "unfinished"], check=True)
            (folder / "unfinished").rename(folder / "minilm.gguf")
    return folder
