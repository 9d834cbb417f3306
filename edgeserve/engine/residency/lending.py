"""Gives the daemon, for a peer, the pages that are not on the disk: those in RAM, and those still in the KV cache."""

from edgeserve.engine.messages import FindPages, Piece, ReadPage
from edgeserve.engine.residency.residents import Residents
from edgeserve.kv.index import Tier
from edgeserve.kv.pages import checkpoint_name, model_key, stored_name
from edgeserve.kv.tiers import Tiers
from edgeserve.kv.vault import Bytes
from experts.store.files import ModelFiles

# The streams' tokens share the pipe.
_PIECE_BYTES = 1 << 19


class Lending:
    def __init__(self, files: ModelFiles, residents: Residents, tiers: Tiers) -> None:
        self._files, self._residents, self._tiers = files, residents, tiers
        self._loans: dict[int, Bytes] = {}

    def find(self, command: FindPages) -> list[int]:
        """Safe to call from another thread while a batch is computed."""
        key, in_ram = self._key(command.kv_format), self._tiers.index.sizes[Tier.RAM]
        live = self._residents.page_sizes()
        names = (stored_name(key, hint) for hint in command.hints)
        return [in_ram.get(each) or live.get(each, 0) for name in names for each in (name, checkpoint_name(name))]

    def begin(self, command: ReadPage) -> Piece:
        name = stored_name(self._key(command.kv_format), command.hint, command.is_checkpoint)
        if (data := self._tiers.in_ram(name)) is None:
            data = self._residents.copy_page(name)
        if data is not None and self._tiers.reserve(len(data)):
            self._loans[command.loan] = data
        return self.read(command)

    def read(self, command: ReadPage) -> Piece:
        """After `begin`, safe to call from another thread."""
        if (data := self._loans.get(command.loan)) is None:
            return Piece(0, b"")
        return Piece(len(data), data[command.offset :][:_PIECE_BYTES].tobytes())

    def end(self, loan: int) -> None:
        self._tiers.release(len(self._loans.pop(loan, ())))

    def _key(self, kv_format: str) -> bytes:
        return model_key(self._tiers.naming_key, self._files, kv_format)
