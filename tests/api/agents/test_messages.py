"""Anthropic's Messages API, through its SDK, over a scripted model."""

import anthropic
import pytest

from edgeserve.api import answers
from edgeserve.engine.supervision.supervisor import EngineFailure
from tests.api.agents.clients import NOTE_SCHEMA, call, claude, frames, in_order
from tests.api.daemons import user

NOTE = {"name": "note", "input_schema": NOTE_SCHEMA}
THINKS = {"type": "adaptive"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}


def text(words):
    return {"type": "text", "text": words}


def after_call(*content, **result):
    return [
        *user("Save x"),
        {"role": "assistant", "content": [{"type": "tool_use", "id": "t1", "name": "note", "input": {"text": "x"}}]},
        *user([{"type": "tool_result", "tool_use_id": "t1", "content": list(content), **result}]),
    ]


def post(server, path="/v1/messages", **fields):
    return server.http.post(path, json={"messages": user("Hi")} | fields)


def prompt_of(server, **fields):
    response = post(server, **fields)
    assert response.status_code == 200, response.text
    return server.engine.prompt


@pytest.fixture(params=["whole", "streamed"])
def ask(request, server):
    def run(**fields):
        fields = {"model": "claude-sonnet-5", "max_tokens": 500, "messages": user("Hi")} | fields
        if request.param == "whole":
            return client.messages.create(**fields)
        with client.messages.stream(**fields) as stream:
            return stream.get_final_message()

    with claude(server) as client:
        yield run


def test_thinking_text_and_calls_go_round(server, ask):
    server.engine.say(f"<think>Two notes.</think>Saving.{call('note', text='a')}{call('note', text='鹤')}")
    first = ask(tools=[NOTE], thinking=THINKS)
    thought, said, *calls = first.content
    assert (first.model, first.stop_reason) == ("scripted", "tool_use")
    assert (thought.thinking, bool(thought.signature), said.text) == ("Two notes.", True, "Saving.")
    assert [(use.name, use.input) for use in calls] == [("note", {"text": "a"}), ("note", {"text": "鹤"})]
    assert calls[0].id != calls[1].id

    results = [{"type": "tool_result", "tool_use_id": use.id, "content": f"kept {use.input['text']}"} for use in calls]
    second = ask(tools=[NOTE], thinking=THINKS, messages=[*user("Hi"), first.to_param(), *user(results)])
    assert in_order(server.engine.prompt, "Two notes.", "Saving.", '"a"', '"鹤"', "kept a", "kept 鹤")
    assert (second.stop_reason, second.content[0].text) == ("end_turn", "Hello.")
    usage = second.usage
    assert usage.cache_read_input_tokens >= first.usage.input_tokens > 0
    assert usage.input_tokens + usage.cache_read_input_tokens == len(server.engine.asked[-1].tokens)


def test_a_stop_sequence_is_named_and_spares_the_thinking(server, ask):
    server.engine.say("<think>end with HALT</think>five HALT six")
    message = ask(stop_sequences=["HALT"], thinking=THINKS)
    assert (message.content[0].thinking, message.content[1].text) == ("end with HALT", "five ")
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "HALT")


def test_a_call_cut_by_the_limit(server, ask):
    server.engine.say(call("note", text="word " * 300))
    message = ask(tools=[NOTE], tool_choice={"type": "any"}, max_tokens=200)
    assert message.stop_reason == "max_tokens"
    assert [(block.type, block.input) for block in message.content] == [("tool_use", {})]


def test_a_call_that_the_model_breaks_off_has_none_of_its_arguments(server):
    server.engine.say(call("note", text="word " * 100, only_if="empty").partition("empty")[0])
    assert [block["input"] for block in post(server, tools=[NOTE]).json()["content"]] == [{}]


def test_the_answer_goes_on_from_a_last_turn_of_the_assistant(server, ask):
    server.engine.say(" blue.")
    message = ask(messages=[*user("Colour?"), {"role": "assistant", "content": "The sky is"}])
    assert server.engine.prompt.endswith("The sky is")
    assert message.content[0].text == " blue."


def test_no_tokens_only_fill_the_cache(ask):
    message = ask(max_tokens=0)
    assert (message.content, message.stop_reason, message.usage.output_tokens) == ([], "max_tokens", 0)
    assert ask().usage.input_tokens == 1


def test_an_overflow_has_the_words_that_make_claude_code_compact(server, ask):
    tokens = post(server, "/v1/messages/count_tokens", messages=user("word " * 2000)).json()["input_tokens"]
    with pytest.raises(anthropic.BadRequestError) as refused:
        ask(messages=user("word " * 2000))
    error = {"type": "invalid_request_error", "message": f"prompt is too long: {tokens} tokens > 1024 maximum"}
    assert refused.value.body == {"type": "error", "error": error}
    assert not server.engine.asked


def test_a_failed_engine_is_no_normal_stop(server, ask):
    server.engine.say(["So", EngineFailure("The engine is gone.")])
    with pytest.raises(anthropic.APIStatusError) as failed:
        ask()
    assert failed.value.body["error"] == {"type": "api_error", "message": "The engine is gone."}


def test_the_count_is_that_of_the_prompt(server):
    fields = {"model": "", "system": "Be brief.", "messages": user("Hi"), "tools": [NOTE]}
    with claude(server) as client:
        counted = client.beta.messages.count_tokens(**fields).input_tokens
        assert client.beta.messages.create(max_tokens=4000, **fields).usage.input_tokens == counted
    assert counted == len(server.engine.asked[-1].tokens)


def test_pings_flow_until_the_first_token(server, monkeypatch):
    monkeypatch.setattr(answers, "KEEP_ALIVE_SECONDS", 0.01)
    server.engine.seconds_to_first_token = 10_000
    with server.http.stream("POST", "/v1/messages", json={"messages": user("Hi"), "stream": True}) as response:
        names = (line for line in response.iter_lines() if line.startswith("event:"))
        assert [next(names) for _ in range(3)] == ["event: message_start", "event: ping", "event: ping"]


def test_each_block_stops_before_the_next_starts(server):
    server.engine.say(f"<think>So.</think>Saving.{call('note', text='a')}")
    events = frames(post(server, tools=[NOTE], thinking=THINKS, stream=True))
    edges = [(event["type"], event.get("index")) for event in events if "delta" not in event["type"]]
    blocks = [(f"content_block_{edge}", index) for index in range(3) for edge in ("start", "stop")]
    assert [edge for edge in edges if edge[0] != "ping"] == [("message_start", None), *blocks, ("message_stop", None)]


def test_system_turns_stay_in_place_and_cached(server):
    history = [*user("One"), {"role": "system", "content": [text("Budget 900")]}]
    post(server, system="Be brief.", messages=history)
    history[1]["content"] = "Budget 900"
    history += [{"role": "assistant", "content": "Hello."}, *user("Two"), {"role": "system", "content": "Budget 800"}]
    usage = post(server, system="Be brief.", messages=history).json()["usage"]
    assert in_order(server.engine.prompt, "Be brief.", "One", "Budget 900", "Hello.", "Two", "Budget 800")
    assert "Budget 900" in server.engine.spell(server.engine.asked[-1].tokens[: usage["cache_read_input_tokens"]])


def test_the_billing_line_is_dropped_from_the_system_prompt_alone(server):
    line = "x-anthropic-billing-header: cch=11111;"
    plain = prompt_of(server, system="Be brief.")
    assert prompt_of(server, system=[text(line), text("Be brief.")]) == plain
    assert prompt_of(server, system=f"{line}\r\nBe brief.") == plain
    assert prompt_of(server, system=[text(line)]) == prompt_of(server)
    assert line in prompt_of(server, messages=user(line))


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({}, False),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}, False),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, True),
        ({"thinking": {"type": "adaptive", "display": "omitted"}, "output_config": {"effort": "max"}}, True),
    ],
)
def test_a_model_thinks_when_asked(server, fields, thinks):
    assert ("</think>" not in prompt_of(server, **fields)) == thinks


@pytest.mark.parametrize(
    ("block", "words"), [(IMAGE, "edgeserve does not support image input."), (PDF, "Could not process PDF")]
)
def test_an_attachment_is_refused_only_in_the_newest_user_turn(server, block, words):
    refused = post(server, messages=[*user([text("See"), block]), {"role": "system", "content": "Budget 900"}])
    assert refused.status_code == 400
    assert refused.json()["error"]["message"].startswith(words)
    earlier = [*user([block]), {"role": "assistant", "content": "So."}, *user("Go on")]
    for messages in (earlier, after_call(block)):
        assert f"[{block['type']} omitted]" in prompt_of(server, messages=messages, tools=[NOTE])


def test_documents_of_text_and_search_results_are_read(server):
    blocks = [
        {"type": "document", "title": "Doors", "source": {"type": "text", "media_type": "text/plain", "data": "2 m"}},
        {"type": "document", "source": {"type": "content", "content": [text("Oak")]}},
        {"type": "search_result", "title": "Locks", "source": "shelf/7", "content": [text("Brass")]},
    ]
    assert in_order(prompt_of(server, messages=user(blocks)), "Doors", "2 m", "Oak", "Locks", "shelf/7", "Brass")


def test_the_model_learns_that_a_tool_failed(server):
    assert in_order(prompt_of(server, messages=after_call(text("disk full"), is_error=True)), "failed", "disk full")


def test_server_tools_and_their_traces_block_nothing(server):
    searched = [
        {"type": "redacted_thinking", "data": "AAAA"},
        {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {"query": "doors"}},
        {"type": "web_search_tool_result", "tool_use_id": "s1", "content": {"error_code": "unavailable"}},
        text("Nothing found."),
    ]
    messages = [*user("Search"), {"role": "assistant", "content": searched}, *user("Pity")]
    prompt = prompt_of(server, messages=messages, tools=[{"type": "web_search_20250305", "name": "hosted"}, NOTE])
    assert in_order(prompt, '"note"', "[web_search_tool_result omitted]", "Nothing found.")
    assert "hosted" not in prompt


def test_a_deferred_tool_is_offered_once_it_is_mentioned(server):
    tools = [NOTE, {"name": "fetch", "description": "Gets a page.", "input_schema": {}, "defer_loading": True}]
    assert "Gets a page." not in prompt_of(server, tools=tools)
    found = after_call({"type": "tool_reference", "tool_name": "fetch"})
    assert "Gets a page." in prompt_of(server, tools=tools, messages=found)
    addition = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tools[1]}}
    assert "Gets a page." in prompt_of(server, messages=[*user("Hi"), {"role": "system", "content": [addition]}])
    assert "Gets a page." in prompt_of(server, tools=[*tools, {"type": "tool_search_tool_regex_20251119"}])


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": []}, "messages"),
        ({"messages": user([])}, "messages"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": user([{"type": "text"}])}, "messages[0].content[0]"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "input_schema"),
        ({"tool_choice": {"type": "tool", "name": "web_search"}}, "web_search"),
        ({"output_config": {"format": {"type": "json_schema"}}}, "output_config.format.schema"),
        ({"output_format": {"schema": {"type": "string", "pattern": "^[a-$"}}}, "pattern"),
        ({"thread": {"type": "create"}}, "thread"),
    ],
)
def test_what_cannot_be_done_is_named(server, fields, named):
    response = post(server, **fields)
    assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error")
    assert named in response.json()["error"]["message"]


def test_every_error_under_its_path_has_its_shape(server):
    responses = {
        "not_found_error": post(server, "/v1/messages/batches"),
        "permission_error": server.http.post("/v1/messages", json={}, headers={"origin": "https://shop.example"}),
        "invalid_request_error": server.http.post("/v1/messages?beta=true", content="{"),
    }
    for kind, response in responses.items():
        assert (response.json()["type"], response.json()["error"]["type"]) == ("error", kind)


def test_clients_find_the_server_and_its_models(server):
    assert server.http.head("/").status_code == 200
    with claude(server) as client:
        assert ("scripted", 1024) in [(model.id, model.max_input_tokens) for model in client.models.list()]
        assert client.models.retrieve("claude-opus-5").display_name == "scripted"


def test_a_number_beyond_any_float_leaves_the_answer_json(server):
    server.engine.say(call("note", size=1).replace("1", "1e999"))
    assert post(server, tools=[NOTE]).json()["content"][0]["input"] == {"size": None}


def test_as_many_old_screenshots_as_anthropic_takes_block_nothing(server):
    screenshot = IMAGE | {"source": IMAGE["source"] | {"data": "A" * 3_000_000}}
    assert prompt_of(server, messages=after_call(*[screenshot] * 10), tools=[NOTE]).count("[image omitted]") == 10
