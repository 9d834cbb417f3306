"""The models that a request may name. A name is only ever compared with these: it is never opened as a path."""

import asyncio
import re
from collections.abc import Iterable
from dataclasses import replace

from edgeserve.chat.records import Refusal
from edgeserve.models.library import LocalModel

# Clients come preset with these. gpt-oss is an open model, so whoever names it wants that one.
HOSTED = re.compile(r"claude-|chatgpt-|gpt-(?!oss)|o[0-9](-|$)")
# Not all that start so: LM Studio names open models like that, and whoever names one wants that one.
HOSTED_EMBEDDING = re.compile(r"text-embedding-(3-(small|large)|ada-002|[0-9]+)", re.IGNORECASE)
NO_MODEL = (
    "No model is loaded: name an installed one in the request (`edgeserve models` lists some), "
    "or run `edgeserve down`, then `edgeserve up MODEL`."
)
NO_EMBEDDING_MODEL = (
    "No embedding model is installed: `edgeserve pull` one in GGUF form, "
    "or start edgeserve with `--embedding-model FILE`."
)


async def offered(known: Iterable[LocalModel], on_peers: Iterable[LocalModel]) -> list[LocalModel]:
    """Chat models first, and among them the known ones. Each has a name of its own."""
    models: dict[str, LocalModel] = {}
    specs = set()
    for model in [*known, *await asyncio.to_thread(_installed), *on_peers]:
        if model.spec not in specs:
            specs.add(model.spec)
            name = model.spec if model.name.lower() in models else model.name
            models[name.lower()] = replace(model, name=name)
    return sorted(models.values(), key=lambda model: model.embeds)


async def resolve(
    asked: str, known: list[LocalModel], on_peers: list[LocalModel], default: LocalModel | None
) -> LocalModel:
    """A model of either kind. The known ones need no look at the disk."""
    name = asked.strip().lower()
    if model := _named(name, known):
        return model
    # An installed repository may have a name like a hosted model's.
    means_default = not name or (HOSTED.match(name) and "/" not in name)
    if default and means_default:
        return default
    models = await offered(known, on_peers)
    if model := _named(name, models):
        return model
    if not models or means_default:
        raise Refusal(NO_MODEL, "model_not_loaded")
    raise _not_installed(asked, models)


async def resolve_embedding(asked: str, known: list[LocalModel], on_peers: list[LocalModel]) -> LocalModel:
    """With no name or a hosted one, the only embedding model: vectors of two models must not be mixed by chance."""
    name = asked.strip().lower()
    if not (model := _named(name, known)):
        everything = await offered(known, on_peers)
        model, models = _named(name, everything), [model for model in everything if model.embeds]
    if (model and not model.embeds) or (not model and HOSTED.match(name) and "/" not in name):
        raise wrong_kind(asked, embeds=False)
    if model:
        return model
    if not models:
        raise Refusal(NO_EMBEDDING_MODEL, "model_not_found", "model")
    if name and not HOSTED_EMBEDDING.fullmatch(name):
        raise _not_installed(asked, models)
    if len(models) > 1:
        way_out = f"name one of {_choices(models)}, or start edgeserve with --embedding-model"
        raise Refusal(f"Several embedding models are installed: {way_out}.", param="model")
    return models[0]


def wrong_kind(name: str, embeds: bool) -> Refusal:
    kind, way_out = ("an embedding", "a chat") if embeds else ("a chat", "an embedding")
    message = f"{name[:200]!r} is {kind} model: for this endpoint, name {way_out} model from /v1/models."
    return Refusal(message, "wrong_model_kind", "model")


def _not_installed(asked: str, models: list[LocalModel]) -> Refusal:
    message = f"The model {asked[:200]!r} is not installed: `edgeserve pull` it, or use one of {_choices(models)}."
    return Refusal(message, "model_not_found", "model")


def _choices(models: list[LocalModel]) -> str:
    return ", ".join(repr(model.name) for model in models)


def _named(name: str, models: list[LocalModel]) -> LocalModel | None:
    return next((model for model in models if name in (model.name.lower(), model.spec.lower())), None)


def _installed() -> list[LocalModel]:
    from edgeserve.models import inventory

    return inventory.installed()
