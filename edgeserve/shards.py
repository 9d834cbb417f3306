"""The names of the files of a GGUF model that comes in several."""

import re

SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")


def shard_names(name: str) -> list[str]:
    """The names of all shards, given that of any."""
    match = SHARD.search(name)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        return [name]
    return [SHARD.sub(f"-{number:05}-of-{match[2]}", name) for number in range(1, int(match[2]) + 1)]
