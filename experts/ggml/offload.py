"""What a GPU and a worker have in common, as devices that an engine hands layers to."""

import ctypes
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from experts.ggml import abi
from experts.ggml.abi import Address, Tensor
from experts.ggml.upload import SMALL_BYTES
from experts.store.files import Extent


@contextmanager
def sole_backend(device: abi.Device, backend: abi.Backend) -> Iterator[None]:
    """The device gives this one to all contexts and all its ranges of layers: ggml would cut the graph between two."""
    callbacks = abi.Callbacks()
    keep = callbacks.add(lambda _: None, None, Address)
    give = callbacks.add(lambda *_: ctypes.addressof(backend), Address, Address, Address)
    with abi.swapped(backend, "free", keep), abi.swapped(device, "init_backend", give):
        yield


class UnsentWeights(list[tuple[Tensor, Extent]]):
    """The large weights that llama.cpp takes for loaded. `upload` sends them afterwards."""

    def __init__(self, extents: Mapping[str, Extent]) -> None:
        self._extents = extents

    def takes(self, tensor: Tensor, size: int) -> bool:
        if size <= SMALL_BYTES or not (extent := self._extents.get(tensor.name.decode(errors="replace"))):
            return False
        self.append((tensor, extent))
        return True
