"""An engine that a peer runs, as this node's supervisor sees it."""

import asyncio
from collections.abc import AsyncGenerator, Coroutine, Sequence
from contextlib import aclosing
from typing import Any

import httpx

from edgeserve.chat.records import Refusal
from edgeserve.daemon.team.setbacks import Setbacks
from edgeserve.daemon.team.terms import MAX_BYTES, Line, Order, Text, Trouble, are_tokens, is_sound
from edgeserve.engine.messages import Cancel, Cleared, ClearPages, Command, Generate, Reply, Report, Tokenise
from edgeserve.engine.records import Finish, ModelFacts, Token
from edgeserve.engine.supervision.calls import EngineFailure
from edgeserve.engine.supervision.process import Interrupted
from edgeserve.placement.shape.records import Shape
from edgeserve.pool.compute.borrower import OUT_OF_TOUCH
from edgeserve.pool.pool import Pool
from edgeserve.pool.records import Peer, plain_sentence

Replies = Sequence[tuple[int, Reply | Exception]]


class Served:
    """One model on one peer. Whatever is wrong with the peer raises `Interrupted`."""

    def __init__(self, pool: Pool, setbacks: Setbacks, peer: Peer, digest: str) -> None:
        self.pool, self.peer, self._setbacks, self._digest = pool, peer, setbacks, digest

    async def shape(self) -> Shape:
        if not (shape := (await self.ask("shape")).shape) or not is_sound(shape):
            raise self.nonsense()
        return shape

    async def load(self) -> ModelFacts:
        """The peer first copies the model, if it must."""
        try:
            facts = (await self.ask("load")).facts
        except (Refusal, EngineFailure) as error:
            # Another plan may well do.
            raise self.fault(str(error)) from None
        if not facts or facts.context_tokens < 2:
            raise self.nonsense()
        special = [*facts.control_tokens.values(), *facts.added_tokens.values(), facts.leading_token or 0]
        if not are_tokens(special, facts):
            raise self.nonsense()
        return facts

    async def ask(self, what: str, body: bytes = b"") -> Line:
        answer = Line()
        async for line in self.lines(what, body):
            answer = line
        return answer

    async def lines(self, what: str, body: bytes) -> AsyncGenerator[Line, None]:
        client, rest = self.pool.client(self.peer.id), bytearray()
        try:
            async with client.stream("POST", f"/serving/{self._digest}/{what}", content=body) as response:
                async for chunk in response.raise_for_status().aiter_raw():
                    rest += chunk
                    if len(rest) > MAX_BYTES:
                        raise self.nonsense()
                    if b"\n" in chunk:
                        *whole, rest = rest.split(b"\n")
                        for line in map(Line.model_validate_json, whole):
                            if line.trouble:
                                raise self._error(line.trouble)
                            yield line
        except httpx.TransportError:
            raise self.gone() from None
        except (httpx.HTTPError, ValueError):
            raise self.nonsense() from None

    def gone(self) -> Interrupted:
        return self.fault(OUT_OF_TOUCH.format(self.peer.name))

    def nonsense(self) -> Interrupted:
        return self.fault(f"The answer of {self.peer.name} was not understood: install one edgeserve on both nodes.")

    def fault(self, reason: str) -> Interrupted:
        return self._setbacks.blame([self.peer], reason)

    def _error(self, trouble: Trouble) -> Exception:
        name, sentence = self.peer.name, plain_sentence(trouble.message)
        if trouble.kind == "full":
            return Refusal(f"On {name}: {sentence}", "queue_full")
        if trouble.kind == "failed":
            return EngineFailure(f"On {name}: {sentence}")
        reason = f"{name} cannot go on serving the model. {sentence}"
        return Interrupted(reason) if trouble.kind == "changed" else self.fault(reason)


class Forwarder:
    """Each call is a request of its own, so the peer can unload the model between them as it would any other."""

    pid = None

    def __init__(self, served: Served, facts: ModelFacts) -> None:
        self.facts, self._served = facts, served
        self._inbox: asyncio.Queue[Replies | Interrupted] = asyncio.Queue()
        self._calls: dict[int, asyncio.Task[None]] = {}
        self._watch = asyncio.create_task(self._notice_loss())

    def send(self, request_id: int, command: Command) -> None:
        if isinstance(command, Generate):
            self._begin(request_id, self._generate(request_id, command))
        elif isinstance(command, Tokenise):
            self._begin(request_id, self._tokenise(request_id, command))
        elif isinstance(command, Report):
            self._begin(request_id, self._report(request_id))
        elif isinstance(command, ClearPages):
            self._inbox.put_nowait([(request_id, Cleared())])
        elif isinstance(command, Cancel) and request_id in self._calls:
            self._calls[request_id].cancel()

    async def receive(self) -> Replies:
        if isinstance(replies := await self._inbox.get(), Interrupted):
            raise replies
        return replies

    async def stop(self) -> None:
        tasks = [self._watch, *self._calls.values()]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

    def _begin(self, request_id: int, call: Coroutine[Any, Any, None]) -> None:
        def ended(task: asyncio.Task[None]) -> None:
            del self._calls[request_id]
            if not task.cancelled() and isinstance(error := task.exception(), Exception):
                self._inbox.put_nowait(error if isinstance(error, Interrupted) else [(request_id, error)])

        self._calls[request_id] = asyncio.create_task(call)
        self._calls[request_id].add_done_callback(ended)

    async def _notice_loss(self) -> None:
        await self._served.pool.lost(self._served.peer)
        self._inbox.put_nowait(self._served.gone())

    async def _generate(self, request_id: int, order: Generate) -> None:
        left, is_over = order.max_tokens - len(order.generated), False
        async with aclosing(self._served.lines("generate", Order.of(order).encoded())) as lines:
            async for line in lines:
                ids = [event.id for event in line.events if isinstance(event, Token)]
                if (left := left - len(ids)) < 0 or not are_tokens(ids, self.facts):
                    raise self._served.nonsense()
                ends = [event for event in line.events if isinstance(event, Finish)]
                if (beams := order.output.beams) and any(len(end.beams) != beams.width for end in ends):
                    raise self._served.nonsense()
                self._inbox.put_nowait([(request_id, event) for event in line.events])
                is_over |= bool(ends)
        if not is_over:
            raise self._served.gone()

    async def _tokenise(self, request_id: int, command: Tokenise) -> None:
        tokens = (await self._served.ask("tokenise", Text(parts=list(command.prompt)).encoded())).tokens
        if tokens is None or not are_tokens(tokens, self.facts):
            raise self._served.nonsense()
        self._inbox.put_nowait([(request_id, tokens)])

    async def _report(self, request_id: int) -> None:
        if not (activity := (await self._served.ask("report")).activity):
            raise self._served.nonsense()
        self._inbox.put_nowait([(request_id, activity)])
