"""Reads config.toml."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from edgeserve.errors import UserError
from edgeserve.toml_text import nearest, read_toml

# config.toml has no sections, but headings like these cannot change what a key means.
PLAIN_HEADINGS = ("edgeserve", "up", "server", "serve", "settings", "config", "general", "default")


def read_config(path: Path, settings: Collection[str]) -> dict[str, Any]:
    try:
        table = read_toml(path)
    except FileNotFoundError:
        return {}
    config = {}
    for key, value in _entries(table):
        name = re.sub(r"[-.\s]", "_", key.lower())
        if name not in settings:
            flat = ", and it goes above any [section]" if "." in key else ""
            last = name.rpartition("_")[2] if flat else name
            meant = last if last in settings else nearest(name, settings)
            raise UserError(f"{path} has an unknown key {key!r}: the nearest setting is {meant!r}{flat}.")
        if name in config:
            raise UserError(f"{path} sets {name!r} twice: keep one.")
        # Unquoted, a key that starts with `#` would be no key at all, and one that looks like a number another key.
        if name == "api_key" and not (isinstance(value, str) and value):
            raise UserError(f"{path} has an unclear api_key: put the key in double quotes, or remove the line.")
        # As text, like the other two sources: pydantic would take `true` for the number 1.
        config[name] = value if isinstance(value, list) else str(value)
    # As in the environment, what is empty is not set.
    return {name: value for name, value in config.items() if value != ""}


def _entries(table: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """`port` under [pool] is pool.port, and never the API's port."""
    for heading, inside in table.items():
        if isinstance(inside, dict):
            prefix = "" if heading.lower() in PLAIN_HEADINGS else f"{heading}."
            yield from ((prefix + key, value) for key, value in _entries(inside))
        else:
            yield heading, inside
