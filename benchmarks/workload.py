"""What a coding agent sends: a long system prompt, a growing conversation, side requests, an edit and a restart."""

import asyncio
from collections.abc import Iterator, Sequence
from pathlib import Path

from edgeserve.chat.records import ChatRequest, Message
from edgeserve.chat.renderer import Renderer
from edgeserve.chat.service import Chat
from edgeserve.cli.bench.text import prompt
from edgeserve.engine.records import EngineOptions
from edgeserve.engine.supervision.supervisor import Engine

TURNS, EDIT_AT_TURN, EDITED_TURN, RESTART_AT_TURN, SIDE_REQUEST_EVERY = 20, 12, 6, 16, 3
# In words, of about 1.4 tokens each.
SYSTEM_WORDS, RESULT_WORDS, REPLY_WORDS, SIDE_WORDS = 5950, 130, 30, 200
Request = Sequence[Message]


def requests() -> Iterator[Request | None]:
    """None is a restart. The assistant's turns are fixed texts, so that every server gets the same prompts."""
    history = [Message("system", prompt(SYSTEM_WORDS, 0))]
    for turn in range(TURNS):
        if turn == EDIT_AT_TURN:
            history[1 + 2 * EDITED_TURN] = Message("user", "This old result was removed to save room.")
        if turn == RESTART_AT_TURN:
            yield None
        history.append(Message("user", prompt(RESULT_WORDS, 100 + turn)))
        yield tuple(history)
        history.append(Message("assistant", prompt(REPLY_WORDS, 200 + turn)))
        if turn % SIDE_REQUEST_EVERY == 0:
            yield Message("system", "Give this text a title."), Message("user", prompt(SIDE_WORDS, 300 + turn))


def tokenised(model: Path) -> tuple[list[list[int]], set[int]]:
    """Each request's prompt, and the model's control tokens."""

    async def tokenise() -> tuple[list[list[int]], set[int]]:
        engine = await Engine.start(EngineOptions(model))
        renderer = Renderer(engine.facts.chat_template, engine.facts)
        try:
            chat = Chat(engine, renderer, {})
            prompts = [list(await chat.tokenise(ChatRequest(tuple(request)))) for request in requests() if request]
            return prompts, set(engine.facts.control_tokens.values())
        finally:
            await asyncio.gather(engine.stop(), renderer.close())

    return asyncio.run(tokenise())
