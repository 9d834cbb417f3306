"""Names the options that a running engine does not follow, and why. Pure."""

from edgeserve.engine.records import ModelFacts
from edgeserve.placement.records import Wishes


def unmet_wishes(wishes: Wishes, is_named_by_up: bool, facts: ModelFacts, peer: str | None) -> list[str]:
    """`wishes` are the user's. `peer` is the one that runs the engine, if any."""
    lacks_drafter = is_named_by_up and wishes.speculation.model_path and not facts.has_draft_model
    causes = {
        "--draft-model": lacks_drafter and "this model cannot take a wrong draft back",
        "--kv-codec": wishes.kv_codec and not facts.kv_codec and "this model's cache cannot be cut into pages",
        "--attention": wishes.sparse and not facts.sparse_layers and "no attention runs on this node's own kernels",
        "--parallel": 0 < facts.parallel < wishes.parallel and "this model runs one request at a time",
    }
    elsewhere = peer and f"{peer} runs the model, with its own settings"
    return [f"{option} is not followed, since {elsewhere or cause}." for option, cause in causes.items() if cause]
