"""The status's list of requests: the daemon's record of each, and how far its engine has come."""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from edgeserve.daemon.requests import Requests, Tracked
from edgeserve.engine.reports import Progress

# Hundreds may wait.
OPEN_SHOWN = 100


def requests_report(requests: Requests, progress: Iterable[tuple[str, Sequence[Progress]]]) -> list[dict[str, Any]]:
    """Open ones first, oldest first, and then those that ended last. `progress` has each loaded model, by name."""
    answers: defaultdict[tuple[str, str], list[Progress]] = defaultdict(list)
    for model, its in progress:
        for answer in its:
            answers[model, answer.label].append(answer)
    own = [*requests.running.values(), *reversed(requests.ended)]
    rows = [_own(request, answers.pop((request.model, request.meter.id), [])) for request in own]
    guests = [_guest(model, its) for (model, _), its in answers.items()]
    count = len(requests.running)
    return [*rows[:count], *guests][:OPEN_SHOWN] + rows[count:]


def _own(request: Tracked, answers: Sequence[Progress]) -> dict[str, Any]:
    meter = request.meter
    row = {
        "id": meter.id,
        "model": request.model,
        "path": request.path,
        "state": request.outcome or "waiting",
        "prompt_tokens": meter.prompt_tokens,
        "ready_tokens": meter.prompt_tokens if meter.first_token_at or request.outcome == "done" else 0,
        "cached_tokens": meter.cached_tokens,
        "generated_tokens": meter.generated_tokens,
        "age_seconds": time.monotonic() - request.began_at,
        "seconds": request.seconds,
        "seconds_to_first_token": request.seconds_to_first_token,
    }
    if request.outcome:
        return row
    if meter.first_token_at:
        # Its last tokens may still be on their way from the engine.
        return row | {"state": _in_engine(answers)["state"] if answers else "decoding"}
    return row | (_in_engine(answers) if answers else {})


def _guest(model: str, answers: Sequence[Progress]) -> dict[str, Any]:
    """One that a peer has sent. It is that peer's to time and to cancel."""
    unknown = dict.fromkeys(("id", "path", "age_seconds", "seconds", "seconds_to_first_token"))
    return unknown | {"model": model} | _in_engine(answers)


def _in_engine(answers: Sequence[Progress]) -> dict[str, Any]:
    counts = "prompt_tokens", "ready_tokens", "cached_tokens", "generated_tokens"
    running = [answer for answer in answers if answer.is_running]
    state = "decoding" if any(answer.generated_tokens for answer in running) else "prefill" if running else "waiting"
    return {"state": state} | {name: sum(getattr(answer, name) for answer in answers) for name in counts}
