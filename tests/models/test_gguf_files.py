import os
import struct
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeserve.errors import UserError
from edgeserve.gguf_header import read_header
from edgeserve.models.gguf_files import check_whole
from tests.models.samples import write_gguf


def header(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def text(value):
    return struct.pack("<Q", len(value)) + value


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("gguf") / "m.gguf", rows=2)[0]


def test_a_file_cut_anywhere_is_incomplete(sample, tmp_path):
    data = sample.read_bytes()
    assert read_header(sample).whole_bytes == len(data)
    for length in range(len(data)):
        (tmp_path / "cut.gguf").write_bytes(data[:length])
        with pytest.raises(UserError, match="is incomplete"):
            check_whole(tmp_path / "cut.gguf")


def test_the_real_model_is_whole_and_100_bytes_less_is_not(granite, tmp_path):
    size = granite.stat().st_size
    assert 0 <= size - read_header(granite).whole_bytes < 32
    with granite.open("rb") as whole:
        (tmp_path / "short.gguf").write_bytes(whole.read(8 << 20))
    os.truncate(tmp_path / "short.gguf", size - 100)
    with pytest.raises(UserError, match=rf"is incomplete \({size - 100:,} of "):
        check_whole(tmp_path / "short.gguf")


@given(st.lists(st.tuples(st.integers(0, 270), st.binary(min_size=1, max_size=8)), min_size=1, max_size=4))
def test_a_damaged_header_is_either_whole_or_explained(sample, edits):
    data = bytearray(sample.read_bytes())
    for position, patch in edits:
        data[position : position + len(patch)] = patch
    damaged = sample.with_name("damaged.gguf")
    damaged.write_bytes(data)
    with suppress(UserError):
        assert read_header(check_whole(damaged).path).whole_bytes <= len(data)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"<!DOCTYPE html>", "not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (header(version=1), "version 1, not 2 or 3"),
        (header(version=4), "version 4, not 2 or 3"),
        (header(version=3 << 24), "big-endian"),
        (header(), "holds no weights"),
        (header(tensors=2**63), "tensors, and the limit is"),
        (header(keys=2**63), "keys, and the limit is"),
        (header(keys=1) + struct.pack("<Q", 2**64 - 1), "incomplete"),
        (header(keys=1) + text(b"k") + struct.pack("<IIQ", 9, 8, 2**60), "strings in an array"),
        (header(keys=1) + text(b"k") + struct.pack("<IIQQ", 9, 8, 2, 2**64 - 1), "incomplete"),
        (header(keys=1) + text(b"k") + struct.pack("<IIQ", 9, 4, 2**62), "incomplete"),
        (header(keys=1) + text(b"k") + struct.pack("<IIQ", 9, 9, 1), "unknown type 9"),
        (header(keys=1) + text(b"general.alignment") + struct.pack("<II", 4, 0), "alignment"),
        (header(tensors=1) + text(b"t") + struct.pack("<I", 2**31), "dimensions"),
        (header(tensors=1) + text(b"t") + struct.pack("<IQIQ", 1, 256, 144, 0), "type 144"),
        (header(tensors=1) + text(b"t") + struct.pack("<I4QIQ", 4, *[2**64 - 1] * 4, 0, 0), "incomplete"),
    ],
)
def test_each_fault_is_named(tmp_path, data, message):
    (tmp_path / "m.gguf").write_bytes(data)
    with pytest.raises(UserError, match=message):
        check_whole(tmp_path / "m.gguf")


def test_a_pipe_is_refused_rather_than_waited_on(tmp_path):
    os.mkfifo(tmp_path / "m.gguf")
    with pytest.raises(UserError, match="not a regular file"):
        check_whole(tmp_path / "m.gguf")


def test_a_projector_is_not_a_model(tmp_path):
    with pytest.raises(UserError, match="mmproj"):
        check_whole(*write_gguf(tmp_path / "m.gguf", architecture="clip"))


def test_any_shard_opens_the_first(tmp_path):
    shards = write_gguf(tmp_path / "m.gguf", shards=3)
    assert [check_whole(shard).path for shard in shards] == [shards[0]] * 3


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda shards: shards[2].unlink(), "m-00003-of-00003.gguf is missing"),
        (lambda shards: shards[0].unlink(), "m-00001-of-00003.gguf is missing"),
        (lambda shards: os.truncate(shards[2], 5000), "m-00003-of-00003.gguf is incomplete"),
        (lambda shards: shards[2].write_bytes(shards[1].read_bytes()), "do not belong together"),
    ],
)
def test_every_shard_is_checked(tmp_path, harm, message):
    shards = write_gguf(tmp_path / "m.gguf", shards=3)
    harm(shards)
    with pytest.raises(UserError, match=message):
        check_whole(shards[1])


def test_a_renamed_shard_is_not_taken_for_the_model(tmp_path):
    with pytest.raises(UserError, match="one of 2 shards"):
        check_whole(write_gguf(tmp_path / "m.gguf", shards=2)[0].rename(tmp_path / "m.gguf"))


def test_sampling_defaults_are_read_and_senseless_ones_dropped(tmp_path):
    def describe(writer):
        writer.add_sampling_temp(0.7)
        writer.add_sampling_top_k(20)
        writer.add_sampling_top_p(float("nan"))
        writer.add_string("general.sampling.min_p", "high")
        writer.add_sampling_penalty_repeat(0)

    sampling = check_whole(*write_gguf(tmp_path / "m.gguf", describe=describe)).sampling
    assert sampling == {"temperature": 0.7, "top_k": 20}
    assert isinstance(sampling["top_k"], int)
