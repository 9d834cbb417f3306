"""How much of speculation a model can use, and its node can afford."""

from dataclasses import replace

from edgeserve.engine.records import BATCH_TOKENS, DRAFTER_BATCH_TOKENS, DRAFTER_CONTEXT_TOKENS, Speculation
from edgeserve.errors import UserError
from edgeserve.placement.costs.footprint import TOKENISER_BYTES, buffer_bytes, kv_bytes
from edgeserve.placement.nodes import Node
from edgeserve.placement.records import Wishes
from edgeserve.placement.shape.reading import read_shape
from edgeserve.placement.shape.records import Shape

# The families with recurrent state that llama.cpp can roll back (llm_arch_supports_rs_rollback).
ROLLING_BACK = frozenset(
    """bailingmoe3 clover_moe deepseek4 deepseek41 glm5-next inkling2 inkling2_loop kimi-k3 kimi-k31 lfm2 lfm2moe lfm3
    nemotron_h nemotron_h_moe qwen35 qwen35moe qwen4exp""".split()  # noqa: SIM905
)
# Those whose heads the tests run. On a head that it cannot run, llama.cpp aborts.
WITH_HEADS = frozenset({"deepseek2", "glm4moe", "nemotron_h_moe", "qwen35moe", "step35"})
# Each batch of a prompt writes all copies of the state, too.
_DRAFTS_WITH_STATE = (7, 3, 1)
# What drafts may take: this share of the memory, or this share of what the weights leave; and of a GPU's.
_SHARE, _SPARE_SHARE, _GPU_SHARE = 1 / 16, 1 / 4, 1 / 8


def with_affordable_drafts(shape: Shape, wishes: Wishes, node: Node) -> Wishes:
    """It reads the draft model's header, if one is wanted."""
    draft_model = read_shape(path) if (path := wishes.speculation.model_path) else None
    if draft_model and not draft_model.by_layer[0].trunk_bytes:
        raise UserError(f"{path} is only a draft head: give --draft-model a whole model.")
    return replace(wishes, speculation=affordable(shape, wishes, node, draft_model))


def affordable(shape: Shape, wishes: Wishes, node: Node, draft_model: Shape | None) -> Speculation:
    """A head before long drafts. A draft model was asked for, so it is taken whatever it costs."""
    wanted = wishes.speculation
    if not wanted.tokens or (shape.state_bytes and shape.architecture not in ROLLING_BACK):
        return Speculation()
    drafters = [Speculation()]
    if draft_model:
        drafters = [Speculation(model_path=wanted.model_path, drafter_bytes=_draft_model_bytes(draft_model))]
    elif wanted.head and shape.head and shape.architecture in WITH_HEADS and not node.gpus:
        drafters.insert(0, Speculation(head=True, drafter_bytes=_head_bytes(shape)))
    lengths = _DRAFTS_WITH_STATE if shape.state_bytes else (wanted.tokens,)
    choices = [replace(drafter, tokens=tokens) for drafter in drafters for tokens in lengths]
    memory = node.cpu.memory_bytes
    room = max(memory * _SHARE, (memory - shape.trunk_bytes - shape.expert_bytes) * _SPARE_SHARE)
    if on_gpus := sum(gpu.memory_bytes for gpu in node.gpus if not gpu.unified):
        room = min(room, on_gpus * _GPU_SHARE)
    for choice in choices:
        if choice.drafter_bytes + choice.tokens * shape.state_bytes * wishes.sequences <= room:
            return choice
    return choices[-1] if draft_model else Speculation()


def _head_bytes(shape: Shape) -> int:
    """With the model's state after each token of a batch, which is computed in one buffer and copied to another."""
    assert shape.head
    head = replace(shape, attention=shape.head.attention, state_bytes=0)
    states = (2 * BATCH_TOKENS + DRAFTER_BATCH_TOKENS) * shape.stream_bytes
    return shape.head.trunk_bytes + states + _working_bytes(head)


def _draft_model_bytes(shape: Shape) -> int:
    weights = shape.trunk_bytes + shape.whole_cache_bytes + shape.state_bytes
    return weights + TOKENISER_BYTES * shape.vocabulary + _working_bytes(shape)


def _working_bytes(shape: Shape) -> int:
    alone = Wishes(parallel=1)
    return kv_bytes(shape, alone, DRAFTER_CONTEXT_TOKENS) + buffer_bytes(shape, alone, DRAFTER_BATCH_TOKENS)
