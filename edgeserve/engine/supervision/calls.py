"""An open request to an engine, with all that another engine needs to go on with it."""

import asyncio
from dataclasses import replace

from edgeserve.engine.messages import TOKENS_TO_CLEAR_SUSPICION, Command, Failed, Generate, Reply
from edgeserve.engine.records import Cached, Finish, ModelFacts, Token
from edgeserve.engine.sliding import Window

# The last try is made alone, so only the culprit fails.
MAX_CRASHES = 2
OUTGROWN = Failed("The model has moved to where its context is too short for this request: send it again.")


class EngineFailure(Exception):
    """The engine could not finish a request."""


class EngineGone(EngineFailure):
    """It could finish none, so another node may do better."""


class Call:
    def __init__(self, command: Command) -> None:
        self.command = command
        self.admitted = False
        self.crashes = 0
        self._generated = list(command.generated) if isinstance(command, Generate) else []
        self._tokens_since_crash = 0
        self._replies: asyncio.Queue[Reply | Exception] = asyncio.Queue()

    def remainder(self, facts: ModelFacts) -> Command | Finish | Failed:
        """What a new engine is to be sent, or else how the request ends."""
        if not isinstance(command := self.command, Generate):
            return command
        if len(self._generated) >= command.max_tokens:
            return Finish("length")
        if len(self._generated) >= (room := Window(len(command.prompt), command.output.window).answer_room(facts)):
            return OUTGROWN
        alone = self.crashes >= MAX_CRASHES - 1
        return replace(command, generated=tuple(self._generated), max_tokens=min(command.max_tokens, room), alone=alone)

    def take(self, reply: Reply | Exception) -> bool:
        """Whether more will come."""
        if isinstance(reply, Token):
            self._generated.append(reply.id)
            self._tokens_since_crash += 1
            if self._tokens_since_crash >= TOKENS_TO_CLEAR_SUSPICION:
                self.crashes = 0
        elif isinstance(self.command, Generate) and reply == Finish("length"):
            reply = OUTGROWN if len(self._generated) < self.command.max_tokens else reply
        self._replies.put_nowait(EngineFailure(reply.reason) if isinstance(reply, Failed) else reply)
        return isinstance(reply, Cached | Token)

    def suspect(self) -> bool:
        """After a crash that it may have caused. True if that was one too many."""
        self.crashes, self._tokens_since_crash = self.crashes + 1, 0
        return self.crashes >= MAX_CRASHES

    async def reply(self) -> Reply:
        if isinstance(reply := await self._replies.get(), Exception):
            raise reply
        return reply

    @property
    def has_reply(self) -> bool:
        return not self._replies.empty()
