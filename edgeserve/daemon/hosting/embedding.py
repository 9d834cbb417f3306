"""An embedding model in memory. It has no cache to grow or shrink, so its plan is only a length and a size."""

from dataclasses import dataclass

from edgeserve.daemon.hosting.tenant import Tenant
from edgeserve.engine.embedding.embedder import Embedder
from edgeserve.engine.embedding.records import BATCH_INPUTS
from edgeserve.engine.records import EngineOptions
from edgeserve.engine.threads import default_threads
from edgeserve.errors import UserError
from edgeserve.models import store
from edgeserve.models.gguf_files import POOLINGS, check_whole
from edgeserve.models.library import LocalModel
from edgeserve.placement.costs import footprint
from edgeserve.placement.memory.budget import Claim
from edgeserve.placement.records import Wishes
from edgeserve.placement.shape.keys import Keys
from edgeserve.placement.shape.reading import shape_of
from edgeserve.placement.shape.records import Shape
from edgeserve.sizes import describe_bytes

# The first is OpenAI's limit, which clients keep to. With too little memory it is halved, down to the last.
INPUT_LIMITS = (8192, 4096, 2048, 1024, 512)
# Python and llama.cpp, without our kernels.
PROCESS_BYTES = 100 * 10**6
# For each pair of a batch's tokens: llama.cpp's mask, and its copy in half precision.
MASK_BYTES = 6


@dataclass(frozen=True)
class EmbeddingPlan:
    context_tokens: int
    # With an input of that length.
    floor_bytes: int


@dataclass(frozen=True)
class EmbeddingSurvey:
    model: LocalModel
    shape: Shape
    has_kv_cache: bool
    threads: int

    def plan(self, memory_bytes: int) -> EmbeddingPlan:
        for limit in INPUT_LIMITS:
            tokens = min(limit, self.shape.trained_context)
            if (needed := self._needed_bytes(tokens)) <= memory_bytes:
                return EmbeddingPlan(tokens, needed)
        lacking = describe_bytes(needed - memory_bytes, round_up=True)
        raise UserError(f"This model does not fit in memory by {lacking}: free some, or raise --memory.")

    def _needed_bytes(self, tokens: int) -> int:
        shape = self.shape
        fixed = PROCESS_BYTES + footprint.TOKENISER_BYTES * shape.vocabulary + shape.trunk_bytes + shape.expert_bytes
        cache = footprint.kv_bytes(shape, Wishes(parallel=BATCH_INPUTS), tokens) if self.has_kv_cache else 0
        return fixed + cache + tokens * (shape.work_bytes_per_token + tokens * MASK_BYTES)


@store.explained()
def survey_embedding(model: LocalModel, threads: int | None) -> EmbeddingSurvey:
    header = check_whole(model.path).header
    keys = Keys(header)
    if keys.get("pooling_type") not in POOLINGS:
        raise UserError(
            "It is a reranker, or its file does not say how to pool its tokens into one vector: "
            "use a GGUF file that was converted from a sentence-transformers folder."
        )
    is_encoder = "bert" in keys.architecture or "embedding" in keys.architecture
    return EmbeddingSurvey(model, shape_of(header), not is_encoder, threads or default_threads())


class EmbeddingTenant(Tenant):
    plan: EmbeddingPlan
    engine: Embedder | None

    def __init__(self, survey: EmbeddingSurvey, memory_bytes: int) -> None:
        super().__init__(survey.model)
        self._survey = survey
        self.replan(memory_bytes)

    def replan(self, memory_bytes: int) -> None:
        self.plan = self._survey.plan(memory_bytes)

    def claim(self) -> Claim:
        """It never gives memory back, and takes more only for a longer input than before."""
        resident = self.resident_bytes()
        most = max(resident, self.plan.floor_bytes)
        return Claim(resident, most, most, resident, self.unused_seconds)

    async def load(self) -> None:
        options = EngineOptions(self.model.path, self.plan.context_tokens, self._survey.threads)
        self.engine = await Embedder.start(options)
        self.ready = True
