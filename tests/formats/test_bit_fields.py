"""Reading any rectangle of packed integers, against Python's own long integers."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.kernels.integers import pad_columns
from engine.kernels.packing import pack_codes, unpack_codes
from engine.plugin import Shard, bit_fields
from engine.plugin.bit_fields import PackedMatrix, count_words

BITS = st.sampled_from([2, 3, 4, 8])


def as_words(fields, bits):
    size = 4 * count_words(fields.shape[1], bits)
    numbers = [sum(field << bits * place for place, field in enumerate(row)) for row in fields.tolist()]
    stream = bytearray(b"".join(number.to_bytes(size, "little") for number in numbers))
    return torch.frombuffer(stream, dtype=torch.int32).view(len(fields), -1)


def random_fields(rows, columns, bits):
    return torch.randint(
        2**bits, (rows, columns), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )


@st.composite
def spans(draw):
    size = draw(st.integers(1, 110))
    start = draw(st.integers(0, size - 1))
    return size, range(start, draw(st.integers(start + 1, size)))


@settings(max_examples=200)
@given(BITS, spans(), spans(), st.sampled_from(["rows", "columns"]), st.booleans(), st.integers(1, 3000))
def test_any_shard_in_pieces_of_any_size(bits, height, width, axis, is_transposed, at_once):
    (num_rows, rows), (num_columns, columns) = height, width
    fields = random_fields(num_rows, num_columns, bits)
    stored = as_words(fields, bits) if axis == "columns" else as_words(fields.T, bits).T
    stored = stored.T if is_transposed else stored

    def read(name, device, first, second):
        assert first.stop <= stored.shape[0] and second.stop <= stored.shape[1]
        return stored[first.start : first.stop, second.start : second.stop].contiguous()

    matrix = PackedMatrix("codes", bits, axis, is_transposed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(bit_fields._FIELDS_AT_ONCE, "cpu", at_once)
        pieces = list(matrix.read(SimpleNamespace(read=read), Shard(rows, columns), torch.device("cpu")))
    assert torch.cat(pieces).equal(fields[rows.start : rows.stop, columns.start : columns.stop])


@given(BITS, st.integers(1, 5), st.integers(1, 400))
def test_the_kernels_layout_holds_every_code(bits, rows, columns):
    codes = random_fields(rows, pad_columns(columns, bits), bits)
    words = pack_codes(codes, bits)
    assert words.nbytes * 8 == codes.numel() * bits
    assert unpack_codes(words, bits).equal(codes.short())
