"""The models that a request may name. A name is only ever compared with these: it is never opened as a path."""

import asyncio
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from edgeserve.chat.records import Refusal
from edgeserve.errors import UserError
from edgeserve.models import library
from edgeserve.models.library import LocalModel

# Clients come preset with these. gpt-oss is an open model, so whoever names it wants that one.
HOSTED = re.compile(r"claude-|chatgpt-|gpt-(?!oss)|o[0-9](-|$)")
NO_MODEL = (
    "No model is loaded: name an installed one in the request (`edgeserve models` lists some), "
    "or run `edgeserve down`, then `edgeserve up MODEL`."
)


async def offered(known: Iterable[LocalModel]) -> list[LocalModel]:
    """The known ones first, then the installed ones, each under a name of its own."""
    models: dict[str, LocalModel] = {}
    for model in [*known, *await asyncio.to_thread(_installed)]:
        if not any(model.spec == other.spec for other in models.values()):
            name = model.spec if model.name.lower() in models else model.name
            models[name.lower()] = replace(model, name=name)
    return list(models.values())


async def resolve(asked: str, known: list[LocalModel]) -> LocalModel:
    """The first of the known models is the default. They need no look at the disk."""
    name = asked.strip().lower()
    if model := _named(name, known):
        return model
    # An installed repository may have a name like a hosted model's.
    means_default = not name or (HOSTED.match(name) and "/" not in name)
    if known and means_default:
        return known[0]
    models = await offered(known)
    if model := _named(name, models):
        return model
    if not models or means_default:
        raise Refusal(NO_MODEL, "model_not_loaded")
    choices = ", ".join(repr(model.name) for model in models)
    raise Refusal(
        f"The model {asked[:200]!r} is not installed: `edgeserve pull` it, or use one of {choices}.",
        "model_not_found",
        "model",
    )


def _named(name: str, models: list[LocalModel]) -> LocalModel | None:
    return next((model for model in models if name in (model.name.lower(), model.spec.lower())), None)


def _installed() -> list[LocalModel]:
    from edgeserve.models import inventory

    found = []
    # What cannot be read is not offered, and is no reason to refuse the rest.
    with suppress(UserError):
        for item in inventory.items():
            with suppress(UserError):
                if item.variant and (model := library.find(item.spec)):
                    found.append(model)
    return found
