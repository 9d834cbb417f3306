"""The three APIs as a client sees them. A reader raises on whatever its API would not send."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator

from benchmarks.soak.records import Ask, Call, Json, Reply, Turn

DESCRIPTION = "Works on the project's files."


class Dialect(ABC):
    path: str

    @abstractmethod
    def body(self, ask: Ask) -> Json:
        """Without the fields that all have."""

    @abstractmethod
    def read_whole(self, answer: Json, reply: Reply) -> None: ...

    @abstractmethod
    def read_event(self, data: str, reply: Reply) -> None: ...

    def read_error(self, answer: Json, reply: Reply) -> None:
        assert answer["error"].keys() == {"message", "type", "param", "code"}
        reply.ending, reply.reason = "error", answer["error"]["message"]


class Chat(Dialect):
    path = "/v1/chat/completions"

    def body(self, ask: Ask) -> Json:
        body: Json = {"messages": [{"role": "system", "content": ask.system}, *map(self._message, ask.turns)]}
        if ask.tools:
            body["tools"] = [{"type": "function", "function": tool} for tool in _tools(ask, "parameters")]
            body |= {"tool_choice": "required" if ask.kind == "call" else "none", "parallel_tool_calls": False}
        if ask.schema:
            body["response_format"] = {"type": "json_schema", "json_schema": {"name": "record", "schema": ask.schema}}
        return (
            body | {"max_tokens": ask.max_tokens} | ({"stream_options": {"include_usage": True}} if ask.stream else {})
        )

    def read_whole(self, answer: Json, reply: Reply) -> None:
        self._read(answer, "message", reply)
        reply.ending = "answer"

    def read_event(self, data: str, reply: Reply) -> None:
        if data == "[DONE]":
            reply.ending = "answer"
        elif "error" in (chunk := json.loads(data)):
            self.read_error(chunk, reply)
        else:
            self._read(chunk, "delta", reply)

    def _read(self, answer: Json, part: str, reply: Reply) -> None:
        reply.model = answer["model"]
        for choice in answer["choices"]:
            reply.text += choice[part].get("content") or ""
            reply.is_cut |= choice["finish_reason"] == "length"
            for call in choice[part].get("tool_calls") or []:
                _add_to_calls(reply, call["function"].get("name"), call["function"]["arguments"])
        if usage := answer.get("usage"):
            reply.prompt_tokens = usage["prompt_tokens"]
            reply.cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]

    def _message(self, turn: Turn) -> Json:
        if turn.call:
            call = {"id": turn.call_id, "type": "function", "function": turn.call._asdict()}
            return {"role": "assistant", "tool_calls": [call]}
        return {"role": turn.role, "content": turn.text} | ({"tool_call_id": turn.call_id} if turn.call_id else {})


class Responses(Dialect):
    path = "/v1/responses"

    def body(self, ask: Ask) -> Json:
        body: Json = {"instructions": ask.system, "input": [*map(self._item, ask.turns)], "store": False}
        if ask.tools:
            body["tools"] = [{"type": "function", **tool} for tool in _tools(ask, "parameters")]
            body |= {"tool_choice": "required" if ask.kind == "call" else "none", "parallel_tool_calls": False}
        if ask.schema:
            body["text"] = {"format": {"type": "json_schema", "name": "record", "schema": ask.schema}}
        return body | {"max_output_tokens": ask.max_tokens}

    def read_whole(self, answer: Json, reply: Reply) -> None:
        for item in answer["output"]:
            if item["type"] == "message":
                reply.text += "".join(part["text"] for part in item["content"])
            elif item["type"] == "function_call":
                _add_to_calls(reply, item["name"], item["arguments"])
        self._read_end(answer, reply)

    def read_event(self, data: str, reply: Reply) -> None:
        match (event := json.loads(data))["type"].removeprefix("response."):
            case "output_text.delta":
                reply.text += event["delta"]
            case "output_item.added" if event["item"]["type"] == "function_call":
                _add_to_calls(reply, event["item"]["name"], "")
            case "function_call_arguments.delta":
                _add_to_calls(reply, None, event["delta"])
            case "completed" | "incomplete":
                self._read_end(event["response"], reply)
            case "failed":
                assert event["response"]["error"]["code"] in ("server_error", "rate_limit_exceeded")
                reply.ending, reply.reason = "error", event["response"]["error"]["message"]

    def _read_end(self, answer: Json, reply: Reply) -> None:
        reply.ending, reply.model, reply.is_cut = "answer", answer["model"], answer["status"] == "incomplete"
        reply.prompt_tokens = answer["usage"]["input_tokens"]
        reply.cached_tokens = answer["usage"]["input_tokens_details"]["cached_tokens"]

    def _item(self, turn: Turn) -> Json:
        if turn.call:
            return {"type": "function_call", "call_id": turn.call_id, **turn.call._asdict()}
        if turn.call_id:
            return {"type": "function_call_output", "call_id": turn.call_id, "output": turn.text}
        return {"role": turn.role, "content": turn.text}


class Messages(Dialect):
    path = "/v1/messages"

    def body(self, ask: Ask) -> Json:
        body: Json = {"system": ask.system, "messages": [*map(self._message, ask.turns)]}
        if ask.tools:
            choice = {"type": "any", "disable_parallel_tool_use": True} if ask.kind == "call" else {"type": "none"}
            body |= {"tools": list(_tools(ask, "input_schema")), "tool_choice": choice}
        if ask.schema:
            body["output_config"] = {"format": {"type": "json_schema", "schema": ask.schema}}
        return body | {"max_tokens": ask.max_tokens}

    def read_whole(self, answer: Json, reply: Reply) -> None:
        for block in answer["content"]:
            reply.text += block.get("text", "")
            if block["type"] == "tool_use":
                _add_to_calls(reply, block["name"], json.dumps(block["input"]))
        self._read_end(answer["stop_reason"], answer["usage"], reply)
        reply.ending, reply.model = "answer", answer["model"]

    def read_event(self, data: str, reply: Reply) -> None:
        match (event := json.loads(data))["type"]:
            case "message_start":
                reply.model = event["message"]["model"]
            case "content_block_start" if event["content_block"]["type"] == "tool_use":
                _add_to_calls(reply, event["content_block"]["name"], "")
            case "content_block_delta" if event["delta"]["type"] == "input_json_delta":
                _add_to_calls(reply, None, event["delta"]["partial_json"])
            case "content_block_delta":
                reply.text += event["delta"].get("text", "")
            case "message_delta":
                self._read_end(event["delta"]["stop_reason"], event["usage"], reply)
            case "message_stop":
                reply.ending = "answer"
            case "error":
                self.read_error(event, reply)

    def read_error(self, answer: Json, reply: Reply) -> None:
        assert answer["type"] == "error" and answer["error"].keys() == {"type", "message"}
        reply.ending, reply.reason = "error", answer["error"]["message"]

    def _read_end(self, reason: str, usage: Json, reply: Reply) -> None:
        reply.is_cut, reply.cached_tokens = reason == "max_tokens", usage["cache_read_input_tokens"]
        reply.prompt_tokens = usage["input_tokens"] + reply.cached_tokens

    def _message(self, turn: Turn) -> Json:
        if turn.call:
            use = {"id": turn.call_id, "name": turn.call.name, "input": json.loads(turn.call.arguments)}
            return {"role": "assistant", "content": [{"type": "tool_use", **use}]}
        if turn.call_id:
            return {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": turn.call_id, "content": turn.text}],
            }
        return {"role": turn.role, "content": turn.text}


DIALECTS = {"chat": Chat(), "responses": Responses(), "messages": Messages()}


def body_of(ask: Ask) -> Json:
    return DIALECTS[ask.dialect].body(ask) | {"model": ask.model, "stream": ask.stream, "temperature": 0}


def _tools(ask: Ask, schema_field: str) -> Iterator[Json]:
    return ({"name": name, "description": DESCRIPTION, schema_field: schema} for name, schema in ask.tools.items())


def _add_to_calls(reply: Reply, name: str | None, arguments: str) -> None:
    """With no name, to the last one."""
    call = Call(name, "") if name else reply.calls.pop()
    reply.calls.append(call._replace(arguments=call.arguments + arguments))
