"""One sequence in the KV cache, and what is still to be put into it."""

from collections import deque
from dataclasses import dataclass, field
from itertools import islice

from edgeserve.engine.residency.borrowing import Transfer
from edgeserve.kv.pages import Chain, Page
from edgeserve.kv.reuse import History


@dataclass(eq=False)
class Resident:
    slot: int
    chain: Chain
    prompt_tokens: int
    # How many of the chain's tokens have their KV in the slot, and how many of its pages have been offered for saving.
    length: int = 0
    saved_pages: int = 0
    # The tokens after the last whole page are saved only once it rests.
    has_unsaved_end: bool = False
    to_restore: deque[Page] = field(default_factory=deque)
    checkpoints_due: set[int] = field(default_factory=set)
    history: History = History.OPENED
    # None while a request runs on it.
    resting_since: float | None = None
    transfer: Transfer | None = None
    # A peer has these too, so saving them can wait.
    fetched_tokens: int = 0
    # Once sliding attention has dropped tokens, the chain and the length are the prompt's alone, so that nothing
    # later can be saved or shared. These count the tokens that were computed after it, and those of them that are gone.
    private_tokens: int = 0
    dropped: int = 0

    @property
    def end(self) -> int:
        """The position of the next token to compute."""
        return self.length + self.private_tokens

    @property
    def next_is_fetched(self) -> bool:
        return bool(self.transfer and self.to_restore and self.to_restore[0].name in self.transfer.awaited)

    @property
    def awaits_peer(self) -> bool:
        return self.transfer is not None and self.next_is_fetched and not self.transfer.fetch.is_ready

    def has_yet_to_share(self, tokens: int) -> bool:
        return self.length < tokens and not self.dropped

    def end_transfer(self) -> None:
        if transfer := self.transfer:
            self.transfer = None
            transfer.fetch.close()
            transfer.give_back()

    @property
    def stop(self) -> int:
        """How far it may be computed before something else must happen."""
        ahead = [place for place in self.checkpoints_due if place > self.length]
        ahead += [page.start for page in islice(self.to_restore, 1)]
        return max(self.length, min(ahead, default=len(self.chain)))
