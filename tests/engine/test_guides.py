"""Constraints and log probabilities in the real engine. A random model knows nothing that could help it."""

import asyncio
import json
import os
import signal

import jsonschema
import numpy as np
import pytest

from edgeserve.chat.formats import DEFAULT
from edgeserve.chat.grammar import constrain
from edgeserve.chat.records import Tool, ToolChoice
from edgeserve.engine.messages import Failed, Generate
from edgeserve.engine.records import Constraint, EngineOptions, Finish, Output, Sampling, Token
from edgeserve.engine.supervision.supervisor import Engine
from tests.engine.cores import opened
from tests.support.tiny_models import build

ITEM = {"enum": ["ñ鹤🦉", None, 12.5, {"a": [True]}]}
SCHEMA = {"type": "array", "items": ITEM, "minItems": 12, "maxItems": 12}
PROMPT = [40, 50, 60]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return build("granitemoe", tmp_path_factory.mktemp("guides") / "model.gguf")


@pytest.fixture
def bench(path):
    with opened(path) as bench:
        yield bench


def held(facts, schema=None, tools=()):
    return Output(constrain(DEFAULT, tools, ToolChoice(), schema, "", facts))


def send(bench, output, sampling, tokens=500):
    bench.core.add(request_id := next(bench._ids), Generate(PROMPT, sampling, tokens, output=output))
    return bench.events[request_id]


def ask(bench, *request):
    events = send(bench, *request)
    bench.work()
    return events


def said(events):
    return b"".join(event.piece for event in events if isinstance(event, Token))


def test_every_way_of_sampling_gives_a_valid_answer(bench):
    ways = [Sampling(0), Sampling(2, seed=1), Sampling(top_k=3, top_p=0.5, min_p=0.1), Sampling(ignore_eos=True)]
    ways.append(Sampling(logit_bias={ord("["): -100, ord(" "): 100}, repeat_penalty=2))
    answers = [send(bench, held(bench.core.facts, SCHEMA), sampling) for sampling in ways]
    bench.work()
    for events in answers:
        assert events[-1] == Finish("stop")
        jsonschema.validate(json.loads(said(events)), SCHEMA)


def test_tools_leave_free_text_as_it_was(bench):
    for sampling in [Sampling(0), Sampling(seed=1, top_k=40), Sampling(seed=2, logit_bias={bench.marker + 1: 5})]:
        free = ask(bench, Output(), sampling, 100)
        assert ask(bench, held(bench.core.facts, tools=[Tool("note")]), sampling, 100)[2:] == free[2:]


def test_a_parked_request_goes_on_where_it_was(bench):
    request = held(bench.core.facts, SCHEMA), Sampling(1e9, seed=3)
    whole, parked = ask(bench, *request), send(bench, *request)
    while not bench.core.batcher.idle:
        bench.core.step()
        bench.core.batcher.park_all()
    assert said(parked) == said(whole)


def test_a_resumed_request_goes_on_where_it_was(path):
    async def run():
        engine, answers = await Engine.start(EngineOptions(path, threads=1)), []
        long = SCHEMA | {"minItems": 100, "maxItems": 100}
        try:
            for killed in (False, True):
                answers.append(events := [])
                async for event in engine.generate(PROMPT, Sampling(1e9, seed=3), 2000, b"", held(engine.facts, long)):
                    events.append(event)
                    if killed and len(events) == 10:
                        os.kill(engine.pid, signal.SIGKILL)
            assert (await engine.status()).restarts == 1
        finally:
            await engine.stop()
        assert said(answers[0]) == said(answers[1])
        jsonschema.validate(json.loads(said(answers[1])), long)

    asyncio.run(run())


@pytest.mark.parametrize("rules", ["start: (", 'start: "a" loop\nloop: loop', 'start: "ab\\u0000"'])
def test_a_grammar_that_fails_ends_its_request_alone(bench, rules):
    other = send(bench, Output(), Sampling(0, ignore_eos=True), 20)
    events = ask(
        bench, Output(Constraint(f'%llguidance {{"no_forcing": true}}\n{rules}')), Sampling(0, ignore_eos=True)
    )
    assert isinstance(events[-1], Failed) and "schema" in events[-1].reason and b"ab".startswith(said(events))
    assert other[-1] == Finish("length")


def test_log_probabilities_are_the_models_own(bench):
    plain = ask(bench, Output(), Sampling(0), 1)[-2]
    token = ask(bench, Output(top_logprobs=5), Sampling(0.5, logit_bias={65: 100}), 1)[-2]
    logits = bench.logits[2][0].astype(np.float64)
    expected = logits - np.logaddexp.reduce(logits)
    assert plain.logprob is None and token.logprob.piece == b"A"
    assert token.logprob.logprob == pytest.approx(expected[65], abs=1e-4)
    assert [other.logprob for other in token.logprob.likeliest] == pytest.approx(np.sort(expected)[:-6:-1], abs=1e-4)
    assert token.logprob.likeliest[0].piece == plain.piece
    assert ask(bench, Output(top_logprobs=0), Sampling(0), 1)[-2].logprob.likeliest == ()


def test_a_control_token_has_text_only_if_that_is_wanted(bench):
    token = bench.core.facts.control_tokens["<|im_start|>"]
    sampling = Sampling(0, logit_bias={token: 100})
    assert said(ask(bench, Output(), sampling, 1)) == b""
    assert said(ask(bench, Output(spelled=frozenset([token])), sampling, 1)) == b"<|im_start|>"
    # It would be invisible in a string, and go on for ever.
    assert (
        json.loads(said(ask(bench, held(bench.core.facts, {"type": "string", "maxLength": 3}), sampling))) is not None
    )
