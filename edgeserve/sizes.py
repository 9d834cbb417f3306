"""Sizes in bytes, as people write and read them."""

import re
from decimal import Decimal

from rich.filesize import decimal

# A smaller number without a unit could as well mean megabytes or gigabytes.
LEAST_BARE_BYTES = 10**7


def byte_count(text: str) -> int:
    """Reads 8GB, `8 gb`, 8G or 1.5GiB. GB is 10^9 bytes, and GiB 2^30."""
    match = re.fullmatch(r"([0-9]{1,30}(?:\.[0-9]{1,15})?|\.[0-9]{1,15})\s*(?:([kmgt])(i?))?(b?)", text.strip().lower())
    if not match or (not match[2] and not match[4] and Decimal(match[1]) < LEAST_BARE_BYTES):
        raise ValueError("give a size with its unit, such as 8GB, 1.5GiB or 600MB")
    power = "kmgt".index(match[2]) + 1 if match[2] else 0
    return int(Decimal(match[1]) * (1024 if match[3] else 1000) ** power)


def memory_bound(text: str) -> int | None:
    """A size, or None for `auto`."""
    if text.strip().lower() == "auto":
        return None
    if not 0 < (size := byte_count(text)) < 2**60:
        raise ValueError("give a size that a machine could have, such as 8GB, or auto for no bound")
    return size


def describe_bytes(count: float, round_up: bool = False) -> str:
    """With `round_up`, a figure that is enough when it is typed back."""
    size = int(count)
    if round_up and size >= 1000:
        tenth = 1000 ** ((len(str(size)) - 1) // 3) // 10
        size = -(-size // tenth) * tenth
    return decimal(size)
