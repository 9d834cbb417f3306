"""Tells from file names alone which models a folder or repository holds, and which one is meant."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from edgeserve.errors import UserError
from edgeserve.shards import SHARD, shard_names

DEFAULT_QUANT = "Q4_K_M"
# What a repository gives when no quantisation is named: about four bits first, and types that our kernels handle.
PREFERRED = (DEFAULT_QUANT, "Q4_K_XL", "Q4_K_S", "Q4_K", "MXFP4", "MXFP4_MOE", "Q4_0", "Q5_K_M", "Q6_K", "Q8_0")

QUANT = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_(?:\d|NL|X{0,2}[A-Z]))*|(?:BF|FP?)(?:16|32)|F8_E4M3|(?:MX|NV)FP4(?:_MOE)?)"
    r"(?![A-Z0-9])"
)
# An upper-case MTP inside a name marks a whole model that carries its own draft head.
COMPANION = re.compile(r"(?i:mmproj|(^|/)(mtp|dspark)[-_.]|\b(draft|dflash\d?|eagle3)\b)|\b(mtp|dspark)-")


@dataclass(frozen=True)
class Variant:
    """One model. `file` is its only file or first shard, relative to the folder, with forward slashes."""

    file: str

    @property
    def shards(self) -> list[str]:
        return shard_names(self.file)

    @property
    def quant(self) -> str | None:
        found = QUANT.findall(self.file.upper())
        return found[-1] if found else None


def model_name(file_name: str) -> str:
    return re.sub(r"(?i)\.gguf$", "", SHARD.sub("", file_name))


def _is_model(file: str) -> bool:
    name = file.rpartition("/")[2]
    # Quantised models, too, are sometimes named after the imatrix that went into them.
    is_imatrix = "imatrix" in name.lower() and (Variant(name).quant or "F").removeprefix("B").startswith("F")
    is_hidden = "/." in f"/{file}"
    return name.lower().endswith(".gguf") and not (is_hidden or is_imatrix or COMPANION.search(file))


def variants_in(files: Iterable[str]) -> list[Variant]:
    return first_shards(filter(_is_model, files))


def first_shards(files: Iterable[str]) -> list[Variant]:
    firsts = {SHARD.sub(r"-00001-of-\2", file) for file in files}
    return [Variant(file) for file in sorted(firsts)]


def tag_of(variant: Variant, variants: Sequence[Variant]) -> str:
    """The shortest tag that tells this variant from the others."""
    return variant.quant if variant.quant and matching(variants, variant.quant) == [variant] else variant.file


def matching(variants: Sequence[Variant], tag: str) -> list[Variant]:
    """A tag is a quantisation or the name of a file."""
    wanted = tag.upper()
    return (
        [variant for variant in variants if wanted in map(str.upper, variant.shards)]
        or [variant for variant in variants if variant.quant == wanted]
        or [variant for variant in variants if variant.quant == f"UD-{wanted}"]
    )


def preferred(variants: Sequence[Variant]) -> list[Variant]:
    return next(filter(None, (matching(variants, quant) for quant in PREFERRED)), list(variants))


def select(variants: Sequence[Variant], tag: str | None) -> list[Variant]:
    return matching(variants, tag) if tag else preferred(variants)


def conversion_quant(tag: str | None) -> str:
    """The converter knows which it can write; this only keeps the tag fit for a file's name."""
    if tag and not re.fullmatch(r"\w{1,32}", tag, re.ASCII):
        raise UserError(f"{tag} is not a quantisation: name one such as {DEFAULT_QUANT} or Q8_0.")
    return (tag or DEFAULT_QUANT).upper()


def only(chosen: Sequence[Variant], variants: Sequence[Variant], where: str, tag: str | None) -> Variant:
    """The one chosen variant, or an error that lists the choices."""
    if len(chosen) == 1:
        return chosen[0]
    choices = ", ".join(sorted(tag_of(variant, variants) for variant in chosen or variants))
    fault = "holds several models" if chosen else f"has no {tag}"
    raise UserError(f"{where} {fault}: write {where}:CHOICE with one of {choices}.")
