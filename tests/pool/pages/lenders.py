"""Two paired Pools on a loop in another thread. One holds pages, and a test's engine asks it for them."""

import asyncio
import threading
from contextlib import AsyncExitStack, contextmanager
from dataclasses import replace

from edgeserve.daemon.team.pages import sources
from edgeserve.engine.messages import FindPages, Generate
from edgeserve.engine.records import Sampling
from edgeserve.kv.vault import Vault
from edgeserve.placement.nodes import Link
from edgeserve.pool.pages import Copy, Holder
from tests.support.pools import paired

DIGEST = "5" * 64


class Lender:
    """Offers the pages of a Bench that is at rest. `tamper` may change each part of what a fetch is sent."""

    def __init__(self, loop, asking, holding):
        self.loop, self.holding, self.holder = loop, holding, Holder(self._locate, None)
        holding.add_routes(self.holder.router)
        peer = replace(asking.peer(holding.id), link=Link("holder", 1e9, 1e-4))
        self.sources = sources(asking, DIGEST, [peer])
        frames = self.holder._frames

        def tampered(*arguments):
            for part in frames(*arguments):
                self.parts += 1
                yield self.tamper(bytes(part)) if self.tamper else part

        self.holder._frames = tampered

    def offer(self, bench, disk=True, engine=True):
        self._lending, self.parts, self.tamper, self.hints = bench.core.lending, 0, None, []
        self._copy = Copy(bench.core.facts.files, self if engine else None)
        self.holder._vault = Vault() if disk else None

    def send(self, bench, prompt, tokens=1, owner=b""):
        order = Generate(prompt, Sampling(0, ignore_eos=True), tokens, owner, sources=self.sources)
        bench.core.add(request_id := next(bench._ids), order)
        return request_id

    def ask(self, bench, prompt, tokens=1, owner=b""):
        request_id = self.send(bench, prompt, tokens, owner)
        bench.work()
        return request_id

    async def ask_here(self, command):
        if isinstance(command, FindPages):
            self.hints += command.hints
            return self._lending.find(command)
        return self._lending.read(command) if command.offset else self._lending.begin(command)

    def tell_here(self, command):
        self._lending.end(command.loan)

    async def _locate(self, digest):
        return self._copy if digest == DIGEST else None


@contextmanager
def lending(folder):
    loop, held = asyncio.new_event_loop(), AsyncExitStack()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        pools = asyncio.run_coroutine_threadsafe(held.enter_async_context(paired(folder)), loop).result()
        yield Lender(loop, *pools)
    finally:
        asyncio.run_coroutine_threadsafe(held.aclose(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
