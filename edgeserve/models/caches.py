"""Every folder on this machine that holds files of a hub repository."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import constants

from edgeserve.models import checkpoints, store

OURS = "edgeserve"


@dataclass(frozen=True)
class Copy:
    repository: str
    folder: Path
    owner: str


def copies(pattern: str = "*/*") -> Iterator[Copy]:
    """Ours first."""
    shelves = [(store.conversions(), OURS), (store.downloads(), OURS)]
    for shelf, owner in shelves + [(shelf, "LM Studio") for shelf in _lm_studio_shelves()]:
        # Another program's folder that we may not read is no reason to fail.
        with suppress(PermissionError):
            yield from (Copy(name, folder, owner) for name, folder in store.repositories_in(shelf, pattern))
    with suppress(PermissionError):
        yield from _hugging_face_snapshots(pattern)


def copies_of(repository: str) -> list[Copy]:
    return list(copies(store.in_any_case(repository)))


def checkpoint_of(repository: str) -> Path | None:
    return next((copy.folder for copy in copies_of(repository) if checkpoints.is_complete(copy.folder)), None)


def _hugging_face_snapshots(pattern: str) -> Iterator[Copy]:
    # scan_cache_dir would stat every blob of every repository, and drops a whole repository over one broken link.
    for folder in sorted(Path(constants.HF_HUB_CACHE).glob(f"models--{pattern.replace('/', '--')}")):
        repository = folder.name.removeprefix("models--").replace("--", "/")
        # Other branches and tags may hold another model. Older states of main have no ref, and are still good.
        refs = {name: _text(folder / "refs" / name) for name in store.files_in(folder / "refs")}
        main = refs.pop("main", None)
        snapshots = [
            path for path in folder.glob("snapshots/*/") if path.name == main or path.name not in refs.values()
        ]
        for snapshot in sorted(snapshots, key=lambda path: (path.name != main, -path.stat().st_mtime)):
            yield Copy(repository, snapshot, "Hugging Face cache")


def _lm_studio_shelves() -> list[Path]:
    homes = [Path.home() / ".lmstudio", Path.home() / ".cache" / "lm-studio"]
    if moved := _text(Path.home() / ".lmstudio-home-pointer"):
        homes.insert(0, Path(moved))
    shelves = [home / "models" for home in homes]
    for home in homes:
        with suppress(ValueError, LookupError, TypeError):
            shelves.append(Path(json.loads(_text(home / "settings.json"))["downloadsFolder"]))
    return [shelf for shelf in dict.fromkeys(shelves) if shelf.is_absolute()]


def _text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig", errors="replace").strip()
    except OSError:
        return ""
