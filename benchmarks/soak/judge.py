"""What counts as a fault. Each function gives a sentence for one, or None. Pure."""

import codecs
import json
import re
from collections.abc import Sequence, Set

import jsonschema

from benchmarks.soak.records import Ask, Census, Exchange, Json, Reply, Trouble

# In log probability. Other batches and another order of cells round differently, which can swap tokens this close.
NEAR_TIE = 1.0
# But seldom, so the mean is far less. A generated model heeds its context little, and shows a wrong one only by that.
MEAN_GAP, MEAN_GAP_IF_GENERATED, LEAST_GAPS = 0.1, 0.025, 16
# The statuses that a trouble may cause. A full disk and a switch of models excuse none.
# A model that only the peer has is not found while that is away.
EXCUSES = {"engine killed": {429, 503}, "memory short": {429, 503}}
EXCUSES |= {"peer killed": {404, 429, 503}, "peer unplugged": {404, 429, 503}}
# A peer is missed within 2 s, measured again when it returns, and left out for 10 s if it has failed.
SECONDS_TO_RECOVER = 15
# What a node at rest may have gained: in buffers that its allocator keeps, and in idle connections and threads.
GROWTH = Census(resident_bytes=20 * 10**6, descriptors=4, threads=6, processes=0)
_CODE = re.compile(r"PRJ-[0-9]{8}")
_CONTROL_TOKEN = re.compile(rb"<\|\w+\|>")


def fault_of(exchange: Exchange, codes: Set[str], troubles: Sequence[Trouble]) -> str | None:
    """`codes` are those of all conversations."""
    ask, reply = exchange.ask, exchange.reply
    said = " ".join([reply.text, reply.reason, *(call.arguments for call in reply.calls)])
    if foreign := {code for code in _CODE.findall(said) if code in codes} - {ask.code}:
        return f"it has another conversation's {min(foreign)}"
    during = [
        each for each in troubles if each.began < exchange.ended and exchange.began < each.ended + SECONDS_TO_RECOVER
    ]
    match reply.ending:
        case "answer":
            return _fault_of_answer(ask, reply)
        # An error in a stream comes after a 200.
        case "error" if not any(reply.status in (200, *EXCUSES[each.name]) for each in during if each.name in EXCUSES):
            return f"it got an error that had no cause, with the status {reply.status}: {reply.reason}"
        case "broken" if not any((each.name, each.node) == ("peer killed", exchange.node) for each in during):
            return f"its connection broke: {reply.reason}"
        case "hung":
            return "it hung"
        case "malformed":
            return f"its API would not have sent that: {reply.reason}"
    return None


def _fault_of_answer(ask: Ask, reply: Reply) -> str | None:
    if ask.model not in ("", reply.model):
        return f"{reply.model} answered in place of {ask.model}"
    if not 0 <= reply.cached_tokens < reply.prompt_tokens:
        return f"it counts {reply.cached_tokens} cached tokens of {reply.prompt_tokens}"
    if len(reply.calls) != (ask.kind == "call"):
        return f"it has {len(reply.calls)} calls, and the text {reply.text!r}"
    guided = [(call.arguments, ask.tools.get(call.name)) for call in reply.calls]
    for text, schema in [(reply.text, ask.schema)] if ask.schema else guided:
        if reply.is_cut or not _fits(text, schema):
            return f"{text!r} does not fit its schema"
    return None


def _fits(text: str, schema: Json | None) -> bool:
    try:
        return schema is not None and jsonschema.Draft202012Validator(schema).is_valid(json.loads(text))
    except ValueError:
        return False


def fault_beside(reply: Reply, undisturbed: Json) -> str | None:
    """Of a greedy answer, beside a chat completion of the same prompt that has log probabilities."""
    if reply.prompt_tokens != (tokens := undisturbed["usage"]["prompt_tokens"]):
        return f"its prompt had {reply.prompt_tokens} tokens, and has {tokens} in chat"
    [choice] = undisturbed["choices"]
    if (gap := gap_at_parting(reply.text, choice)) > NEAR_TIE:
        return f"it is {reply.text!r}, and undisturbed {choice['message']['content']!r}: {gap:.1f} less likely"
    return None


def fault_of_gaps(gaps: Sequence[float], is_generated: bool) -> str | None:
    """Of one model's free texts."""
    is_off = sum(gaps) > (MEAN_GAP_IF_GENERATED if is_generated else MEAN_GAP) * max(len(gaps), LEAST_GAPS)
    return "its texts part from the undisturbed ones by more than rounding explains" if is_off else None


def gap_at_parting(text: str, choice: Json) -> float:
    """How much less likely the text's first token is that differs from the choice's. 0 if none does."""
    if text.strip() == (choice["message"]["content"] or "").strip():
        return 0
    gaps, before = [float("inf")], b""
    for token in choice["logprobs"]["content"]:
        others = (other for other in token["top_logprobs"] if other["bytes"] != token["bytes"])
        gaps += [token["logprob"] - other["logprob"] for other in others if _goes_on_with(text, before, other)]
        if not _goes_on_with(text, before, token):
            return min(gaps)
        before += bytes(token["bytes"])
    # A text that goes on where the choice has ended cannot be weighed: an ending has no log probabilities.
    return 0 if choice["finish_reason"] == "stop" else min(gaps)


def _goes_on_with(text: str, before: bytes, token: Json) -> bool:
    spelt = _CONTROL_TOKEN.sub(b"", before + bytes(token["bytes"]))
    return text.lstrip().startswith(codecs.utf_8_decode(spelt, "replace", False)[0].strip())


def fault_of_growth(start: Census, end: Census) -> str | None:
    """Of a node at rest."""
    figures = zip(Census._fields, start, end, GROWTH, strict=True)
    grown = [f"{name} from {first:,} to {last:,}" for name, first, last, most in figures if last > first + most]
    return f"it has grown in {' and '.join(grown)}" if grown else None
