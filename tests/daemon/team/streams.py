"""Streams whose text is known beforehand and does not hang on rounding, and faults to meet them with."""

from contextlib import contextmanager, suppress

import psutil

from tests.api.daemons import eventually, user

# A tiny model spells this a character at a time. No stretch of it comes twice, so any slip would show.
NUMBERS = ",".join(map(str, range(400)))


def counting(daemon, model=""):
    schema = {"type": "json_schema", "json_schema": {"name": "numbers", "schema": {"const": NUMBERS}}}
    return daemon.sdk.chat.completions.create(
        model=model, messages=user("Count."), stream=True, response_format=schema, logprobs=True
    )


def counts_right(stream, after_five_tokens=None):
    text, tokens, reason = "", [], None
    for chunk in stream:
        [choice] = chunk.choices
        text, reason = text + (choice.delta.content or ""), choice.finish_reason
        tokens += [entry.token for entry in choice.logprobs.content] if choice.logprobs else []
        if after_five_tokens and len(tokens) >= 5:
            after_five_tokens()
            after_five_tokens = None
    assert (reason, text.strip(), "".join(tokens)) == ("stop", f'"{NUMBERS}"', text)


def report(daemon, name):
    return next((each for each in daemon.status()["models"] if each["model"]["name"] == name), None)


def runs_on(daemon, name, nodes):
    def found():
        now = report(daemon, name)
        return now and now["engine"]["is_running"] and now["plan"]["nodes"] == nodes and now

    return eventually(found)


def worker_of(daemon):
    [worker] = [each for each in daemon.home.processes() if "edgeserve.pool.worker.main" in each.cmdline()]
    return worker


@contextmanager
def freezer(processes):
    """Gives a function that suspends them. They go on when the block ends."""

    def each(act):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                act(process)

    try:
        yield lambda: each(psutil.Process.suspend)
    finally:
        each(psutil.Process.resume)
