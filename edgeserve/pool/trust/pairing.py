"""Joining, at both ends. The joiner knows the inviter's id from the code, and the inviter knows the code's issuer."""

import asyncio
import ssl
import time
from typing import Annotated, Literal

from pydantic import BaseModel, StringConstraints

from edgeserve.errors import UserError
from edgeserve.net.address import Address
from edgeserve.net.mutual_tls import certificate_of, client_context
from edgeserve.pool.net.dial import Refused, ask_for, first_to_answer
from edgeserve.pool.net.news import MAX_BYTES
from edgeserve.pool.net.reception import JOIN
from edgeserve.pool.net.threads import in_thread
from edgeserve.pool.net.watch import Surroundings
from edgeserve.pool.net.wire import read_record, send_record, within
from edgeserve.pool.records import Name, Unreachable
from edgeserve.pool.trust.codes import Code
from edgeserve.pool.trust.identity import id_of, is_a_nodes
from edgeserve.pool.trust.roster import Statements

SECONDS_TO_FIND, SECONDS_BETWEEN_TRIES, SECONDS_TO_JOIN = 8.0, 0.25, 20.0
SPENT = "The code is wrong, used or expired: run `edgeserve invite` again for a new one."


class Offer(BaseModel):
    """The inviter speaks first, so that the joiner can draw back and leave the code unspent."""

    name: Name
    # Of the joiner, in the inviter's pool.
    standing: Literal["new", "member", "forgotten"]


class Acceptance(BaseModel):
    name: Name
    certificate: Annotated[str, StringConstraints(max_length=1024)]
    statements: Statements


class Welcome(BaseModel):
    statements: Statements


class Pairing:
    loop: asyncio.AbstractEventLoop

    def __init__(self, name: str, around: Surroundings) -> None:
        self._name, self._around, self._membership = name, around, around.membership
        self._joining = asyncio.Lock()

    def receive(self, node: str, connection: ssl.SSLSocket) -> None:
        """In the thread of a connection that has shown an invitation."""
        roster = self._membership.roster
        standing = "forgotten" if node in roster.forgotten else "member" if node in roster.members else "new"
        with within(SECONDS_TO_JOIN, connection):
            send_record(connection, Offer.model_validate({"name": self._name, "standing": standing}))
            acceptance = read_record(connection, Acceptance, MAX_BYTES)
            if is_a_nodes(acceptance.certificate) and id_of(acceptance.certificate) == node:
                admitting = self._admit(node, certificate_of(connection), acceptance)
                send_record(connection, asyncio.run_coroutine_threadsafe(admitting, self.loop).result(SECONDS_TO_JOIN))

    async def _admit(self, node: str, shown: str, acceptance: Acceptance) -> Welcome:
        # Checked again here, on the loop, so that of two who show one code only one gets in.
        invitation = self._membership.invitation_of(shown)
        roster = self._membership.roster.admitting(acceptance.certificate, acceptance.name)
        if not invitation or node not in roster.members:
            raise Refused(SPENT)
        self._membership.withdraw(invitation)
        self._membership.adopt(roster.merged(acceptance.statements))
        return Welcome(statements=self._membership.roster.statements)

    async def join(self, code: Code, address: Address | None, merge: bool) -> None:
        async with self._joining:
            if code.inviter == self._membership.id:
                raise UserError("This code is this node's own: run `edgeserve join` on the other machine.")
            if not await self._join(code, address, merge):
                # A key stays forgotten for good.
                self._membership.renew()
                if not await self._join(code, address, merge):
                    raise UserError(SPENT)

    async def _join(self, code: Code, given: Address | None, merge: bool) -> bool:
        """False if the inviter's pool has forgotten this node."""
        connection, address = await self._find(code, given)
        inviter, own = certificate_of(connection), self._membership.roster.own
        try:
            with within(SECONDS_TO_JOIN, connection):
                await in_thread(ask_for, connection, JOIN, 0)
                offer = await in_thread(read_record, connection, Offer)
                self._check_pool(code.inviter, offer, merge)
                if offer.standing == "forgotten":
                    connection.close()
                    return False
                statements = self._membership.roster.admitting(inviter, offer.name).statements
                acceptance = Acceptance(name=self._name, certificate=own.certificate, statements=statements)
                await in_thread(send_record, connection, acceptance)
                welcome = await in_thread(read_record, connection, Welcome, MAX_BYTES)
        # Not when cancelled, since a thread then still uses the connection.
        except Exception as error:
            connection.close()
            if isinstance(error, Refused):
                raise UserError(SPENT) from None
            if isinstance(error, OSError | ValueError):
                raise UserError(f"{address} broke off: run `edgeserve invite` there again for a new code.") from None
            raise
        connection.close()
        self._around.book.called_from[code.inviter] = address
        self._membership.adopt(self._membership.roster.admitting(inviter, offer.name).merged(welcome.statements))
        return True

    def _check_pool(self, inviter: str, offer: Offer, merge: bool) -> None:
        members = self._membership.roster.members
        if inviter in self._membership.roster.forgotten and (members or offer.standing != "forgotten"):
            raise UserError(
                "This pool has forgotten the node that made the code: invite that one from here instead, "
                "or leave this pool first with `edgeserve forget --self`."
            )
        if members and inviter not in members and offer.standing == "new" and not merge:
            raise UserError(
                f"This node already has a pool, with {len(members)} other{'s' * (len(members) > 1)}: add --merge to "
                "make one pool of both, or leave it first with `edgeserve forget --self`."
            )

    async def _find(self, code: Code, given: Address | None) -> tuple[ssl.SSLSocket, Address]:
        book, own = self._around.book, self._membership.roster.own
        if given and given not in book.own and not book.may_dial(given):
            raise UserError(f"This node is on no network, so it cannot reach {given}: check `--interfaces` of `up`.")
        context = client_context(own.vouched_by(code.issuer()), None, self._membership.folder)
        deadline = time.monotonic() + SECONDS_TO_FIND
        while True:
            by_hand = filter(book.may_dial, book.given)
            addresses = [given] if given else list(dict.fromkeys([*book.candidates(code.inviter), *by_hand]))
            try:
                return await first_to_answer(addresses, code.inviter, lambda: context)
            except Unreachable:
                if given or time.monotonic() > deadline:
                    raise _not_found(addresses) from None
            await asyncio.sleep(SECONDS_BETWEEN_TRIES)


def _not_found(tried: list[Address]) -> UserError:
    if tried:
        return UserError(
            f"The node that made this code does not answer at {', '.join(map(str, tried[:3]))}: "
            "give --address as `edgeserve invite` showed it, and let that port through the firewall."
        )
    return UserError(
        "The node that made this code is not to be seen on this network: add --address as `edgeserve invite` showed it."
    )
