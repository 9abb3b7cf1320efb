"""The reader of headers agrees with the `gguf` package's writer, and believes no file."""

import io
import random
import struct
import tracemalloc

import gguf
import numpy as np
import pytest
from gguf import GGUFValueType as Kind
from hypothesis import given, settings
from hypothesis import strategies as st

from ftcluster.errors import UserError
from ftcoord.checkpoints.gguf.header import read_header
from tests.checkpoints.fuzz_gguf import Victim
from tests.support.gguf_files import EVERY_TYPE, finish

examples = settings(max_examples=60, deadline=None, derandomize=True)

VALUES = {
    **{Kind[f"UINT{bits}"]: st.integers(0, 2**bits - 1) for bits in (8, 16, 32, 64)},
    **{Kind[f"INT{n}"]: st.integers(-(2 ** (n - 1)), 2 ** (n - 1) - 1) for n in (8, 16, 32, 64)},
    **{Kind[f"FLOAT{bits}"]: st.floats(width=bits, allow_nan=False) for bits in (32, 64)},
    Kind.BOOL: st.booleans(),
    Kind.STRING: st.text(),
}
entries = st.sampled_from(list(VALUES)).flatmap(
    lambda kind: st.tuples(st.just(kind), VALUES[kind] | st.lists(VALUES[kind], min_size=1))
)
names = st.text(min_size=1, max_size=12)
shapes = st.lists(st.integers(1, 3), min_size=1, max_size=4)


@pytest.fixture(scope="module")
def victim(tmp_path_factory):
    return Victim(tmp_path_factory.mktemp("victim"), "llama")


@examples
@given(
    st.dictionaries(names, entries),
    st.dictionaries(names, st.tuples(st.sampled_from(EVERY_TYPE), shapes), max_size=5),
    st.sampled_from([1, 8, 32, 4096]),
)
def test_any_keys_and_tensors_are_read_as_they_were_written(
    tmp_path_factory, keys, tensors, alignment
):
    writer = gguf.GGUFWriter(tmp_path_factory.getbasetemp() / "any.gguf", "llama")
    writer.add_custom_alignment(alignment)
    for name, (kind, value) in keys.items():
        writer.add_key_value(
            name, value, *((Kind.ARRAY, kind) if isinstance(value, list) else [kind])
        )
    written = {}
    for number, (name, (type_name, blocks)) in enumerate(tensors.items()):
        kind = gguf.GGMLQuantizationType[type_name]
        weights, size = gguf.GGML_QUANT_SIZES[kind]
        data = np.full((*blocks[:-1], blocks[-1] * size), number + 1, np.uint8)
        writer.add_tensor(name, data, raw_dtype=kind)
        written[name] = type_name, (*blocks[:-1], blocks[-1] * weights), data
    content = finish(writer).read_bytes()

    header = read_header(io.BytesIO(content), len(content), "any")
    assert {name: header.keys[name] for name in keys} == {k: v for k, (_, v) in keys.items()}
    assert list(header.tensors) == list(written)
    for name, (type_name, shape, data) in written.items():
        tensor = header.tensors[name]
        assert (tensor.type, tensor.shape, tensor.row_bytes) == (type_name, shape, data.shape[-1])
        assert content[tensor.offset :][: data.nbytes] == data.tobytes()


@examples
@given(st.data())
def test_a_file_that_is_cut_anywhere_is_refused(victim, data):
    kept = data.draw(st.integers(0, victim.header_bytes) | st.integers(0, len(victim.content) - 32))
    assert "is truncated or damaged" in victim.outcome(victim.content[:kept])


def test_a_damaged_file_opens_or_is_refused(victim):
    assert victim.outcome(victim.content) is None
    outcomes = [victim.outcome(victim.damaged(random.Random(seed))) for seed in range(400)]
    assert None in outcomes
    assert len(set(outcomes)) > 50


def start(tensors=0, keys=1):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys)


def key(kind):
    return struct.pack("<Q", 1) + b"k" + struct.pack("<I", kind)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (start(tensors=2**60), "claims a list"),
        (start(keys=2**60), "claims a list"),
        (start() + struct.pack("<Q", 2**33), "longer than 64 MiB"),
        (start() + key(Kind.STRING) + struct.pack("<Q", 2**63), "ends inside"),
        (start() + key(Kind.ARRAY) + struct.pack("<IQ", Kind.UINT8, 2**31), "claims a list"),
        (start() + key(Kind.ARRAY) + struct.pack("<IQ", Kind.STRING, 2**31), "claims a list"),
        (start() + key(Kind.ARRAY) + struct.pack("<IQ", Kind.ARRAY, 1), "unknown type 9"),
        (start(tensors=1, keys=0) + key(2**31), "2147483648 axes"),
        (start(keys=2), "a name is repeated"),
        (b"GGUF" + struct.pack(">I", 3), "big-endian"),
        (b"GGUF" + struct.pack("<I", 1), "version 1"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (b"<!DOCTYPE html>", "not a GGUF file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_lie_in_a_huge_file_costs_no_memory(content, complaint):
    stream = io.BytesIO(content + bytes(100))
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=complaint):
            read_header(stream, 100 << 30, "huge")
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
