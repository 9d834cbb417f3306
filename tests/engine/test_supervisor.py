"""The real engine process, with a tiny model."""

import asyncio
import os
import signal
from contextlib import aclosing, asynccontextmanager, suppress

import psutil
import pytest

from edgeserve.engine import isolated
from edgeserve.engine.records import Cached, EngineOptions, Finish, MemoryLimit, Sampling, Token
from edgeserve.engine.supervision.process import EngineProcess
from edgeserve.engine.supervision.supervisor import Engine, EngineFailure
from edgeserve.errors import UserError
from tests.support.tiny_models import build

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def path(tmp_path):
    return build("granitemoe", tmp_path / "model.gguf")


@asynccontextmanager
async def running(path, **options):
    engine = await Engine.start(EngineOptions(path, **{"threads": 1} | options))
    try:
        async with asyncio.timeout(120):
            yield engine
    finally:
        await engine.stop()
    commands = [child.as_dict(["cmdline"], ad_value=[])["cmdline"] for child in psutil.Process().children()]
    assert not [command for command in commands if "edgeserve.engine.main" in command]


async def answer(engine, prompt, count, after_first=None):
    """Forced to two tokens, by a seeded coin, so that the answer does not hang on rounding."""
    sampling, events = Sampling(logit_bias={1: 1e12, 2: 1e12}, seed=prompt[-1]), []
    async for event in engine.generate(prompt, sampling, count):
        events.append(event)
        if after_first and len(events) == 2:
            await after_first()
    assert events.pop() == Finish("length") and isinstance(events.pop(0), Cached) and len(events) == count
    return [event.id for event in events]


async def greedy(engine, prompt, count):
    return [event async for event in engine.generate(prompt, Sampling(0, ignore_eos=True), count)][1:]


async def kill(engine):
    os.kill((await engine.status()).pid, signal.SIGKILL)


async def test_requests_share_batches_and_each_gets_its_own_answer(path):
    prompts = [[10 + i, 20, 30] for i in range(5)]
    async with running(path, parallel=3) as engine:
        alone = [await greedy(engine, prompt, 200) for prompt in prompts]
        assert len({tuple(events) for events in alone}) == 5
        assert await asyncio.gather(*(greedy(engine, prompt, 200) for prompt in prompts)) == alone
        assert (await engine.status()).widest_batch == 3


async def test_requests_that_outgrow_the_cache_together_take_turns(path):
    async with running(path, context_tokens=512) as engine:
        alone = [await answer(engine, [5] * 20 + [i], 480) for i in range(3)]
        assert await asyncio.gather(*(answer(engine, [5] * 20 + [i], 480) for i in range(3))) == alone
        assert (await engine.status()).widest_batch == 3


async def test_streams_go_on_unchanged_when_the_engine_is_killed(path):
    async with running(path) as engine:
        whole = await asyncio.gather(*(answer(engine, [i], 800) for i in (7, 8)))
        resumed = await asyncio.gather(answer(engine, [7], 800, lambda: kill(engine)), answer(engine, [8], 800))
        assert resumed == whole and (await engine.status()).restarts == 1


async def test_a_move_keeps_streams_going_but_one_that_outgrows_a_shorter_context_fails(path):
    async def shorter(_):
        return await EngineProcess.start(EngineOptions(path, context_tokens=512, threads=1))

    async def move():
        engine.move("For a test.")

    engine = Engine(await EngineProcess.start(EngineOptions(path, threads=1)), shorter, MemoryLimit())
    try:
        short, long = await asyncio.gather(
            answer(engine, [7], 500, move), answer(engine, [8], 2000), return_exceptions=True
        )
        assert short == await answer(engine, [7], 500) and "too short" in str(long)
        assert (await engine.status()).restarts == 0
    finally:
        await engine.stop()


async def test_a_request_that_always_kills_the_engine_fails_alone(path):
    async with running(path) as engine:
        # No token has this id, and the engine dies on it.
        outcomes = await asyncio.gather(answer(engine, [10**6, 1], 5), answer(engine, [3], 300), return_exceptions=True)
        assert isinstance(outcomes[0], EngineFailure)
        assert outcomes[1] == await answer(engine, [3], 300)


async def test_a_request_whose_engine_dies_after_every_token_fails_and_does_not_crawl_on(path):
    async with running(path) as engine:
        deliver = engine._deliver

        def die_after_a_token(request_id, reply):
            if isinstance(reply, Token):
                with suppress(ProcessLookupError):
                    os.kill(engine.pid, signal.SIGKILL)
            deliver(request_id, reply)

        engine._deliver = die_after_a_token
        with pytest.raises(EngineFailure, match="died twice"):
            await answer(engine, [1], 2000)


def overwrite_the_end(path):
    with path.open("r+b") as file:
        file.seek(-4096, os.SEEK_END)
        file.write(bytes(4096))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: os.truncate(path, 1000), "changed or cut"),
        (overwrite_the_end, "changed or cut"),
        (os.unlink, "can no longer be read"),
    ],
)
@pytest.mark.parametrize("killed", [False, True])
async def test_a_stream_ends_in_an_error_when_its_file_is_damaged(path, damage, message, killed):
    async with running(path, memory=MemoryLimit(target_bytes=0)) as engine:

        async def strike():
            if killed:
                os.kill(engine.pid, signal.SIGKILL)
            damage(path)

        assert engine.fault is None
        with pytest.raises(EngineFailure, match=message):
            await answer(engine, [1], 2000, strike)
        assert message in engine.fault
        with pytest.raises(EngineFailure, match=message):
            await answer(engine, [1], 5)


async def test_the_cache_shrinks_within_a_stream_and_grows_back(granite):
    async def settled(done):
        while not done((await engine.status()).store):
            await asyncio.sleep(0.05)
        return psutil.Process(engine.pid).memory_info().rss

    async with running(granite, context_tokens=1024) as engine:
        full = await settled(lambda store: not store.ssd_bytes)
        whole, events = await greedy(engine, [5, 6, 7], 24), []
        async for event in engine.generate([5, 6, 7], Sampling(0, ignore_eos=True), 24):
            if not events:
                engine.limit_memory(MemoryLimit(target_bytes=full - 400_000_000))
            events.append(event)
        assert events[1:] == whole and (await engine.status()).store.ssd_bytes > 400e6
        assert psutil.Process(engine.pid).memory_info().rss < full - 400e6
        engine.limit_memory(MemoryLimit())
        await settled(lambda store: not store.ssd_bytes)


async def test_closing_a_stream_frees_its_place(path):
    async with running(path, parallel=1) as engine:
        async with aclosing(engine.generate([1], Sampling(ignore_eos=True), 2000)) as stream:
            await anext(stream)
        await answer(engine, [1], 2)
        status = await engine.status()
        assert (status.running, status.waiting) == (0, 0)
        assert sum(status.kernels.expert_use[0]) < 4 * 2000


async def test_what_cannot_be_loaded_says_why(path):
    with pytest.raises(UserError, match="trained for 2048"):
        await Engine.start(EngineOptions(path, context_tokens=4096))
    path.write_bytes(path.read_bytes().replace(b"granitemoe", b"unheard-of"))
    with pytest.raises(UserError, match="unheard-of"):
        await Engine.start(EngineOptions(path))


def test_isolated_work_returns_raises_or_crashes_without_harm():
    assert isolated.call(divmod, 7, 2) == (3, 1)
    with pytest.raises(ZeroDivisionError):
        isolated.call(divmod, 7, 0)
    with pytest.raises(UserError, match="crashed"):
        isolated.call(os.abort)
