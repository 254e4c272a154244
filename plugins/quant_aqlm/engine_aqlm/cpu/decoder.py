"""Turns codes into weights."""

from typing import NamedTuple

from engine.kernels.cpu import (
    ROWS_AHEAD,
    Bytes,
    Constant,
    Floats,
    Longs,
    Stored,
    inlined,
    load,
    pointer_to,
    prefetch_range,
    store,
)


class AqlmDecoder(NamedTuple):
    codes: Bytes
    codebooks: Stored
    scales: Floats
    part_ends: Longs
    num_parts: int
    rows: int
    num_groups: int
    book_size: int  # in floats
    code_bytes: Constant
    num_codebooks: Constant
    group_size: Constant

    def decode(self, out: Floats, slot: int, row: int, first: int, count: int) -> None:
        books, scale = part_books(self, slot, find_part(self, row)), self.scales[slot * self.rows + row]
        first_group, groups = first // self.group_size, count // self.group_size
        codes, ahead = (
            codes_at(self, slot, row, first_group),
            codes_at(self, slot, row + ROWS_AHEAD, first_group),
        )
        prefetch_range(ahead, groups * self.num_codebooks * self.code_bytes)
        for group in range(groups):
            total = load(_entry(self, books, codes, group, 0), self.group_size)
            for book in range(1, self.num_codebooks):
                total += load(_entry(self, books, codes, group, book), self.group_size)
            store(out + group * self.group_size, total * scale)


@inlined
def find_part(decoder: AqlmDecoder, row: int) -> int:
    part = 0
    while decoder.part_ends[part] <= row:
        part += 1
    return part


@inlined
def part_books(decoder: AqlmDecoder, slot: int, part: int) -> Stored:
    return decoder.codebooks + (slot * decoder.num_parts + part) * decoder.num_codebooks * decoder.book_size


@inlined
def codes_at(decoder: AqlmDecoder, slot: int, row: int, group: int) -> Bytes:
    groups_before = (slot * decoder.rows + row) * decoder.num_groups + group
    return decoder.codes + groups_before * decoder.num_codebooks * decoder.code_bytes


@inlined
def _entry(decoder: AqlmDecoder, books: Stored, codes: Bytes, group: int, book: int) -> Stored:
    index = group * decoder.num_codebooks + book
    code = codes[index] if decoder.code_bytes == 1 else pointer_to("uint16", codes)[index]
    return books + book * decoder.book_size + code * decoder.group_size
