"""This node's identity, its roster and its open invitations: all that decides who gets in."""

import asyncio
import socket
import ssl
import time
from collections.abc import Callable
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from edgeserve.errors import UserError
from edgeserve.net.mutual_tls import client_context, server_context
from edgeserve.pool.trust import files
from edgeserve.pool.trust.codes import Code
from edgeserve.pool.trust.identity import Identity, has_issued, id_of, new_identity
from edgeserve.pool.trust.roster import Roster, Statements

FILE = "identity.json"
MAX_INVITATIONS = 32


class _Saved(files.Saved):
    key: str
    certificate: str
    made_at: str
    statements: Statements


class Membership:
    """Changed on the event loop. Threads read it, so each change replaces a whole attribute."""

    def __init__(self, folder: Path, on_change: Callable[[Roster], None]) -> None:
        """`on_change` is given the roster as it was."""
        self.folder, self._on_change = folder, on_change
        self._place = f"{socket.gethostname()}:{folder.resolve()}"
        # An issuer's certificate, and when it ends by the wall clock.
        self._invitations: dict[str, float] = {}
        self._client_contexts: dict[tuple[str, str | None, bool], ssl.SSLContext] = {}
        try:
            saved = files.load(folder / FILE, _Saved)
            self.roster = Roster(_identity(saved), saved.statements) if saved else Roster(new_identity())
        except (ValueError, TypeError):
            raise UserError(f"{folder / FILE} is damaged: delete it, and join the pool again.") from None
        self._made_at = saved.made_at if saved else self._place
        if not saved:
            self._save()
        self._trust_anew()

    @property
    def id(self) -> str:
        return self.roster.own.id

    @property
    def has_moved(self) -> bool:
        """Whether the identity was made in another folder, or on a machine of another name."""
        return self._made_at != self._place

    def context_for(self, node: str | None, for_http: bool = False) -> ssl.SSLContext:
        """One that trusts only that member. For None, one that trusts anybody. httpx changes those that it is given."""
        roster = self.roster
        if node and node not in roster.members:
            raise ConnectionRefusedError("it is not a member")
        if not (context := self._client_contexts.get(key := (roster.own.id, node, for_http))):
            trusted = roster.members[node].certificate if node else None
            context = self._client_contexts[key] = client_context(roster.own, trusted, self.folder)
        return context

    def adopt(self, roster: Roster) -> None:
        """It is in force even if saving it raises an OSError."""
        before, self.roster = self.roster, roster
        if roster is not before:
            try:
                self._trust_anew()
                self._save()
            finally:
                self._on_change(before)

    def renew(self) -> None:
        """A new identity, with no peers."""
        self._made_at, self._invitations, self._client_contexts = self._place, {}, {}
        self.adopt(Roster(new_identity()))

    def invite(self, seconds: float) -> Code:
        code = Code(self.id)
        issuer = code.issuer().certificate
        self._invitations = dict([*self._invitations.items(), (issuer, time.time() + seconds)][-MAX_INVITATIONS:])
        # The loop's clock stands still while the machine sleeps, and the wall clock can be set back. Either ends it.
        asyncio.get_running_loop().call_later(seconds, self.withdraw, issuer)
        self._trust_anew()
        return code

    def invitation_of(self, certificate: str) -> str | None:
        """The open one whose code has made this certificate."""
        still_open = (issuer for issuer, end in self._invitations.items() if time.time() < end)
        return next((issuer for issuer in still_open if has_issued(issuer, certificate)), None)

    def withdraw(self, invitation: str) -> None:
        if invitation in self._invitations:
            self._invitations = {issuer: end for issuer, end in self._invitations.items() if issuer != invitation}
            self._trust_anew()

    def _trust_anew(self) -> None:
        own, members = self.roster.own, self.roster.members.values()
        # Its own certificate too, so that a clone can be told from an impostor.
        trusted = [own.certificate, *(member.certificate for member in members), *self._invitations]
        self.server_context = server_context(own, trusted, self.folder)

    def _save(self) -> None:
        own, statements = self.roster.own, self.roster.statements
        saved = _Saved(key=own.key_as_pem(), certificate=own.certificate, made_at=self._made_at, statements=statements)
        files.save(self.folder / FILE, saved, lasting=True)


def _identity(saved: _Saved) -> Identity:
    key = load_pem_private_key(saved.key.encode(), None)
    if not isinstance(key, Ed25519PrivateKey) or Identity(key, saved.certificate).id != id_of(saved.certificate):
        raise ValueError("the key is not the certificate's")
    return Identity(key, saved.certificate)
