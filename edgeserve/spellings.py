"""Counts, times, origins and lists, as people write them. Each reader raises a ValueError that says what to give."""

import math
import re

from edgeserve.sizes import without_grouping

SECONDS_IN = {"s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3600, "hr": 3600, "hour": 3600}
SECONDS_IN |= {"d": 86400, "day": 86400}


def token_count(text: str) -> int:
    """Reads 4096, 32k or 1M. As in the names of context sizes, k is 1024."""
    # A count has no decimals, so here a comma can only group.
    match = re.fullmatch(r"([0-9][0-9\s_,']{0,12}?)\s*([km]?)(?:\s*tokens)?", text.strip().lower())
    if not match or not (digits := without_grouping(match[1].replace(",", "_"))).isdigit():
        raise ValueError("give a whole number of tokens, such as 4096 or 32k")
    return int(digits) * {"": 1, "k": 2**10, "m": 2**20}[match[2]]


def duration_seconds(text: str) -> float:
    """Reads 90s, `30 minutes` or 1h30m. `never` is infinite."""
    if (spelt := re.sub(r",(?=[0-9]{1,2}\b|[0-9]{1,2}[a-z])", ".", text.strip().lower())) == "never":
        return math.inf
    part = rf"([0-9]{{1,15}}(?:\.[0-9]{{1,20}})?)\s*({'|'.join(sorted(SECONDS_IN, key=len, reverse=True))})"
    # Not `ms`, which would otherwise pass as the plural of `m`.
    if not re.fullmatch(rf"(?:{part}(?:(?<=[a-z]{{2}})s)?\s*)+", spelt):
        raise ValueError("give a time with its unit, such as 90s, 30m or 2h, or never")
    seconds = sum(float(count) * SECONDS_IN[unit] for count, unit in re.findall(part, spelt))
    if seconds < 1:
        raise ValueError("give at least 1s, or never")
    return seconds


def origin(text: str) -> str:
    """An origin as browsers send it: in lower case, with no path and no default port."""
    match = re.fullmatch(r"([a-z][a-z0-9+.-]*)://([a-z0-9._-]+|\[[0-9a-f:]+\])(:[0-9]+)?/?", text.strip().lower())
    if not match:
        raise ValueError("name each origin in full, such as http://localhost:3000")
    scheme, host, port = match.groups("")
    return f"{scheme}://{host}{'' if (scheme, port) in [('http', ':80'), ('https', ':443')] else port}"


def listed(given: object) -> list[str]:
    """From a list, from text with commas, or from both."""
    lists = given if isinstance(given, list | tuple) else [given]
    return [entry.strip() for item in lists for entry in str(item).split(",") if entry.strip()]
