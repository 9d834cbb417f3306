"""The limits on a request, whatever its dialect."""

import pydantic_core

from edgeserve.chat.records import ChatRequest, Refusal, Schema

# As at Anthropic. Agents send each old screenshot again at every turn.
MAX_BODY_BYTES = 32 * 2**20
# Once parsed, each may take 200 bytes, and no stream goes on while they are. Texts that fit a context have far fewer.
MAX_VALUES = 2**20

# For dialects to put on their lists, so that a vast one is refused before it is looked through.
MAX_MESSAGES = 20_000
MAX_PARTS = 10_000
MAX_TOOLS = 1_024
MAX_ANSWERS = 128

MAX_NAME_CHARACTERS = 256
MAX_SCHEMA_BYTES = 2**18
MAX_SCHEMA_DEPTH = 64


def check(request: ChatRequest) -> None:
    if len(request.tools) > MAX_TOOLS:
        raise Refusal(f"There are {len(request.tools)} tools: send at most {MAX_TOOLS}.", param="tools")
    for tool in request.tools:
        if not 0 < len(tool.name) <= MAX_NAME_CHARACTERS or not tool.name.isprintable():
            raise Refusal(f"A tool's name should be 1 to {MAX_NAME_CHARACTERS} printable characters.", param="tools")
        _check_schema(tool.parameters, f"The schema of the tool {tool.name!r}", "tools")
    if request.schema is not None:
        _check_schema(request.schema, "The answer's schema", None)


def _check_schema(schema: Schema, what: str, param: str | None) -> None:
    if len(pydantic_core.to_json(schema)) > MAX_SCHEMA_BYTES:
        raise Refusal(f"{what} is larger than {MAX_SCHEMA_BYTES // 2**10} KiB: shorten it.", param=param)
    level: list[object] = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        level = [inner for outer in level for inner in _containers_in(outer)]
        if not level:
            return
    raise Refusal(f"{what} is nested more than {MAX_SCHEMA_DEPTH} deep: flatten it with $ref.", param=param)


def _containers_in(value: object) -> list[object]:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [item for item in items if isinstance(item, dict | list)]
