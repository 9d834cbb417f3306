"""The GGUF model's side of the comparison. Each function runs in a child, which alone may import llama.cpp."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from edgeserve.engine.logprobs import kl_divergence
from edgeserve.engine.records import EngineOptions
from edgeserve.errors import UserError
from edgeserve.models.verify.passages import Passage
from edgeserve.models.verify.statistics import Scores


def count_same_tokens(path: Path, tokenised: Mapping[str, list[int]], vocabulary_size: int) -> int:
    """How many of the texts the model tokenises as the reference does."""
    from edgeserve.engine.llama import Model

    with Model(path, vocabulary_only=True) as model:
        if model.vocabulary_size != vocabulary_size:
            raise UserError(
                f"The model has {model.vocabulary_size} tokens and the reference {vocabulary_size}: "
                "give --reference the checkpoint that the model was made from."
            )
        return sum(model.tokenise([text]) == tokens for text, tokens in tokenised.items())


def score(options: EngineOptions, passages: list[Passage], batch_tokens: int, reference: Path) -> tuple[Scores, bool]:
    """The scores against the reference's logits, and whether our kernels computed any experts."""
    from edgeserve.engine.llama import Context, Model

    kl, agrees = [], []
    with Model(options.model_path) as model, Context(model, options) as context, reference.open("rb") as file:
        for passage in passages:
            for logits in context.logits(passage.tokens, batch_tokens)[list(passage.scored)]:
                if not np.isfinite(logits).all():
                    engine = "edgeserve's kernels" if options.own_kernels else "plain llama.cpp"
                    raise UserError(f"The logits from {engine} are not finite: try another file of this model.")
                expected = np.frombuffer(file.read(logits.nbytes), np.float32)
                kl.append(kl_divergence(expected, logits))
                agrees.append(expected.argmax() == logits.argmax())
        return Scores(np.array(kl), np.array(agrees)), bool(context.kernel_report().own_layers)
