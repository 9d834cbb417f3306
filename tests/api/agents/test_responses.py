"""OpenAI's Responses API, through its SDK, over a scripted model."""

import json
from itertools import islice

import pytest

from edgeserve.api import answers
from edgeserve.engine.supervision.supervisor import EngineFailure
from tests.api.agents.clients import NOTE_SCHEMA, call, frames, in_order
from tests.api.daemons import user

NOTE = {"type": "function", "name": "note", "parameters": NOTE_SCHEMA}
SKETCH = {"type": "custom", "name": "sketch", "format": {"type": "text"}}
LIST = {"type": "function", "name": "list", "parameters": {"type": "object", "properties": {}}}
SHELF = {"type": "namespace", "name": "mcp__shelf", "description": "Books", "tools": [LIST]}
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}


def post(server, **fields):
    return server.http.post("/v1/responses", json={"input": "Hi"} | fields)


def prompt_of(server, **fields):
    response = post(server, **fields)
    assert response.status_code == 200, response.text
    return server.engine.prompt


def replayed(response):
    return [*user("Hi"), *(item.to_dict() for item in response.output)]


@pytest.fixture(params=["whole", "streamed"])
def ask(request, server):
    def run(**fields):
        fields = {"model": "gpt-5.5", "input": "Hi"} | fields
        if request.param == "whole":
            return server.sdk.responses.create(**fields)
        with server.sdk.responses.stream(**fields) as stream:
            return list(stream)[-1].response

    return run


def test_reasoning_text_and_calls_go_round(server, ask):
    server.engine.say(f"<think>Two notes.</think>Saving.{call('note', text='a')}{call('note', text='鹤')}")
    first = ask(tools=[NOTE])
    thought, _, *calls = first.output
    assert (first.model, first.status) == ("scripted", "completed")
    assert (thought.content[0].text, first.output_text) == ("Two notes.", "Saving.")
    assert [json.loads(item.arguments) for item in calls] == [{"text": "a"}, {"text": "鹤"}]
    assert calls[0].call_id != calls[1].call_id

    results = [
        {"type": "function_call_output", "call_id": item.call_id, "output": f"kept {index}"}
        for index, item in enumerate(calls)
    ]
    usage = ask(tools=[NOTE], input=[*replayed(first), *results]).usage
    assert in_order(server.engine.prompt, "Two notes.", "Saving.", '"a"', '"鹤"', "kept 0", "kept 1")
    assert server.engine.prompt.count("<|im_start|>assistant") == 2
    assert usage.input_tokens == len(server.engine.asked[-1].tokens) == usage.total_tokens - usage.output_tokens
    assert usage.input_tokens_details.cached_tokens >= first.usage.input_tokens


@pytest.mark.parametrize("kept", ["summary", "encrypted_content"])
def test_reasoning_returns_in_whichever_field_a_client_keeps(server, ask, kept):
    server.engine.say(f"<think>Save 鹤.</think>{call('note', text='a')}")
    thought, use = ask(tools=[NOTE], store=False, reasoning={"summary": "auto"}).output
    assert thought.summary[0].text == "Save 鹤."
    item = {"type": "reasoning", "encrypted_content": "another server's", kept: thought.to_dict()[kept]}
    result = {"type": "function_call_output", "call_id": use.call_id, "output": "kept"}
    assert "Save 鹤." in prompt_of(server, tools=[NOTE], input=[*user("Hi"), item, use.to_dict(), result])


def test_a_namespace_is_named_apart_and_hosted_tools_are_skipped(server, ask):
    server.engine.say(call("mcp__shelf__list"))
    tools = [{"type": "web_search"}, SHELF]
    response = ask(tools=tools)
    [use] = response.output
    assert (use.type, use.namespace, use.name) == ("function_call", "mcp__shelf", "list")
    assert [tool.type for tool in response.tools] == ["namespace"]
    result = {"type": "function_call_output", "call_id": use.call_id, "output": "Emma"}
    prompt = prompt_of(server, tools=tools, input=[*replayed(response), result])
    assert (prompt.count('"mcp__shelf__list"'), "Books" in prompt, "web_search" in prompt) == (2, True, False)


def test_a_custom_tool_gets_raw_text(server, ask):
    drawing = '+--"--+\n|  \\  |'
    server.engine.say(call("sketch", input=drawing))
    response = ask(tools=[SKETCH], tool_choice={"type": "custom", "name": "sketch"})
    [use] = response.output
    assert (use.type, use.name, use.input) == ("custom_tool_call", "sketch", drawing)
    result = {"type": "custom_tool_call_output", "call_id": use.call_id, "output": "drawn"}
    prompt = prompt_of(server, tools=[SKETCH], input=[*replayed(response), result])
    assert in_order(prompt, json.dumps(drawing), "drawn")


def test_the_model_is_shown_a_custom_tools_grammar(server):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: HUNK+"}
    assert "start: HUNK+" in prompt_of(server, tools=[SKETCH | {"format": grammar}])


def test_tools_that_the_client_finds_or_adds_can_be_called(server, ask):
    search = {"type": "tool_search", "execution": "client", "description": "Finds.", "parameters": NOTE_SCHEMA}
    server.engine.say(call("tool_search", text="books"), call("mcp__shelf__list") + call("note", text="a"))
    response = ask(tools=[search])
    [use] = response.output
    assert (use.type, use.arguments) == ("tool_search_call", {"text": "books"})
    found = {"type": "tool_search_output", "call_id": use.call_id, "tools": [SHELF]}
    added = {"type": "additional_tools", "role": "developer", "tools": [NOTE]}
    output = ask(tools=[search], input=[added, *replayed(response), found]).output
    assert [(item.namespace, item.name) for item in output] == [("mcp__shelf", "list"), (None, "note")]


def test_a_call_cut_by_the_limit(server, ask):
    server.engine.say(call("note", text="word " * 300))
    response = ask(tools=[NOTE], tool_choice="required", max_output_tokens=200)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [(item.type, item.status) for item in response.output] == [("function_call", "incomplete")]


@pytest.mark.parametrize("characters", [None, 500], ids=["cut by the limit", "broken off"])
def test_half_of_a_custom_call_is_never_announced_as_done(server, characters):
    server.engine.say(call("sketch", input="word " * 300)[:characters])
    events = frames(post(server, tools=[SKETCH], max_output_tokens=200, stream=True))
    assert not [event for event in events if event["type"].endswith(".done")]
    assert events[-1]["response"]["output"][0]["input"].startswith("word word")


def test_a_whole_call_is_done_although_the_limit_cuts_the_next(server):
    server.engine.say(call("sketch", input="box") + call("sketch", input="word " * 40))
    *_, done, last = frames(post(server, tools=[SKETCH], max_output_tokens=60, stream=True))
    assert (done["item"]["input"], done["item"]["status"], last["type"]) == ("box", "completed", "response.incomplete")


@pytest.mark.parametrize("summary", [None, "auto"])
def test_the_events_are_numbered_placed_and_add_up(server, summary):
    server.engine.say(f"<think>So then.</think>Saving now.{call('note', text='a')}{call('sketch', input='b c')}")
    created, *events, completed = frames(
        post(server, tools=[NOTE, SKETCH], reasoning={"summary": summary}, stream=True)
    )
    assert [event["sequence_number"] for event in (created, *events, completed)] == list(range(len(events) + 2))
    assert (created["type"], completed["type"]) == ("response.created", "response.completed")
    assert created["response"]["created_at"] and created["response"]["model"] == "scripted"
    events = [event for event in events if event["type"] != "response.in_progress"]
    assert [event["output_index"] for event in events] == sorted(event["output_index"] for event in events)
    sums = []
    for index, item in enumerate(completed["response"]["output"]):
        added, *between, done = (event for event in events if event["output_index"] == index)
        assert (added["item"]["id"], added["item"].get("call_id")) == (item["id"], item.get("call_id"))
        assert (done["type"], done["item"]) == ("response.output_item.done", item)
        assert {event["item_id"] for event in between} == {item["id"]}
        sums.append("".join(event.get("delta", "") for event in between))
    assert (sums[:2], json.loads(sums[2]), sums[3]) == (["So then.", "Saving now."], {"text": "a"}, "b c")


def test_keep_alives_follow_the_creation(server, monkeypatch):
    monkeypatch.setattr(answers, "KEEP_ALIVE_SECONDS", 0.01)
    server.engine.seconds_to_first_token = 10_000
    with server.sdk.responses.stream(model="", input="Hi", tools=[NOTE]) as stream:
        assert [event.type for event in islice(stream, 5)] == ["response.created", *["response.in_progress"] * 4]


def test_an_overflow_has_the_shape_that_makes_codex_compact(server):
    tokens = server.sdk.responses.input_tokens.count(input="word " * 2000).input_tokens
    refused = post(server, input="word " * 2000, truncation="auto")
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "input")
    created, *_, failed = frames(post(server, input="word " * 2000, stream=True))
    assert (created["type"], failed["type"]) == ("response.created", "response.failed")
    for error in (refused.json()["error"], failed["response"]["error"]):
        assert error["code"] == "context_length_exceeded"
        assert in_order(error["message"], str(tokens), "1024")
    assert not server.engine.asked


def test_a_failed_engine_is_no_normal_stop(server):
    server.engine.say(["So", EngineFailure("The engine is gone.")])
    *_, last = server.sdk.responses.create(model="", input="Hi", stream=True)
    assert (last.type, last.response.error.code) == ("response.failed", "server_error")


def test_log_probabilities(server, ask):
    server.engine.say("So then")
    logprobs = ask(include=["message.output_text.logprobs"], top_logprobs=2).output[0].content[0].logprobs
    assert [(entry.token, len(entry.top_logprobs)) for entry in logprobs] == [("So", 2), (" then", 2)]


def test_every_instruction_reaches_the_prompt_in_order(server):
    metric, plain = ({"role": "developer", "content": words} for words in ("Use metric.", "No emoji."))
    prompt = prompt_of(server, instructions="Be brief.", input=[metric, *user("Hi"), plain, *user("How tall?")])
    assert in_order(prompt, "Be brief.", "Use metric.", "Hi", "No emoji.", "How tall?")


def test_nothing_in_the_history_blocks_the_conversation(server):
    history = [
        *user([IMAGE]),
        {"type": "web_search_call", "id": "ws_1", "action": {"type": "search"}},
        {"type": "mcp_call", "output": 7},
        {"type": "function_call", "call_id": "c1", "name": "note", "arguments": '{"text":"unfini'},
        {"type": "function_call_output", "call_id": "c1", "output": [{"type": "input_file", "file_id": "f"}]},
        {"type": "agent_message", "author": "scout", "content": [{"type": "input_text", "text": "All clear."}]},
    ]
    marks = ("[image omitted]", "[web_search_call omitted]", "unfini", "[file omitted]", "scout", "All clear.")
    assert in_order(prompt_of(server, tools=[NOTE], input=history), *marks)


def test_allowed_tools_are_repeated_and_all_tools_stay_in_the_prompt(server, ask):
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "note"}]}
    assert ask(tools=[NOTE, SHELF], tool_choice=choice).tool_choice.to_dict() == choice
    assert server.engine.prompt == prompt_of(server, tools=[NOTE, SHELF])


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": []}, "input"),
        ({"input": [{"content": "Hi"}]}, "input[0]"),
        ({"input": user([IMAGE])}, "input[0].content[0]"),
        ({"input": [{"type": "compaction", "encrypted_content": "AAAA"}, *user("Hi")]}, "input[0]"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"tools": [{"type": "function", "function": {"name": "note"}}]}, "tools"),
        ({"tools": [SHELF, LIST | {"name": "mcp__shelf__list"}]}, "tools"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
    ],
)
def test_what_cannot_be_done_is_named(server, fields, param):
    response = post(server, stream=True, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
