import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgeserve.api.limits import MAX_ANSWERS, MAX_BODY_BYTES, MAX_SCHEMA_BYTES, MAX_SCHEMA_DEPTH, MAX_TOOLS, MAX_VALUES
from edgeserve.api.openai.chat_request import ChatBody
from edgeserve.api.wire import parse
from edgeserve.chat.records import Refusal
from tests.api.daemons import user

CHAT = "/v1/chat/completions"
HELLO = b'{"max_tokens":1,"messages":[{"role":"user","content":"Hi"}],%b}'


def error_of(response, status):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


def tool(name="note", **function):
    return {"type": "function", "function": {"name": name, **function}}


def nested(depth):
    return {"items": nested(depth - 1)} if depth > 1 else {}


MALFORMED = {
    "empty": b"",
    "cut": b'{"messages":',
    "not an object": b"[]",
    "not UTF-8": HELLO % b'"stop":"\xff"',
    "NaN": HELLO % b'"temperature":NaN',
    "overflow": HELLO % b'"temperature":1e999',
    "long float": HELLO % (b'"top_p":' + b"9" * 400),
    "long integer": HELLO % (b'"seed":' + b"9" * 5000),
    "lone surrogate": HELLO % b'"stop":"\\ud83d"',
    "deep": HELLO % (b'"x":' + b"[" * 100_000 + b"]" * 100_000),
}


@pytest.mark.parametrize("body", MALFORMED.values(), ids=MALFORMED)
def test_malformed_json(daemon, body):
    assert error_of(daemon.http.post(CHAT, content=body), 400)["type"] == "invalid_request_error"


def test_a_body_of_countless_values_is_refused_before_it_is_parsed(daemon):
    body = HELLO % (b'"x":[' + b"[]," * (MAX_VALUES // 2) + b"0]")
    assert "commas" in error_of(daemon.http.post(CHAT, content=body), 413)["message"]


def test_a_byte_order_mark_is_fine(daemon):
    assert daemon.http.post(CHAT, content=b"\xef\xbb\xbf" + HELLO % b'"n":1').status_code == 200


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "robot", "content": ""}]}, "messages[0].role"),
        ({"messages": user(None)}, "messages[0].content"),
        ({"messages": user([{"type": "text"}])}, "messages[0].content[0]"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"temperature": "hot"}, "temperature"),
        ({"seed": 2**64}, "seed"),
        ({"stop": [1]}, "stop[0]"),
        ({"logit_bias": {"-1": 1}}, "logit_bias"),
        ({"logit_bias": {"49155": 1}}, "logit_bias"),
        ({"logit_bias": {"1": 1e30}}, "logit_bias"),
        ({"n": MAX_ANSWERS + 1}, "n"),
        ({"top_logprobs": 3}, "top_logprobs"),
        ({"reasoning_effort": "vast"}, "reasoning_effort"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"id": "c1"}]}]}, "messages[0].tool_calls[0].function"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [tool()], "tool_choice": tool("other")}, "tool_choice"),
        ({"tools": [tool("two\nlines")]}, "tools"),
        ({"tools": [tool(f"t{index}") for index in range(MAX_TOOLS + 1)]}, "tools"),
        ({"tools": [tool(parameters={"description": "x" * MAX_SCHEMA_BYTES})]}, "tools"),
        ({"tools": [tool(parameters=nested(MAX_SCHEMA_DEPTH + 1))]}, "tools"),
    ],
)
def test_a_bad_field_is_named(daemon, fields, param):
    assert error_of(daemon.post(**fields), 400)["param"] == param


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [{"type": "custom", "custom": {"name": "sketch"}}]},
        {"modalities": ["text", "audio"]},
        {"web_search_options": {}},
        {"messages": user([{"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}])},
        {"messages": user([{"type": "hologram"}])},
    ],
)
def test_what_is_not_honoured_is_not_ignored(daemon, fields):
    assert error_of(daemon.post(**fields), 400)["code"] == "unsupported_parameter"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"suffix": "end"}, "suffix"),
        ({"best_of": 2}, "best_of"),
        ({"echo": True, "logprobs": 1}, "echo"),
        ({"prompt": []}, "prompt"),
        ({"prompt": ["a", 1]}, "prompt"),
        ({"prompt": [49155]}, "prompt"),
        ({"prompt": ["a", "b"], "n": MAX_ANSWERS}, "n"),
    ],
)
def test_a_text_completion_that_cannot_be_made(daemon, fields, param):
    assert error_of(daemon.http.post("/v1/completions", json={"prompt": "Once"} | fields), 400)["param"] == param


@pytest.mark.parametrize("schema", [{"type": "string", "pattern": "^[a-$"}, {"$ref": "#/$defs/absent"}])
def test_a_schema_that_cannot_be_enforced_is_refused_by_its_keyword(daemon, schema):
    response = daemon.post(response_format={"type": "json_schema", "json_schema": {"name": "c", "schema": schema}})
    assert [*schema][-1] in error_of(response, 400)["message"]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.sampled_from(["user", "text"]),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["role", "content", "type", "text", "7"]), inner),
    max_leaves=6,
)


@settings(max_examples=300)
@given(st.sampled_from([*ChatBody.model_fields]), JSON)
def test_any_value_in_any_field_is_taken_or_refused(name, value):
    try:
        request = parse(json.dumps({"messages": user("Hi"), name: value}).encode(), ChatBody).translate()
    except Refusal as refusal:
        assert refusal.code == "invalid_json" or refusal.param.startswith(name)
    else:
        assert None not in request.sampling.values()


@pytest.mark.parametrize("announced", [True, False])
def test_an_oversized_body(daemon, announced):
    body = b" " * (MAX_BODY_BYTES + 1)
    error_of(daemon.http.post(CHAT, content=body if announced else iter([body])), 413)


def test_wrong_path_and_method(daemon):
    error_of(daemon.http.post("/chat/completions"), 404)
    assert "POST" in error_of(daemon.http.get(CHAT), 405)["message"]


@pytest.mark.parametrize("host", ["shop.example", "localhost.shop.example", "127.0.0.1.shop.example:80", ""])
def test_other_hosts_are_refused(daemon, host):
    assert "--host" in error_of(daemon.http.get("/health", headers={"Host": host}), 403)["message"]


@pytest.mark.parametrize("host", ["localhost", "LocalHost:11500", "127.0.0.1", "[::1]", "[::1]:80"])
def test_loopback_hosts_pass(daemon, host):
    assert daemon.http.get("/health", headers={"Host": host}).status_code == 200


@pytest.mark.parametrize("origin", ["https://shop.example", "null", "", "http://localhost:3001"])
def test_other_origins_are_refused(daemon, origin):
    response = daemon.http.post(CHAT, content=HELLO % b'"n":1', headers={"Origin": origin})
    assert "--allow-origin" in error_of(response, 403)["message"]


def test_an_allowed_origin_gets_cors_headers(daemon):
    origin = {"Origin": "http://localhost:3000"}
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    for response in daemon.http.options(CHAT, headers=origin | asking), daemon.http.get("/v1/models", headers=origin):
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, origin["Origin"])
