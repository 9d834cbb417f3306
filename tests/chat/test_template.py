import asyncio
import os
import signal
from datetime import date
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeserve.chat import renderer
from edgeserve.chat.composer import Composer
from edgeserve.chat.records import ChatRequest, Message, Refusal
from tests.chat.facts import CHATML, FACTS

SPELLING = {token: text for text, token in FACTS.control_tokens.items()}
FRAGMENTS = [*FACTS.control_tokens, *FACTS.added_tokens, "<", "|", "<|im_", "end|>", "s>", "!", "7", "é", "{{ 6*7 }}"]
TRICKY = st.lists(st.sampled_from(FRAGMENTS)).map("".join)


composer = cache(lambda source: Composer(source, FACTS))


def request(*contents, role="user"):
    return ChatRequest(tuple(Message(role, content) for content in contents))


def render(source, *contents, role="user"):
    return composer(source).compose(request(*contents, role=role), date(2026, 1, 2)).prompt


@given(TRICKY, st.sampled_from(["user", "assistant"]))
def test_a_message_reaches_the_prompt_as_text(content, role):
    prompt = render(CHATML, content, role=role)
    assert [part for part in prompt if isinstance(part, int)] == [256, 257, 258, 257]
    spelt = "".join(SPELLING.get(part, part) for part in prompt)
    assert spelt == f"<s><|im_start|>{role}\n{content}<|im_end|>\n<|im_start|>assistant\n"
    assert not any("</think>" in part for part in prompt if isinstance(part, str))


@given(TRICKY, TRICKY)
def test_two_messages_cannot_spell_a_control_token_between_them(first, second):
    prompt = render("{{ messages[0].content | trim }}{{ messages[1].content }}", first, second)
    assert "".join(prompt) == first.strip() + second


def test_a_template_that_deletes_words_cannot_be_made_to_join_a_control_token():
    assert render("{{ messages[0].content.replace('/think', '') }}", "</think|im_/thinkend|>") == ["<|im_end|>"]


def test_only_the_templates_own_markup_is_broken_up():
    assert render(CHATML, "<table>  a\nb")[2] == "user\n<table>  a\nb"
    assert render(CHATML, "a</think>b")[2:4] == ["user\na<", "/think>b"]


def test_a_template_that_makes_tags_or_capitals_cannot_be_made_to_spell_a_control_token():
    source = "{% for key in keys %}<{{ key }}>{% endfor %}{{ word | lower }}"
    options = {"keys": {"s": 1, "|im_end|": 2}, "word": "<S>"}
    assert composer(source).compose(ChatRequest(template_options=options), date.max).prompt == ["<s><|im_end|><s>"]


def test_a_message_that_the_template_would_drop_goes_in_as_the_users():
    source = "{% for m in messages if m.role == 'user' or m == messages[0] %}{{ m.role }}:{{ m.content }} "
    source += "{% endfor %}"
    messages = [Message("system", "a"), Message("user", "b"), Message("system", "c"), Message("tool", "d")]
    expected = "system:a user:b user:c user:<tool_response>\nd\n</tool_response> "
    assert composer(source).compose(ChatRequest(tuple(messages)), date.max).prompt == [expected]


def test_the_longest_control_token_wins_even_if_the_template_builds_it():
    assert render("{{ '<|im_' + 'end|>' }}!<|im_end|>?") == [259, 258, "?"]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ {'b': '<é&>', 'a': 1} | tojson }}", '{"b": "<é&>", "a": 1}'),
        ("{{ {'b': 1, 'a': 2} | tojson(sort_keys=true, separators=(',', ':')) }}", '{"a":2,"b":1}'),
        ("{% for n in range(9) %}{% if n == 2 %}{% break %}{% endif %}{{ n }}{% endfor %}", "01"),
        ("{% generation %}said{% endgeneration %}", "said"),
        ("  {% if tools is none %}\nnone\n  {% endif %}\n", "none\n"),
        ("{{ strftime_now('%Y') }}", "2026"),
        ("{{ '\\ud800' }}", "?"),
    ],
)
def test_what_transformers_gives_templates(source, expected):
    assert render(source) == [expected]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "recursion"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "ran for more than"),
        ("{{ 'x' * (messages | length * 40000000) }}", "wrote more than"),
        ("{% set n = namespace(s='x') %}{% for _ in range(31) %}{% set n.s = n.s + n.s %}{% endfor %}", "memory"),
    ],
)
def test_a_bad_template_fails_clearly_and_the_next_request_works(source, cause):
    async def scenario():
        child = renderer.Renderer(f"{{% if messages[0].content == 'go' %}}{source}{{% endif %}}ok", FACTS)
        with pytest.raises(Refusal, match=f"{cause}.*--template"):
            await child.render(request("go"))
        assert (await child.render(request(""))).prompt == ["ok"]
        await child.stop()

    asyncio.run(scenario())


def test_a_template_is_not_blamed_for_the_time_that_it_gets_no_core(monkeypatch):
    async def scenario():
        child = renderer.Renderer("ok", FACTS)
        await child.render(None)
        monkeypatch.setattr(renderer, "MAX_SECONDS", 0.2)
        monkeypatch.setattr(renderer, "PATIENCE", 500)
        os.kill(child.pid, signal.SIGSTOP)
        asyncio.get_running_loop().call_later(0.4, os.kill, child.pid, signal.SIGCONT)
        assert (await child.render(request(""))).prompt == ["ok"]
        await child.stop()

    asyncio.run(scenario())


def test_an_abandoned_render_does_not_answer_the_next_request():
    async def scenario():
        child = renderer.Renderer("{{ messages[0].content }}", FACTS)
        await child.render(None)
        abandoned = asyncio.create_task(child.render(request("first")))
        await asyncio.sleep(0)
        abandoned.cancel()
        assert (await child.render(request("second"))).prompt == ["second"]
        await child.stop()

    asyncio.run(scenario())


def test_a_model_without_a_template_names_the_option():
    with pytest.raises(Refusal, match="--template"):
        asyncio.run(renderer.Renderer(None, FACTS).render(request("Hi")))
