"""Which model `up` serves when none is named."""

import shutil
import sys
from contextlib import suppress

import psutil

from edgeserve.errors import UserError
from edgeserve.home import home
from edgeserve.models import catalog, library

LAST_USED = "last-model"


def remember(spec: str) -> None:
    # A full disk is no reason to stop serving.
    with suppress(OSError):
        (home() / LAST_USED).write_text(spec, encoding="utf-8", errors="surrogateescape")


def default_model() -> str | None:
    """Never one that needs a download, unless the user agrees to it."""
    return _last_used() or (_offer() if sys.stdin.isatty() and sys.stderr.isatty() else None)


def _last_used() -> str | None:
    try:
        spec = (home() / LAST_USED).read_text(encoding="utf-8", errors="surrogateescape").strip()
    except OSError:
        return None
    if not spec:
        return None
    with suppress(UserError):
        if library.find(spec):
            return spec
    return None


def _offer() -> str | None:
    offer = catalog.recommend(psutil.virtual_memory().total, shutil.disk_usage(home()).free)
    if offer is None:
        return None
    question = f"The best model for this machine is {offer.spec} ({offer.size_bytes / 1e9:.1f} GB, {offer.licence})."
    print(question, "Download it? [y/N] ", end="", file=sys.stderr, flush=True)
    return offer.spec if sys.stdin.readline().strip().lower() in ("y", "yes") else None
