"""What an engine is started with, what a request asks of it, and what it answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from edgeserve.engine.gpu_records import BATCH_TOKENS as BATCH_TOKENS
from edgeserve.engine.gpu_records import GpuPlan
from experts.store.files import ModelFiles

# Pages on their way to or from the disk may take this much, or as much as one page needs.
PAGE_TRANSIT_BYTES = 64 << 20
# llama.cpp takes 16 devices. This node is three of them, and one more for each gap between the workers' layers.
MOST_REMOTES = 13
# What a worker needs beside its weights, its KV cache and llama.cpp's working memory.
WORKER_BYTES = 256 << 20
# With the token before it, a draft is the largest batch that our kernels round as they do single tokens.
LONGEST_DRAFT = 15
# What a draft head or a draft model sees of a text, and how much of that it takes in at once.
DRAFTER_CONTEXT_TOKENS, DRAFTER_BATCH_TOKENS = 2048, 256
MOST_LENGTH_PENALTY = 10
MARK = "\0"
KvType = Literal["f16", "q8_0"]

# Token ids stand for themselves. Text is tokenised on its own, and never yields a control token.
Prompt = Sequence[str | int]


@dataclass(frozen=True)
class MemoryLimit:
    """On the resident memory of one engine process. None is no limit."""

    # The expert cache grows and shrinks to meet this, but never below the experts of one layer.
    target_bytes: int | None = None
    # A request that cannot be computed within this fails.
    bound_bytes: int | None = None


@dataclass(frozen=True)
class Reading:
    """How experts are read from the disk: in pieces of this size, this many at a time."""

    piece_bytes: int = 1 << 20
    depth: int = 4


@dataclass(frozen=True)
class PromptCost:
    """Of one token of a prompt, and what each token before it adds."""

    seconds: float = 2e-3
    seconds_per_position: float = 5e-7


@dataclass(frozen=True)
class Remote:
    """Layers that a worker on another node computes: whole and with their KV, or only their routed experts."""

    # Where ggml RPC reaches it, as "127.0.0.1:PORT". An engine connects once, and dies if that connection breaks.
    endpoint: str
    layers: range
    experts_only: bool = False
    # For messages.
    node: str = "a peer"
    # Among the worker's devices: its CPU, then its GPUs.
    device: int = 0


@dataclass(frozen=True)
class Speculation:
    # The longest draft. A recurrent model keeps a copy of its state for each of its tokens.
    tokens: int = 0
    # Beside the text itself, drafts come from this model, or else from the served model's head.
    model_path: Path | None = None
    head: bool = False
    # What that takes of the engine's RAM.
    drafter_bytes: int = 0


@dataclass(frozen=True)
class EngineOptions:
    model_path: Path
    context_tokens: int | None = None
    threads: int | None = None
    kv_type: KvType = "f16"
    parallel: int = 8
    own_kernels: bool = True
    memory: MemoryLimit = MemoryLimit()
    reading: Reading = Reading()
    prompt_cost: PromptCost = PromptCost()
    # The quota for KV pages on disk. With 0 none are written or read.
    cache_bytes: int = 0
    # No two may share a layer. All else stays here, the embedding and the output head too.
    remotes: tuple[Remote, ...] = ()
    speculation: Speculation = Speculation()
    gpu: GpuPlan = GpuPlan()
    kv_codec: bool = False
    sparse: bool = False
    # Whether sparse layers may keep part of their KV on disk.
    spills_kv: bool = False


@dataclass(frozen=True)
class ModelFacts:
    """What the engine knows once the model is loaded."""

    architecture: str
    context_tokens: int
    threads: int
    vocabulary_size: int
    chat_template: str | None
    bos_text: str
    eos_text: str
    # Set when the model wants this token at the start of every prompt.
    leading_token: int | None
    control_tokens: Mapping[str, int]
    # Added tokens such as <think>, which llama.cpp matches even in plain text.
    added_tokens: Mapping[str, int]
    files: ModelFiles = ModelFiles()
    # 0 for a model whose sequences cannot share their cells for long.
    most_beams: int = 0
    # Whether its pages are lossy.
    kv_codec: bool = False
    # How many layers have sparse attention.
    sparse_layers: int = 0
    # RAM that a GPU holds for the engine, and that the system does not count as the process's.
    unlisted_bytes: int = 0
    # How long a text may become under sliding attention. 0 for a model whose sequences cannot give up tokens.
    sliding_tokens: int = 0
    kv_type: KvType = "f16"
    # How many requests it runs at once.
    parallel: int = 0
    has_draft_model: bool = False


@dataclass(frozen=True)
class Sampling:
    """The defaults leave the model's distribution as it is."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repeat_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    ignore_eos: bool = False


@dataclass(frozen=True)
class Constraint:
    """What the generated tokens must fit."""

    # In llguidance's notation, over the answer's text.
    grammar: str
    # The grammar sees each of these tokens as MARK and then its text, which no other tokens can spell.
    markers: frozenset[int] = frozenset()
    # The start of the text, which is already in the prompt.
    begun: str = ""


@dataclass(frozen=True)
class Beams:
    """A search for the likeliest answers, in place of drawing tokens."""

    width: int
    length_penalty: float = 1.0


@dataclass(frozen=True)
class Output:
    """What a request wants of its tokens, apart from how they are drawn."""

    constraint: Constraint | None = None
    # With a number, each token comes with its log probability and those of this many likeliest tokens.
    top_logprobs: int | None = None
    # The control tokens whose text is wanted as their piece.
    spelled: frozenset[int] = frozenset()
    # What the engine's reports call the request.
    label: str = field(default="", compare=False)
    beams: Beams | None = None
    # For sliding attention. It goes with each request, so that a peer gives what the node that asks has been set to.
    window: int | None = None


@dataclass(frozen=True)
class Logprob:
    """In the model's own distribution: before any bias, penalty, temperature or constraint."""

    piece: bytes
    logprob: float
    likeliest: tuple["Logprob", ...] = ()


@dataclass(frozen=True)
class Cached:
    """Comes first: how many of the prompt's tokens did not have to be computed."""

    tokens: int


@dataclass(frozen=True)
class Token:
    """A generated token. Its bytes may end inside a UTF-8 character; a control token has none unless it is spelled.

    A token that ends the answer is never sent.
    """

    id: int
    piece: bytes
    logprob: Logprob | None = None


@dataclass(frozen=True)
class Beam:
    tokens: tuple[Token, ...]
    reason: Literal["stop", "length"]


@dataclass(frozen=True)
class Finish:
    reason: Literal["stop", "length"]
    # All that a beam search gives, the best first. So one that is cut off simply starts again.
    beams: tuple[Beam, ...] = ()
