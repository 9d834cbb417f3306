"""The one wrapper around llama.cpp. It may abort its process, so the daemon never imports it."""

from edgeserve.engine.llama.context import Context, Run
from edgeserve.engine.llama.model import QUANTISATIONS, Model, quantise

__all__ = ["QUANTISATIONS", "Context", "Model", "Run", "quantise"]
