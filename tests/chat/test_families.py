"""Conversations in llama.cpp's templates."""

import json
import re

import pytest

from edgeserve.chat.records import Message, Refusal, Tool, ToolCall
from installers.bootstrap import engine_source
from tests.chat.composing import HI, NOTE, Family, calling, result
from tests.support.scripted_engine import HARMONY, HERMES, QWEN_XML, THINKING

GEMMA, GRANITE, MISTRAL = (
    "google-gemma-4-31B-it",
    "ibm-granite-granite-3.3-2B-Instruct",
    "Mistral-Small-3.2-24B-Instruct-2506",
)
DEEPSEEK, GLM, KIMI, LFM = "deepseek-ai-DeepSeek-V4-Flash-0731", "GLM-4.7-Flash", "Kimi-K2-Thinking", "LFM2.5-8B-A1B"
NATIVE = [HERMES, QWEN_XML, THINKING, HARMONY, GEMMA, DEEPSEEK, GLM, KIMI, LFM, "Kimi-K3", "ibm-granite-granite-4.0"]
NATIVE += ["inclusionai-ling-3.0-flash", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", MISTRAL]
# They make speech or translations, or need variables of their own.
NO_CHAT = re.compile("-tts|translategemma|firefunction")
EVERY = [
    path.stem for path in sorted(engine_source().glob("models/templates/*.jinja")) if not NO_CHAT.search(path.stem)
]
SYSTEM = Message("system", "Be brief.")


@pytest.mark.parametrize("name", EVERY)
def test_every_word_of_an_unruly_tool_conversation_is_in_the_prompt_once_and_in_order(name):
    turns = [("system", 1), ("system", 2), ("assistant", 3), ("user", 4)]
    later = [
        ("system", 9),
        ("user", 10),
        ("user", 11),
        ("assistant", 12),
        ("assistant", 13),
        ("user", 14),
        ("tool", 15),
    ]
    start, end = ([Message(role, f"WORD{number}.") for role, number in part] for part in (turns, later))
    exchange = [calling('{"text":"WORD5."}', '{"text":"WORD6.'), result("WORD8.", 1), result("WORD7.")]
    last = [calling("", text="WORD16."), result("WORD17.")]
    text = Family(name).text(*start, *exchange, *end, *last, tools=(NOTE, Tool("bare")))
    # A template that takes one call at a time has each result follow its call.
    assert re.sub("5 7 6", "5 6 7", " ".join(re.findall(r"WORD(\d+)", text))) == " ".join(map(str, range(1, 18)))
    assert text.count(NOTE.description) == 1 and "None" not in text
    assert Family(name).composer.habits.format.calls.trigger in text or Family(name).composer.habits.format.channels


@pytest.mark.parametrize("name", NATIVE)
def test_a_template_with_a_place_for_calls_is_given_them_there(name):
    habits = Family(name).composer.habits
    assert habits.lists_tools and habits.calls and habits.results


@pytest.mark.parametrize("name", [*NATIVE, GRANITE, "google-gemma-2-2b-it", "MiniMax-M3"])
def test_no_field_adds_a_special_token(name):
    family = Family(name)

    def tokens(text):
        schema = {"properties": {text: {"type": "string", "description": text, "default": text}}, "title": text}
        escaped = "".join(f"\\u{ord(character):04x}" for character in text)
        arguments = [json.dumps({text: [text]}), f'{{"a": "{escaped}"}}', f'{{"a": "{text}']
        calls = tuple(ToolCall(text, text, given) for given in arguments)
        messages = [Message("system", text), Message("user", text), Message("assistant", f"a{text}", text, calls)]
        messages += [Message("tool", text, call_id=text)] * 4
        options = {"model_identity": text, "documents": [{"text": text}]}
        tools = (Tool(text, text, schema),)
        return family.special_tokens(*messages, tools=tools, schema={"title": text}, template_options=options)

    forged = " ".join([*family.facts.control_tokens, *family.facts.added_tokens]).replace('"', "")
    assert tokens(forged) == tokens("ok")


@pytest.mark.parametrize("name", [*(name for name in NATIVE if name != MISTRAL), GRANITE])
def test_the_prompt_of_each_step_starts_with_the_conversation_of_the_last(name):
    steps = [SYSTEM, HI, calling('{"text": "x"}', reasoning="Hm."), result("ONE"), calling("{}"), result("TWO")]
    first, second, third = (Family(name).text(*steps[:end], tools=(NOTE,), effort="low") for end in (2, 4, 6))
    assert second.startswith(first[: first.rindex("Hi")]) and third.startswith(second[: second.rindex("ONE")])


@pytest.mark.parametrize("name", [HERMES, THINKING, HARMONY, DEEPSEEK, MISTRAL, "google-gemma-2-2b-it"])
def test_later_system_messages_stay_in_place(name):
    first = [SYSTEM, Message("user", "One"), Message("system", "Budget 900")]
    second = [*first, Message("assistant", "Yes"), Message("user", "Two"), Message("system", "Budget 800")]
    earlier, later = Family(name).text(*first), Family(name).text(*second)
    assert re.search("brief.*One.*Budget 900.*Yes.*Two.*Budget 800", later, re.S)
    assert later.startswith(earlier.partition("900")[0])


@pytest.mark.parametrize("name", [HERMES, THINKING, HARMONY, GEMMA, DEEPSEEK, GLM, KIMI, LFM, "Kimi-K3"])
def test_the_thoughts_behind_a_call_come_back_once(name):
    apart, within = calling("{}", reasoning="THOUGHT"), calling("{}", text="<think>THOUGHT</think>")
    text = Family(name).text(HI, apart, result("ok"), tools=(NOTE,), effort="low")
    assert text.count("THOUGHT") == 1
    if "<think>" in text:
        assert Family(name).text(HI, within, result("ok"), tools=(NOTE,), effort="low") == text


def test_arguments_keep_the_models_own_spacing_where_the_template_allows():
    assert '"arguments": {"text":"é" }}' in Family(HERMES).text(HI, calling('{"text":"é" }'), result("ok"))


@pytest.mark.parametrize("arguments", ["[1]", "null", '{"a": "\\ud800"}', '{"a":' * 400 + "1" + "}" * 400, "[" * 9999])
@pytest.mark.parametrize("name", [HERMES, GEMMA, DEEPSEEK])
def test_odd_arguments_do_not_block_the_conversation(name, arguments):
    assert b"saved" in Family(name).text(HI, calling(arguments), result("saved"), tools=(NOTE,)).encode()


def test_results_find_their_calls_without_ids_and_behind_other_messages():
    asking = calling('{"text": "a"}', '{"text": "b"}')
    expected = Family(HARMONY).text(HI, asking, result("A"), result("B", 1), SYSTEM)
    assert Family(HARMONY).text(HI, asking, Message("tool", "A"), Message("tool", "B"), SYSTEM) == expected
    assert Family(HARMONY).text(HI, asking, result("B", 1), SYSTEM, result("A")) == expected


def test_results_without_ids_are_not_compared_with_all_before_them(monkeypatch):
    compared = []
    monkeypatch.setattr(Message, "__eq__", lambda *_: bool(compared.append(1)))
    Family(HERMES).text(HI, calling(*["{}"] * 100), *[Message("tool", "Done.")] * 100)
    assert len(compared) < 1000


def test_a_schema_that_the_template_cannot_print_is_listed_as_json():
    tool = Tool("pick", "", {"properties": {"n": {"enum": [1, 2], "default": 1}}})
    assert '"enum": [1, 2]' in Family(HARMONY).text(HI, tools=(tool,))


def test_granite_is_told_how_to_call_when_a_system_message_replaces_its_own():
    assert [Family(GRANITE).text(*turns, tools=(NOTE,)).count("<|tool_call|>") for turns in ([HI], [SYSTEM, HI])] == [
        1,
        1,
    ]


def test_the_model_is_told_the_answers_schema():
    assert '{"required": ["odd"]}' in Family(HERMES).text(HI, schema={"required": ["odd"]})


@pytest.mark.parametrize(
    ("name", "effort", "expected"),
    [
        (HERMES, "none", r"<think>\s*</think>\s*$"),
        (THINKING, None, r"<think>\s*$"),
        (GLM, "none", r"\|></think>$"),
        (DEEPSEEK, "medium", "<think>$"),
        (GEMMA, "high", r"<\|think\|>"),
        (HARMONY, "high", "Reasoning: high"),
        (HARMONY, "none", "Reasoning: low"),
        ("Kimi-K3", "medium", "thinking_effort=high"),
        ("tencent-Hy3", "none", "reasoning_effort:no_think"),
        ("{{ messages[0].content }}<think>\n", "none", r"<think>\s*</think>$"),
    ],
)
def test_effort(name, effort, expected):
    assert re.search(expected, Family(name).text(HI, effort=effort))


def test_options_outrank_effort_but_cannot_replace_the_messages():
    assert Family(GLM).text(HI, effort="none", template_options={"enable_thinking": True}).endswith("<think>")
    always_opens = Family("{{ messages[0].content }}<think>")
    assert always_opens.text(HI, effort="none", template_options={"tone": "dry"}) == "Hi<think></think>"
    with pytest.raises(Refusal, match="'messages' cannot be set"):
        Family(GLM).text(HI, template_options={"messages": []})


@pytest.mark.parametrize(
    ("name", "begun", "ending"),
    [
        (QWEN_XML, "It is ", "assistant\nIt is "),
        (QWEN_XML, "", "Hi<|im_end|>\n<|im_start|>assistant\n"),
        (THINKING, "It is", "</think>\n\nIt is"),
        (THINKING, "<think>Let me", "assistant\n<think>\nLet me"),
        (THINKING, "<think>Enough.</think>", "Enough.\n</think>\n\n"),
        (HERMES, "<think>\n\n</think>\n\n", "assistant\n<think>\n\n</think>\n\n"),
        (HERMES, "<think>", "assistant\n<think>"),
        (HARMONY, "It is", "<|channel|>final<|message|>It is"),
    ],
)
def test_continuing_the_assistants_message(name, begun, ending):
    assert Family(name).text(HI, Message("assistant", begun), continues=True).endswith(ending)
