"""The sizes that a plan needs of a model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Attention:
    """The layers that look equally far back, summed. Each figure is for one token of context."""

    kv_values: int
    # What one new token spends on it.
    products: int
    # None is the whole context.
    window: int | None = None
    # What each token of a batch holds for it while it is computed: a mask, and in some families scores.
    score_bytes: int = 2
    # Most families keep all requests in one cache. Others have a whole one for each.
    cache_per_request: bool = False


@dataclass(frozen=True)
class Layer:
    """One layer's part of the figures of a Shape."""

    trunk_bytes: int
    expert_bytes: int
    # All of them, and the part that is the routed experts'.
    products: int
    expert_products: int
    attention: tuple[Attention, ...]
    state_bytes: int
    # The part of the trunk that is the routed experts' biases.
    bias_bytes: int = 0


@dataclass(frozen=True)
class Shape:
    """A model's sizes. A product is one multiplication and its addition."""

    architecture: str
    layers: int
    trained_context: int
    vocabulary: int
    # All but the routed experts and what stays in the file. Every token reads it, but for an untied embedding.
    trunk_bytes: int
    embedding_bytes: int
    # What stays in the file: a look-up table of which a token reads a few rows, and unused draft layers.
    table_bytes: int
    # All the routed experts of each layer that has any. Empty for a dense model.
    layer_expert_bytes: tuple[int, ...]
    # The expert cache, with the padding of its slots: for the largest layer alone, and for all layers.
    least_cache_bytes: int
    whole_cache_bytes: int
    # In one layer: how many there are, and how many a token uses.
    experts: int
    experts_used: int
    # For one token of a prompt, attention apart.
    products: int
    attention: tuple[Attention, ...]
    # What recurrent layers keep for one request, whatever its length.
    state_bytes: int
    # What each token of a batch needs while it is computed, attention's scores apart.
    work_bytes_per_token: int
    # What one layer hands to the next, for each token.
    stream_bytes: int
    by_layer: tuple[Layer, ...]
    # The layers that draft tokens, as one. They count among the table's bytes.
    head: Layer | None = None

    @property
    def expert_bytes(self) -> int:
        return sum(self.layer_expert_bytes)

    @property
    def used_expert_bytes(self) -> int:
        """By one token."""
        return self.expert_bytes * self.experts_used // self.experts if self.experts else 0
