"""Fuzzes one of our parsers with atheris, which the extra `fuzz` installs.

    python -m benchmarks.fuzz calls|pages|pool|gguf [LIBFUZZER'S FLAGS] [FILE...]

It runs for a minute, unless -max_total_time says otherwise. An input that fails, or takes over 5 s or 1 GB, is saved in
the working folder. Given such files, it runs only those.
"""

import importlib
import os
import sys
import tempfile
from pathlib import Path

import atheris

TARGETS = ("calls", "pages", "pool", "gguf")
FLAGS = ["-max_total_time=60", "-timeout=5", "-rss_limit_mb=1000", "-seed=1", "-print_final_stats=1"]
# Watching it would make the tool parser many times slower, and it has few paths.
_HOT = "edgeserve.chat.formats.reader"


def main(name: str, *given: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["EDGESERVE_HOME"] = folder
        with atheris.instrument_imports(include=["edgeserve"], exclude=[_HOT]):
            target = importlib.import_module(f"{__package__}.{name}")
        (corpus := Path(folder, "corpus")).mkdir()
        for number, seed in enumerate(target.seeds()):
            (corpus / str(number)).write_bytes(seed)
        has_files = not all(word.startswith("-") for word in given)
        atheris.Setup([sys.argv[0], *FLAGS, *given, *([] if has_files else [str(corpus)])], target.check)
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] and sys.argv[1] in TARGETS else sys.exit(__doc__)
