"""Our events, translated to OpenAI's chat completion, whole or in chunks."""

import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from edgeserve.api.errors import describe
from edgeserve.api.wire import event
from edgeserve.chat.records import Done, Event, Text
from edgeserve.engine.supervisor import EngineFailure


async def whole(events: AsyncGenerator[Event, None], model: str) -> dict[str, Any]:
    head = _head("chat.completion", model)
    received = [item async for item in events]
    done = received[-1]
    assert isinstance(done, Done)
    content = "".join(item.text for item in received if isinstance(item, Text))
    message = {"role": "assistant", "content": content, "refusal": None}
    choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": done.reason}
    return {**head, "choices": [choice], "usage": _usage(done)}


async def chunks(events: AsyncGenerator[Event, None], model: str, with_usage: bool) -> AsyncGenerator[bytes, None]:
    head = _head("chat.completion.chunk", model) | ({"usage": None} if with_usage else {})

    def chunk(delta: dict[str, str], reason: str | None = None) -> bytes:
        return event({**head, "choices": [{"index": 0, "delta": delta, "finish_reason": reason}]})

    async with aclosing(events):
        yield chunk({"role": "assistant", "content": ""})
        try:
            async for item in events:
                if isinstance(item, Text):
                    yield chunk({"content": item.text})
                else:
                    usage = event({**head, "choices": [], "usage": _usage(item)}) if with_usage else b""
                    yield chunk({}, item.reason) + usage + b"data: [DONE]\n\n"
        except EngineFailure as failure:
            yield event(describe(failure)[1])


def _head(kind: str, model: str) -> dict[str, Any]:
    return {"id": f"chatcmpl-{secrets.token_hex(12)}", "object": kind, "created": int(time.time()), "model": model}


def _usage(done: Done) -> dict[str, Any]:
    return {
        "prompt_tokens": done.prompt_tokens,
        "completion_tokens": done.completion_tokens,
        "total_tokens": done.prompt_tokens + done.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": done.cached_tokens},
    }
