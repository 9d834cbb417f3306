"""Recognises the runs of nodes that our kernels compute.

A run is always consecutive, so no other node sees memory in a state that ggml's allocator did not foresee.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from experts.ggml.abi import DESCENDING, FLAG_OUTPUT, GLU_OPS, Graph, Tensor
from experts.kernels import jobs
from experts.kernels.jobs import Activation
from experts.kernels.operations import Attention, Gate, Matrices, Norm, Operation, Product, Sort

_PRODUCT_OPS = ("MUL_MAT", "MUL_MAT_ID")
FIRST_OPS = (*_PRODUCT_OPS, "FLASH_ATTN_EXT", "RMS_NORM", "ARGSORT")
# Our sort takes time by the square of this.
_LONGEST_SORT = 1024
_WEIGHT_TYPES = frozenset(jobs.QUANTISED_TYPES + jobs.FLOAT_TYPES)
# A count of values that fills whole vectors and tiles on every instruction set.
_WHOLE_VECTORS = 32


class Match(NamedTuple):
    product: Product
    # The node whose value the product is, and the index of the node after the run.
    result: Tensor
    end: int


def _floats(tensor: Tensor) -> bool:
    return tensor.type_name == "F32" and tensor.nb[0] == 4


def _packed(tensor: Tensor) -> bool:
    ne, nb = tensor.ne, tensor.nb
    return _floats(tensor) and nb[1] == 4 * ne[0] and nb[2] == nb[1] * ne[1]


def _whole_rows(tensor: Tensor) -> bool:
    return _floats(tensor) and tensor.ne[0] % 16 == 0 and tensor.ne[3] == 1


def _as_one_batch(inputs: Tensor) -> Tensor:
    """Recurrent layers keep each sequence's tokens apart. Left to ggml, several would round otherwise than one."""
    ne, nb = inputs.ne, inputs.nb
    if ne[2] == ne[3] == 1 or not _packed(inputs) or nb[3] != nb[2] * ne[2]:
        return inputs
    joined = Tensor.from_buffer_copy(inputs)
    joined.ne[1:] = ne[1] * ne[2] * ne[3], 1, 1
    return joined


def has_kernel(weights: Tensor) -> bool:
    return weights.type_name in _WEIGHT_TYPES and weights.ne[0] % _WHOLE_VECTORS == 0


class Matcher:
    def __init__(self, graph: Graph, nodes: Sequence[Tensor]) -> None:
        self._graph, self._nodes = graph, nodes

    def longest(self, index: int) -> tuple[Operation | None, int]:
        """What the longest run from this node computes, and the index of the node after it."""
        node = self._nodes[index]
        if node.op_name == "FLASH_ATTN_EXT":
            return attention(node), index + 1
        if node.op_name == "ARGSORT":
            return _sort(node), index + 1
        if node.op_name == "RMS_NORM":
            return self._norm(node, self._node(index + 1, "MUL")), index + 2
        match = self._linear(index)
        match = match and (self._gated(match) or self._mixed(match) or match)
        return (match.product, match.end) if match else (None, index)

    def _norm(self, node: Tensor, scaled: Tensor | None) -> Norm | None:
        if not (scaled and scaled.src[0] == node.address and self._private(node)):
            return None
        inputs, weights = _as_one_batch(node.source(0)), scaled.source(1)
        fits = _whole_rows(inputs) and _packed(scaled) and _floats(weights) and weights.ne[:] == [inputs.ne[0], 1, 1, 1]
        return Norm(inputs, scaled.data, weights, node.float_parameter(0)) if fits else None

    def _node(self, index: int, op: str) -> Tensor | None:
        return self._nodes[index] if index < len(self._nodes) and self._nodes[index].op_name == op else None

    def _private(self, tensor: Tensor, uses: int = 1) -> bool:
        """Whether it need never be stored, given that the run holds this many of its readers."""
        return not tensor.flags & FLAG_OUTPUT and self._graph.uses(tensor) == uses

    def _linear(self, index: int) -> Match | None:
        if index >= len(self._nodes) or (node := self._nodes[index]).op_name not in _PRODUCT_OPS:
            return None
        weights, inputs, ids = node.source(0), node.source(1), node.optional_source(2)
        if ids:
            fits = ids.nb[0] == 4 and inputs.ne[1] in (1, ids.ne[0])
        else:
            inputs = _as_one_batch(inputs)
            # A hint means that the weights stand for a transform, which ggml computes without them.
            fits = weights.ne[2] == weights.ne[3] == inputs.ne[2] == inputs.ne[3] == 1 and not node.op_params[1]
        if not (fits and weights.nb[0] <= weights.nb[1] and _floats(inputs) and _packed(node)):
            return None
        rows, biased = weights.ne[1], self._node(index + 1, "ADD_ID")
        if biased and biased.src[0] == node.address and biased.src[2] == node.src[2] and self._private(node):
            bias = biased.source(1)
            if _floats(bias) and _packed(biased) and rows % _WHOLE_VECTORS == 0:
                return Match(Product(Matrices(weights, rows, bias), inputs, biased.data, ids), biased, index + 2)
        return Match(Product(Matrices(weights, rows), inputs, node.data, ids), node, index + 1)

    def _gated(self, first: Match) -> Match | None:
        second = self._linear(first.end)
        end = second.end if second else first.end
        glu = self._node(end, "GLU")
        if not (glu and _packed(glu)):
            return None
        halves = self._separate_halves(first, second, glu) if second else self._merged_halves(first, glu)
        gate = halves and _gate(glu, halves[0])
        if not (halves and gate):
            return None
        return Match(first.product._replace(matrices=halves[1], gate=gate, out=glu.data), glu, end + 1)

    def _separate_halves(self, first: Match, second: Match, glu: Tensor) -> tuple[Matrices, Matrices] | None:
        gate, up = (first, second) if glu.src[0] == first.result.address else (second, first)
        if glu.src[:2] != [gate.result.address, up.result.address] or _form(gate.product) != _form(up.product):
            return None
        both_private = self._private(gate.result) and self._private(up.result)
        return (gate.product.matrices, up.product.matrices) if both_private else None

    def _merged_halves(self, merged: Match, glu: Tensor) -> tuple[Matrices, Matrices] | None:
        result, rows = merged.result, glu.ne[0]
        if rows % _WHOLE_VECTORS or result.ne[0] != 2 * rows or result.ne[1:] != glu.ne[1:]:
            return None
        if glu.src[1]:
            views = glu.source(0), glu.source(1)
            fits = self._private(result, 2) and all(
                self._is_view(view, result, 4 * rows * i) and view.nb[:3] == result.nb[:3]
                for i, view in enumerate(views)
            )
        else:
            fits = glu.src[0] == result.address and not glu.op_params[1] and self._private(result)
        gate = merged.product.matrices._replace(rows=rows)
        return (gate, gate._replace(first_row=rows)) if fits else None

    def _is_view(self, view: Tensor, of: Tensor, offset: int) -> bool:
        return (
            view.op_name == "VIEW"
            and view.src[0] == of.address
            and view.data == of.data + offset
            and self._private(view)
        )

    def _mixed(self, down: Match) -> Match | None:
        """The product times the router's shares, then a chain of additions over the slots."""
        weighted, (rows, slots, tokens, _) = self._node(down.end, "MUL"), down.result.ne
        if not (down.product.ids and slots > 1 and weighted and weighted.src[0] == down.result.address):
            return None
        shares = weighted.source(1)
        if not (_floats(shares) and shares.ne[:] == [1, slots, tokens, 1] and shares.nb[1] == 4):
            return None
        if not (self._private(down.result) and self._private(weighted, slots)):
            return None

        def is_slot(view: Tensor, slot: int) -> bool:
            shaped = view.ne[:3] == [rows, tokens, 1] and view.nb[1] == weighted.nb[2]
            return shaped and self._is_view(view, weighted, slot * weighted.nb[1])

        total = weighted
        for slot in range(1, slots):
            addition = self._node(down.end + slot, "ADD")
            if not (addition and is_slot(addition.source(1), slot)):
                return None
            if not (
                is_slot(addition.source(0), 0)
                if slot == 1
                else addition.src[0] == total.address and self._private(total)
            ):
                return None
            total = addition
        return (
            Match(down.product._replace(shares=shares, out=total.data), total, down.end + slots)
            if _packed(total)
            else None
        )


def _form(product: Product) -> object:
    """What a gate and an up product must have in common to be one job."""
    weights, bias = product.matrices.weights, product.matrices.bias
    operands = [(array.data, array.ne[:], array.nb[:]) for array in (product.inputs, product.ids) if array]
    return weights.type_name, weights.ne[:], weights.nb[:], bias and bias.nb[1], operands


def _gate(glu: Tensor, matrices: Matrices) -> Gate | None:
    alpha, limit = glu.float_parameter(2), glu.float_parameter(3)
    form = {
        "SWIGLU": (Activation.SWISH, 1.0, math.inf, 0.0),
        "SWIGLU_CLAMP": (Activation.SWISH, 1.0, limit, 0.0),
        "SWIGLU_OAI": (Activation.SWISH, alpha, limit, 1.0),
        "GEGLU": (Activation.GELU, 1.0, math.inf, 0.0),
        "REGLU": (Activation.RELU, 1.0, math.inf, 0.0),
    }.get(GLU_OPS[glu.op_params[0]])
    return form and Gate(matrices, *form)


def _sort(node: Tensor) -> Sort | None:
    inputs = node.source(0)
    fits = _whole_rows(inputs) and inputs.ne[0] <= _LONGEST_SORT and node.op_params[0] == DESCENDING
    return Sort(inputs, node.data) if fits else None


def attention(node: Tensor) -> Attention | None:
    queries, keys, values = (node.source(i) for i in range(3))
    mask, sinks, cells = (node.optional_source(i) for i in range(3, 6))
    scale, position_bias, softcap = (node.float_parameter(i) for i in range(3))
    if not mask or position_bias or mask.type_name != "F16" or mask.ne[2] != 1 or mask.ne[3] != queries.ne[3]:
        return None
    caches_fit = keys.ne[2] == values.ne[2] and all(
        cache.type_name in jobs.CACHE_TYPES and cache.ne[0] % 16 == 0 and cache.ne[3] == 1 for cache in (keys, values)
    )
    if not (caches_fit and _floats(queries) and _packed(node) and mask.ne[0] % jobs.PREFILL_KEYS == 0):
        return None
    return Attention(queries, keys, values, mask, node.data, scale, softcap, sinks, cells)
