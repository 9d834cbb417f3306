"""The models that models.toml knows by name."""

import functools
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

GB = 10**9
# What the system, the server and a context of 32K tokens need beside the weights.
MEMORY_SHARE, MEMORY_RESERVE_BYTES = 0.8, 2 * GB
CHECKPOINT_BYTES_PER_PARAMETER = 2


@dataclass(frozen=True)
class Entry:
    name: str
    summary: str
    # Where the files come from, and the makers' own checkpoint. Where they are the same, the model is converted.
    repository: str
    original: str
    architecture: str
    total_billions: float
    active_billions: float
    licence: str
    # The first is the default.
    sizes_gb: Mapping[str, float]
    sampling: Mapping[str, float]
    sources: list[str]
    recommend: bool = True

    @property
    def default_quant(self) -> str:
        return next(iter(self.sizes_gb))

    def size_bytes(self, quant: str) -> int:
        return round(self.sizes_gb[quant] * GB)


@dataclass(frozen=True)
class Offer:
    spec: str
    # What has to be downloaded.
    size_bytes: int
    licence: str


@functools.cache
def entries() -> dict[str, Entry]:
    """By name, from the smallest to the largest."""
    here = Path(__file__).parent
    # An editable install leaves a copy in site-packages, but imports this module from the checkout.
    file = here / "models.toml" if (here / "models.toml").exists() else here.parent.parent / "models.toml"
    return {name: Entry(name, **fields) for name, fields in tomllib.loads(file.read_text(encoding="utf-8")).items()}


def entry_for(repository: str) -> Entry | None:
    return next((entry for entry in entries().values() if entry.repository.lower() == repository.lower()), None)


def spec_for(repository: str, tag: str) -> str:
    """The shortest way to name one model of a repository."""
    if not (entry := entry_for(repository)):
        return f"{repository}:{tag}"
    return entry.name if tag == entry.default_quant else f"{entry.name}:{tag}"


def recommend(memory_bytes: int, disk_bytes: int) -> Offer | None:
    """The largest recommended model whose download fits on the disk, and that needs no reads from it to decode."""
    for entry in reversed(entries().values()):
        for quant in entry.sizes_gb if entry.recommend else ():
            weights = download = disk = entry.size_bytes(quant)
            if entry.repository == entry.original:
                download = round(entry.total_billions * GB * CHECKPOINT_BYTES_PER_PARAMETER)
                # A conversion keeps the checkpoint, and writes an exact copy of it on the way.
                disk = 2 * download + weights
            if weights + MEMORY_RESERVE_BYTES <= memory_bytes * MEMORY_SHARE and disk <= disk_bytes:
                return Offer(spec_for(entry.repository, quant), download, entry.licence)
    return None
