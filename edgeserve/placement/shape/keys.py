"""The numbers in a GGUF header that describe the model."""

from edgeserve.errors import UserError
from edgeserve.gguf_header import Header, Value

MAX_LAYERS = 4096


class Keys:
    """Names leave out the architecture. A key that is absent or is no count reads as 0."""

    def __init__(self, header: Header) -> None:
        self._metadata = header.metadata
        self.architecture = str(header.metadata.get("general.architecture", ""))
        for name in ("block_count", "context_length", "embedding_length"):
            if not self.count(name) or self.count("block_count") > MAX_LAYERS:
                raise UserError(
                    f"This file describes no language model (it has no usable {self.architecture:.40}.{name}): "
                    "`edgeserve models` lists models that work."
                )
        # The layers after these only draft tokens.
        self.layers = max(1, self.count("block_count") - self.count("nextn_predict_layers"))

    def get(self, name: str) -> Value | None:
        return self._metadata.get(f"{self.architecture}.{name}")

    def count(self, name: str, layer: int | None = None) -> int:
        """Many keys hold either one value or one for each layer. With no layer given, the largest counts."""
        value = self.get(name)
        if isinstance(value, tuple):
            value = max(value if layer is None else value[layer : layer + 1], default=0)
        return int(value) if isinstance(value, int) and value > 0 else 0
