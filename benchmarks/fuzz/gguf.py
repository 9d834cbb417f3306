"""The start of any file gives a plan or a sentence for the user."""

import tempfile
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from math import prod
from pathlib import Path

import gguf
import numpy as np

from edgeserve.errors import UserError
from edgeserve.gguf_header import CutShort, parse_header
from edgeserve.placement.planner import make_plan
from edgeserve.placement.records import Wishes
from edgeserve.placement.shape.reading import shape_of
from tests.placement.samples import GB, node
from tests.support.tiny_models import FAMILIES, add_metadata, tensor_sizes


class _Writer(gguf.GGUFWriter):
    def add_array(self, key: str, val: object) -> None:
        """Most changes would otherwise land in the vocabulary."""
        super().add_array(key, val[:2] if key.startswith("tokenizer.") else val)  # type: ignore[arg-type, index]


def seeds() -> Iterator[bytes]:
    for family in FAMILIES.values():
        with (
            tempfile.TemporaryDirectory() as folder,
            closing(_Writer(Path(folder, "f"), family.architecture)) as writer,
        ):
            add_metadata(writer, family, shape := replace(family.shape, layers=2))
            for name, sizes in tensor_sizes(family, shape).items():
                writer.add_tensor_info(name, sizes, np.dtype(np.float16), 2 * prod(sizes))
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            yield Path(folder, "f").read_bytes()


def check(data: bytes) -> None:
    with suppress(UserError, CutShort):
        make_plan(shape_of(parse_header(bytearray(data), "it")), [node(8 * GB)], Wishes()).as_json()
