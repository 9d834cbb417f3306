"""One GPU in an engine: its backend, the bound on what is allocated there, and the loading of its weights."""

import ctypes
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from ctypes import c_size_t
from typing import Any

from experts.ggml import abi
from experts.ggml.abi import Address, Tensor, function
from experts.ggml.gpu.devices import Gpu
from experts.ggml.offload import UnsentWeights, sole_backend
from experts.ggml.upload import upload
from experts.store.files import Extent


class Card(AbstractContextManager["Card"]):
    """It must outlive the model that uses it."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self.backend = gpu, abi.Backend.from_address(gpu.new_backend())
        self.device = abi.Device.from_address(gpu.address)
        self.weight_bytes = self.context_bytes = 0
        self._callbacks, self._address = abi.Callbacks(), ctypes.addressof(self.backend)
        self._cleanup = cleanup = ExitStack()
        cleanup.callback(function("ggml_backend_free", None, Address), self._address)
        cleanup.enter_context(sole_backend(self.device, self.backend))

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def finish(self) -> None:
        """Returns once all that was queued has been done."""
        abi.synchronize(self._address)

    @contextmanager
    def loading(self, most_bytes: int, extents: Mapping[str, Extent]) -> Iterator[list[tuple[Tensor, Extent]]]:
        """While llama.cpp loads a model. Large weights are only listed, and are still to be sent."""
        unsent = UnsentWeights(extents)

        def set_tensor(original: Any, buffer: int, address: int, data: int, offset: int, size: int) -> None:
            if not unsent.takes(Tensor.from_address(address), size):
                original(buffer, address, data, offset, size)

        originals: list[tuple[abi.Buffer, int]] = []

        def watch(buffer: abi.Buffer) -> None:
            # llama.cpp tries each weight's operation on a buffer of no size, which it frees at once.
            if buffer.size:
                originals.append((buffer, buffer.set_tensor))
                self._callbacks.wrap(buffer, "set_tensor", set_tensor, None, *abi.TRANSFER)

        with self._allocating(most_bytes, watch) as sizes:
            yield unsent
        # Not after a failure, when they have been freed.
        for buffer, original in originals:
            buffer.set_tensor = original
        self.weight_bytes += sum(sizes)

    def send(self, weights: list[tuple[Tensor, Extent]]) -> None:
        one_at_a_time = threading.Lock()

        def send(tensor: Tensor, data: int, offset: int, size: int) -> None:
            with one_at_a_time:
                abi.set_tensor(tensor.address, data, offset, size)

        upload(weights, send)

    @contextmanager
    def making_context(self, most_bytes: int) -> Iterator[None]:
        """`most_bytes` includes the weights."""
        with self._allocating(most_bytes - self.weight_bytes, lambda _: None) as sizes:
            yield
        self.context_bytes = sum(sizes)

    @contextmanager
    def _allocating(self, most_bytes: int, watch: Callable[[abi.Buffer], None]) -> Iterator[list[int]]:
        """Frees cannot be seen, since backends know their own buffers by the function that frees them."""
        sizes: list[int] = []

        def allocate(original: Any, kind: int, size: int) -> int:
            if sum(sizes) + size > most_bytes or not (buffer := original(kind, size)):
                return 0
            sizes.append(size)
            watch(abi.Buffer.from_address(buffer))
            return buffer

        kind = abi.BufferType.from_address(self.gpu.buffer_type)
        with self._callbacks.wrapped(kind, "alloc_buffer", allocate, Address, Address, c_size_t):
            yield sizes
