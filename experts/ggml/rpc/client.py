"""One device of a worker, by ggml's RPC client, spared the round trips and the bytes that it does not need."""

import ctypes
import itertools
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_uint8, c_uint32
from typing import Any

import numpy as np

from experts.ggml import abi
from experts.ggml.abi import Address, Graph, Tensor, function
from experts.ggml.offload import UnsentWeights, sole_backend
from experts.ggml.rpc.gather import Gatherer
from experts.ggml.upload import SMALL_BYTES, is_kept
from experts.store.files import Extent

_ADD, _NORM, _VIEW = map(abi.OPS.index, ("ADD", "RMS_NORM", "VIEW"))
_WORKING_MEMORY = 2
# Both ends keep every graph until there are this many, and then forget all. A node takes a worker about 1 kB.
_GRAPHS_KEPT, _MOST_NODES_KEPT = 1024, 32 << 10
_set_later = function("ggml_backend_tensor_set_async", None, *abi.TRANSFER)
_memset = function("ggml_backend_tensor_memset", None, Address, c_uint8, c_size_t, c_size_t)
# Far above those that ggml gives out.
_spare_uids = itertools.count(1 << 62)


class Unreachable(Exception):
    pass


def _goes_with_experts(_device: int, address: int) -> bool:
    """ggml leaves a node that has no weights with the node before it, unless that one's device declines."""
    node = Tensor.from_address(address)
    if node.op == _ADD:
        # Only the sum over the experts. For the residual stream, that would have to be sent too.
        return node.source(1).op == _VIEW or bool(node.view_src)
    # Parted from its weights, a norm would be rounded differently.
    return node.op != _NORM or node.name != b"norm"


class Client(AbstractContextManager["Client"]):
    """It must outlive the models that use it. ggml aborts the process if the connection breaks."""

    def __init__(self, endpoint: str, index: int, experts_only: bool, extents: Mapping[str, Extent]) -> None:
        # ggml connects anew whenever nothing holds the connection, as this backend does.
        self._backend: int = function("ggml_backend_rpc_init", Address, c_char_p, c_uint32)(endpoint.encode(), index)
        if not self._backend:
            raise Unreachable
        self.device: int = abi.Backend.from_address(self._backend).device
        self.buffer_type: int = function("ggml_backend_dev_buffer_type", Address, Address)(self.device)
        self.weights = UnsentWeights(extents)
        self.refused = False
        self._callbacks, self._gatherer = abi.Callbacks(), Gatherer(self._backend, self.buffer_type)
        self._graphs: set[int] = set()
        self._nodes = 0
        self._cleanup = cleanup = ExitStack()
        cleanup.callback(function("ggml_backend_free", None, Address), self._backend)
        cleanup.callback(self._gatherer.close)
        device, kind = abi.Device.from_address(self.device), abi.BufferType.from_address(self.buffer_type)
        # ggml keeps both for good, so they are put back as they were.
        cleanup.enter_context(sole_backend(device, self._quicker_backend()))
        cleanup.enter_context(self._callbacks.wrapped(kind, "alloc_buffer", self._allocate, Address, Address, c_size_t))
        if experts_only:
            takes = self._callbacks.add_vital(_goes_with_experts, c_bool, Address, Address)
            cleanup.enter_context(abi.swapped(device, "supports_op", takes))
        if index == 0:
            # Each product of a new shape would ask, and a CPU needs no room beyond a tensor's size.
            cleanup.enter_context(abi.swapped(kind, "get_alloc_size", 0))

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def send(self, tensor: Tensor, data: int, offset: int, size: int) -> None:
        if not offset and is_kept(tensor):
            # The worker's cue to check the pieces that it has kept.
            _memset(tensor.address, 0, 0, 1)
        self._send(tensor.buffer, tensor.address, data, offset, size)

    def _quicker_backend(self) -> abi.Backend:
        backend = abi.Backend.from_buffer_copy(abi.Backend.from_address(self._backend))
        # A worker obeys in order, so only a read need wait. The scheduler would wait before each input too.
        backend.synchronize = backend.get_tensor_async = 0
        self._callbacks.wrap(backend, "graph_compute", self._compute, c_int, Address, Address)
        return backend

    def _allocate(self, original: Any, kind: int, size: int) -> int:
        if not (address := original(kind, size)):
            self.refused = True
            return 0
        buffer = abi.Buffer.from_address(address)
        self._send = ctypes.CFUNCTYPE(None, *abi.TRANSFER)(buffer.set_tensor)
        self._callbacks.wrap(buffer, "set_tensor", self._set, None, *abi.TRANSFER)
        self._callbacks.wrap(buffer, "get_tensor_n", self._get_many, None, *[Address] * 5, c_size_t)
        return address

    def _set(self, original: Any, buffer: int, address: int, data: int, offset: int, size: int) -> None:
        tensor = Tensor.from_address(address)
        if size <= SMALL_BYTES:
            # A batch's small inputs are queued. For all else the sender waits, which keeps it from running far ahead.
            if abi.Buffer.from_address(buffer).usage == _WORKING_MEMORY:
                _set_later(self._backend, address, data, offset, size)
            else:
                original(buffer, address, data, offset, size)
        elif self.weights.takes(tensor, size):
            return
        elif not (b"kq_mask" in tensor.name and self._gatherer.set_repetitive(tensor, data, offset, size)):
            original(buffer, address, data, offset, size)

    def _get_many(self, _: Any, _buffer: int, *lists_and_count: int) -> None:
        *lists, count = lists_and_count
        self._gatherer.get_many(*(np.array((Address * count).from_address(at), np.int64) for at in lists))

    def _compute(self, original: Any, backend: int, address: int) -> int:
        graph = Graph.from_address(address)
        if graph.uid not in self._graphs:
            if self._nodes > _MOST_NODES_KEPT:
                self._forget_graphs(original)
            self._note(graph)
        return original(backend, address)

    def _note(self, graph: Graph) -> None:
        if len(self._graphs) >= _GRAPHS_KEPT:
            self._graphs, self._nodes = set(), 0
        self._graphs.add(graph.uid)
        self._nodes += graph.n_nodes

    def _forget_graphs(self, compute: Any) -> None:
        """Empty graphs fill the count up. The worker's would otherwise come to gigabytes, outside its budget."""
        for _ in range(_GRAPHS_KEPT - len(self._graphs)):
            graph = self._gatherer.graph(Tensor(ne=(1, 1, 1, 1), nb=(4, 4, 4, 4)))
            graph.uid = next(_spare_uids)
            self._note(graph)
            compute(self._backend, ctypes.addressof(graph))
