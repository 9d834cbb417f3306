"""A model's header, and those of its other quantisations, without downloading or converting any weights."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from edgeserve.errors import UserError
from edgeserve.gguf_header import CutShort, Header, joined, parse_header
from edgeserve.models import catalog, checkpoints, fetch, hub, library, specs, store, variants
from edgeserve.models.convert import estimate
from edgeserve.models.convert.checkpoint import read_json
from edgeserve.models.gguf_files import check_whole
from edgeserve.models.specs import LocalPath, Repository

# Later shards have short headers. A first one, with the vocabulary, has up to about 20 MB.
FIRST_READ_BYTES, MAX_HEADER_BYTES = 256 << 10, 256 << 20
SHARDS_AT_ONCE = 4


@dataclass(frozen=True)
class Build:
    """One quantisation of a model."""

    # What to give as MODEL. For one that nobody is known to offer, only the quantisation's name.
    name: str
    size_bytes: int
    read_header: Callable[[], Header]
    offered: bool = True


@dataclass(frozen=True)
class Outline:
    name: str
    header: Header
    # None until it is downloaded or converted.
    path: Path | None
    builds: Callable[[], Sequence[Build]]
    # A conversion's sizes are exact only once it is done.
    estimated: bool = False


@store.explained()
def outline(spec: str) -> Outline:
    wanted = specs.parse(spec)
    if model := library.find(spec):
        header = check_whole(model.path).header
        return Outline(model.name, header, model.path, partial(_builds_beside, wanted, header))
    return _outline_absent(wanted)


def _outline_absent(wanted: Repository | LocalPath) -> Outline:
    if isinstance(wanted, LocalPath):
        config = read_json(wanted.path / checkpoints.CONFIG)
        return _of_checkpoint(config, wanted.tag, lambda quant: f"{wanted.path}:{quant}")
    name = partial(catalog.spec_for, wanted.id)
    if folder := fetch.checkpoint_here(wanted):
        return _of_checkpoint(read_json(folder / checkpoints.CONFIG), wanted.tag, name)
    listing = hub.listing(wanted.id)
    if not (chosen := fetch.choose_variant(listing, wanted.tag)):
        return _of_checkpoint(hub.read_config(wanted.id, listing.files[checkpoints.CONFIG]), wanted.tag, name)
    offered = variants.variants_in(listing.files)
    builds = {
        variant: Build(
            name(variants.tag_of(variant, offered)),
            sum(listing.files[shard].size for shard in variant.shards if shard in listing.files),
            partial(_remote_header, listing, variant),
        )
        for variant in offered
    }
    return Outline(builds[chosen].name, builds[chosen].read_header(), None, lambda: list(builds.values()))


def _of_checkpoint(config: Mapping[str, Any], tag: str | None, name: Callable[[str], str]) -> Outline:
    quant = variants.conversion_quant(tag)
    if quant not in estimate.BITS:
        raise UserError(f"A checkpoint cannot be quantised to {quant!r}: choose one of {', '.join(estimate.BITS)}.")

    def builds() -> list[Build]:
        return [_known(name(each), estimate.checkpoint_header(config, each), offered=True) for each in estimate.BITS]

    return Outline(name(quant), estimate.checkpoint_header(config, quant), None, builds, estimated=True)


def _builds_beside(wanted: Repository | LocalPath, header: Header) -> Sequence[Build]:
    """For a model that is here: what its source offers, or else what quantising it would give."""
    with suppress(UserError):
        if isinstance(wanted, Repository) or checkpoints.is_checkpoint(wanted.path):
            return _outline_absent(wanted).builds()
    return [_known(quant, estimate.quantised(header, quant), offered=False) for quant in estimate.BITS]


def _known(name: str, header: Header, offered: bool) -> Build:
    return Build(name, header.whole_bytes, lambda: header, offered)


def _remote_header(listing: hub.Listing, variant: variants.Variant) -> Header:
    with ThreadPoolExecutor(SHARDS_AT_ONCE) as pool:
        return joined(list(pool.map(partial(_shard_header, listing.repository), fetch.shards_of(listing, variant))))


def _shard_header(repository: str, file: hub.RemoteFile) -> Header:
    """Nothing says how long a header is, so each read doubles what is known."""
    data, limit, name = bytearray(), min(file.size, MAX_HEADER_BYTES), f"{file.name} of {repository}"
    while len(data) < limit:
        data += hub.read_range(repository, file, len(data), min(limit, max(FIRST_READ_BYTES, 2 * len(data))))
        with suppress(CutShort):
            if (header := parse_header(data, name)).whole_bytes <= file.size:
                return header
            break
    raise UserError(f"{name} is cut off or damaged: choose another quantisation or repository.")
