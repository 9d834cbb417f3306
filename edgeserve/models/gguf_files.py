"""A GGUF model on disk: one file or several shards, checked whole."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from edgeserve.errors import UserError
from edgeserve.gguf_header import Header, joined, read_header
from edgeserve.shards import shard_names

# The key under general.sampling: the field of Sampling, its type, and the lowest and highest values that make sense.
SAMPLING_KEYS = {
    "temp": ("temperature", float, 0, 100),
    "top_k": ("top_k", int, 0, 2**31 - 1),
    "top_p": ("top_p", float, 1e-6, 1),
    "min_p": ("min_p", float, 0, 1),
    "penalty_repeat": ("repeat_penalty", float, 1e-6, 100),
}
# llama.cpp's numbers for the mean, the first token and the last token; and for a reranker's score.
POOLINGS, RANKING = (1, 2, 3), 4


@dataclass(frozen=True)
class WholeGguf:
    # The file, or the first shard.
    path: Path
    sampling: Mapping[str, float]
    # Of all the shards together.
    header: Header

    @property
    def embeds(self) -> bool:
        """Whether it gives vectors or scores, and so cannot chat."""
        architecture = str(self.header.metadata.get("general.architecture"))
        pooling = self.header.metadata.get(f"{architecture}.pooling_type")
        return "bert" in architecture or pooling in (*POOLINGS, RANKING)


def check_whole(path: Path) -> WholeGguf:
    """`path` may be any shard."""
    headers = {path: read_header(path)}
    count = headers[path].metadata.get("split.count", 0)
    shards = [path] if count in (0, 1) else [path.with_name(name) for name in shard_names(path.name)]
    if count not in (0, len(shards)):
        raise UserError(
            f"{path} is one of {count!r} shards, but is not named like NAME-00001-of-00002.gguf: "
            "give the shards their original names."
        )
    for shard in shards:
        if not shard.exists():
            raise UserError(f"The shard {shard} is missing: put all {len(shards)} shards in one folder.")
    headers |= {shard: read_header(shard) for shard in shards if shard != path}
    whole = joined([headers[shard] for shard in shards])
    metadata, tensors = whole.metadata, len(whole.tensors)
    if len(shards) > 1 and (
        [headers[shard].metadata.get("split.no") for shard in shards] != list(range(len(shards)))
        or tensors != metadata.get("split.tensors.count")
    ):
        raise UserError(f"The shards of {shards[0]} do not belong together: download them again from one source.")
    kind = "mmproj" if metadata.get("general.architecture") == "clip" else metadata.get("general.type")
    if kind in ("mmproj", "imatrix", "adapter"):
        raise UserError(f"{path} is an {kind} file, which only accompanies a model: give the model's own GGUF file.")
    if not tensors:
        raise UserError(f"{path} holds no weights: give the model's own GGUF file.")
    return WholeGguf(shards[0], _sampling(whole), whole)


def whole_or_none(path: Path) -> WholeGguf | None:
    try:
        return check_whole(path)
    except (UserError, OSError):
        return None


def _sampling(header: Header) -> dict[str, float]:
    given = {field: header.metadata.get(f"general.sampling.{key}") for key, (field, *_) in SAMPLING_KEYS.items()}
    return sane_sampling(given)


def sane_sampling(given: Mapping[str, object]) -> dict[str, float]:
    """Those defaults that make sense, by field of Sampling."""
    defaults = {}
    for field, kind, lowest, highest in SAMPLING_KEYS.values():
        value = given.get(field)
        if isinstance(value, int | float) and lowest <= value <= highest:
            # Rounded, because float32 holds 0.7 as 0.699999988.
            defaults[field] = kind(round(value, 6))
    return defaults
