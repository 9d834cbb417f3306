"""Copies a graph, with our kernels in place of the nodes that they compute. All other nodes stay ggml's."""

import ctypes
from collections.abc import Callable
from ctypes import c_int, c_int64, c_size_t
from functools import cache
from typing import NamedTuple

from cachetools import LRUCache

from experts.ggml import abi, patterns
from experts.ggml.abi import Graph, Tensor, function
from experts.ggml.cpu import ThreadPool
from experts.ggml.fingerprint import fingerprint
from experts.ggml.rings import Rings
from experts.ggml.schedule import Schedule, Scheduled
from experts.ggml.sparse import Sparse
from experts.ggml.weights import Weights
from experts.kernels.launch import Launcher, Step
from experts.kernels.operations import Attention, Dot, Matrices, Operation, Product

_NO_WORK = frozenset(abi.OPS.index(name) for name in ("NONE", "VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE"))
_FIRST_OPS = frozenset(abi.OPS.index(name) for name in patterns.FIRST_OPS)
# Of fingerprints. The graphs that they stand for take about as much again.
_KEPT_BYTES = 8 << 20


class _Rewritten(NamedTuple):
    scheduled: Scheduled
    # How many tokens each layer's experts take.
    tokens: dict[int, int]
    key_bytes: int


class Rewriter:
    def __init__(
        self,
        launcher: Launcher,
        approves: Callable[[Operation], bool],
        weights: Weights | None = None,
        sparse: Sparse | None = None,
    ) -> None:
        self._launcher, self._approves, self._weights, self._sparse = launcher, approves, weights, sparse
        self._pool_of_one, self._rings = ThreadPool(1), Rings()
        # The layers whose experts our own kernels have multiplied.
        self.own_layers: set[int] = set()
        # Rewriting takes longer than a token, and drafts change between a few shapes all the time.
        self._kept: LRUCache[bytes, _Rewritten] = LRUCache(_KEPT_BYTES, lambda kept: kept.key_bytes)

    def begin_graph(self) -> None:
        """Before the first part of a graph of a new shape."""
        if self._weights:
            self._weights.supply.begin_graph()

    def rewrite(self, graph: Graph) -> Scheduled:
        if not self._weights:
            # As on a worker, where each graph arrives in new memory, and so would never be known again.
            return self._scheduled(graph)
        if not (found := self._kept.get(key := fingerprint(graph))):
            self._tokens: dict[int, int] = {}
            found = _Rewritten(self._scheduled(graph), self._tokens, len(key))
            if len(key) <= _KEPT_BYTES:
                self._kept[key] = found
        found.scheduled.graph.uid = graph.uid
        self._weights.supply.expect(found.tokens)
        return found.scheduled

    def _scheduled(self, graph: Graph) -> Scheduled:
        every_node = map(Tensor.from_address, graph.nodes[: graph.n_nodes])
        nodes = [node for node in every_node if node.op not in _NO_WORK and node.flags & abi.FLAG_COMPUTE]
        matcher, schedule = patterns.Matcher(graph, nodes), Schedule(graph, self._launcher, self._pool_of_one.address)
        index, self._routing, sparse = 0, (0, 0), self._sparse
        if sparse:
            sparse.survey(nodes)
        while index < len(nodes):
            node = nodes[index]
            operation, end = matcher.longest(index) if node.op in _FIRST_OPS and all(node.ne) else (None, index)
            if steps := operation and self._steps(node, operation):
                schedule.add_steps(steps)
                index = end
            else:
                if sparse and (before := sparse.steps_before(node)):
                    schedule.add_steps(before)
                schedule.add_node(node)
                index += 1
        return schedule.finish()._replace(windows=self._rings.windows(nodes))

    def _steps(self, node: Tensor, operation: Operation) -> list[Step]:
        if self._sparse and isinstance(operation, Attention) and (steps := self._sparse.steps(operation)):
            return steps
        accepted = self._accepted(node, operation)
        return self._launcher.steps(accepted) if accepted else []

    def _accepted(self, node: Tensor, operation: Operation) -> Operation | None:
        if not isinstance(operation, Product):
            return operation if self._approves(operation) else None
        own = patterns.has_kernel(node.source(0)) and self._approves(operation)
        if not (operation.ids and self._weights and node.src[0] in self._weights.tables):
            return operation if own else None
        # Only our loops can find the experts in the store, so those run even where the arithmetic must be ggml's.
        tables, (layer, _), gate = self._weights.tables, self._weights.tables[node.src[0]], operation.gate

        def stored(matrices: Matrices) -> Matrices:
            assert isinstance(matrices.weights, Tensor)
            return matrices._replace(table=tables[matrices.weights.address][1])

        # By the routing too, since a looped model passes through a layer more than once.
        first, self._routing = self._routing != (layer, node.src[2]), (layer, node.src[2])
        self._tokens[layer] = operation.ids.ne[1]
        if own:
            self.own_layers.add(layer)
        return operation._replace(
            matrices=stored(operation.matrices),
            gate=gate and gate._replace(matrices=stored(gate.matrices)),
            supplier=self._weights.supply.supplier(layer, first),
            dot=None if own else _ggml_dot(node.source(0).type, node.source(0).ne[0]),
        )


@cache
def _ggml_dot(weight_type: int, columns: int) -> Dot:
    traits = function("ggml_get_type_traits_cpu", ctypes.POINTER(abi.TypeTraits), c_int)
    weights = traits(weight_type).contents
    encoded_bytes = function("ggml_row_size", c_size_t, c_int, c_int64)(weights.vec_dot_type, columns)
    return Dot(traits(weights.vec_dot_type).contents.from_float, weights.vec_dot, encoded_bytes)
