"""One verification, from its inputs to its report."""

import math
import os
import shlex
import subprocess
import sys
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import requires
from importlib.util import find_spec
from pathlib import Path

import psutil
from rich.filesize import decimal

from edgeserve import progress
from edgeserve.engine import isolated
from edgeserve.engine.records import EngineOptions
from edgeserve.errors import UserError
from edgeserve.models import catalog, library, specs, store
from edgeserve.models.convert.checkpoint import read_json, read_tensors
from edgeserve.models.convert.scratch import scratch_folder
from edgeserve.models.verify import candidate, reference
from edgeserve.models.verify.passages import PASSAGE_TOKENS
from edgeserve.models.verify.statistics import BOUND, Comparison, compare
from edgeserve.settings import Settings
from edgeserve.sizes import size_of

MIN_TOKENS, MAX_TOKENS = 64, 2**16
# Prompts and generated tokens take different kernels. The number is of tokens in a batch.
MODES = {"prompt": PASSAGE_TOKENS, "decode": 1}
# Even two-bit quantisations agree with their original far more often than this.
MIN_AGREEMENT = 0.3
# torch itself, and one passage's activations and logits.
_REFERENCE_OVERHEAD_BYTES = 1_500_000_000


@dataclass(frozen=True)
class Report:
    model: str
    reference: str
    tokens: int
    texts: int
    texts_tokenised_alike: int
    experts_on_own_kernels: bool
    modes: dict[str, Comparison]

    @property
    def failure(self) -> str | None:
        if max(mode.llama_cpp.top1_agreement for mode in self.modes.values()) < MIN_AGREEMENT:
            return "Even plain llama.cpp is far from the reference: give --reference this model's own checkpoint."
        if worse := [name for name, mode in self.modes.items() if mode.verdict == "worse"]:
            return (
                f"edgeserve's KL is clearly more than {BOUND} times llama.cpp's in {' and '.join(worse)}: "
                "please report this, with the output of --json."
            )
        return None


@store.explained()
def verify(spec: str, reference_spec: str | None, text_file: Path | None, tokens: int, settings: Settings) -> Report:
    check_count(tokens)
    if not all(map(find_spec, ("torch", "transformers"))):
        raise UserError(f"verify needs torch and transformers: run `{_install_command()}`.")
    text = read_text(text_file, tokens) if text_file else None
    # A model that is here but damaged should be refused before its checkpoint is downloaded.
    library.find(spec)
    folder = _checkpoint(spec, reference_spec)
    model = library.obtain(spec)

    with progress.step("Tokenising"):
        sample, vocabulary_size = isolated.call(reference.choose_passages, folder, text, tokens)
        if sample.tokens < MIN_TOKENS:
            raise UserError(f"{text_file} has only {sample.tokens} tokens: give a text of {MIN_TOKENS} or more.")
        alike = isolated.call(candidate.count_same_tokens, model.path, sample.tokenised, vocabulary_size)

    context_tokens = max(len(passage.tokens) for passage in sample.passages)
    options = EngineOptions(model.path, context_tokens, settings.threads, settings.kv_type, parallel=1)
    modes, own_kernels_ran = {}, True
    logit_bytes = 4 * sample.tokens * vocabulary_size
    with scratch_folder("verification", logit_bytes) as scratch:
        expected = scratch / "logits"
        store.say(f"Running the reference on {sample.tokens} tokens.")
        with progress.step("Computing its logits", logit_bytes, partial(size_of, expected)):
            isolated.call(reference.write_logits, folder, sample.passages, settings.threads, expected)
        for mode, batch_tokens in MODES.items():
            work = sample.passages, batch_tokens, expected
            store.say(f"Running edgeserve and llama.cpp: {mode}.")
            with progress.step("edgeserve", may_compile=True):
                ours, ran = isolated.call(candidate.score, options, *work)
            with progress.step("llama.cpp"):
                plain, _ = isolated.call(candidate.score, replace(options, own_kernels=False), *work)
            modes[mode], own_kernels_ran = compare(ours, plain), own_kernels_ran and ran
    return Report(model.spec, str(folder), sample.tokens, len(sample.tokenised), alike, own_kernels_ran, modes)


def check_count(tokens: int) -> None:
    if not MIN_TOKENS <= tokens <= MAX_TOKENS:
        raise UserError(f"--tokens is {tokens}: give a number from {MIN_TOKENS} to {MAX_TOKENS}.")


def read_text(path: Path, tokens: int) -> str:
    try:
        with path.expanduser().open(encoding="utf-8-sig") as file:
            # No text averages this many characters a token, and the file may be huge.
            return file.read(64 * tokens)
    except UnicodeError:
        raise UserError(f"{path} is not UTF-8 text: save it as UTF-8.") from None


def _install_command() -> str:
    """For this very environment, whether an installer made it or a checkout."""
    extra = [line.partition(";")[0] for line in requires("edgeserve") or () if "'verify'" in line]
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return join([sys.executable, "-m", "pip", "install", *extra])


def _checkpoint(spec: str, reference_spec: str | None) -> Path:
    wanted = specs.parse(reference_spec or spec)
    if isinstance(wanted, specs.Repository):
        # The catalog's figure spares a download that would be of no use.
        if entry := catalog.entry_for(wanted.id):
            _require_memory(int(entry.total_billions * 1e9))
    elif not reference_spec and not (wanted.path / "config.json").exists():
        raise UserError(f"{wanted.path} does not say where it came from: name its checkpoint with --reference.")
    folder = library.checkpoint(reference_spec or spec)
    if read_json(folder / "config.json").get("quantization_config"):
        raise UserError(f"The checkpoint in {folder} is itself quantised: give --reference an unquantised one.")
    _require_memory(sum(math.prod(tensor.shape) for tensor in read_tensors(folder).values()))
    return folder


def _require_memory(parameters: int) -> None:
    needed, available = 4 * parameters + _REFERENCE_OVERHEAD_BYTES, psutil.virtual_memory().available
    if needed > available:
        raise UserError(
            f"The float32 reference needs {decimal(needed)} of memory and {decimal(available)} is available: "
            "use a machine with more, or verify a smaller model of the same family."
        )
