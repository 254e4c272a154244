"""The paged KV cache as compiled code sees it."""

from typing import NamedTuple

from engine.kernels.cpu.codegen import inlined, routine
from engine.kernels.cpu.pointers import Ints, Stored
from engine.kernels.cpu.tensors import INT, address
from engine.kernels.layout import PagedCache


class Pages(NamedTuple):
    keys: Stored
    values: Stored
    blocks: Ints
    table_starts: Ints
    num_entries: int
    num_sequences: int
    block_stride: int
    num_blocks: int
    kv_heads: int
    block_size: int
    head_size: int


def describe(cache: PagedCache) -> tuple[int, ...]:
    """The fields of `Pages`."""
    keys, values, blocks, table_starts = cache.keys, cache.values, cache.blocks, cache.table_starts
    stored, shape = keys.dtype, keys.shape
    if len(shape) != 4 or 0 in shape:
        raise ValueError(f"a cache is [blocks, kv heads, block size, head size], not {list(shape)}")
    if values.shape != shape or values.stride(0) != keys.stride(0):
        raise ValueError("the keys and the values of a cache must have the same shape and strides")
    return (
        address(keys[:1], stored),
        address(values[:1], stored),
        address(blocks, INT),
        address(table_starts, INT),
        blocks.numel(),
        table_starts.numel(),
        keys.stride(0),
        *shape,
    )


@routine
def is_mapped(pages: Pages, sequence: int, start: int, end: int) -> bool:
    """Whether these positions of a sequence all lead to blocks of the cache."""
    if sequence >= pages.num_sequences or start < 0:
        return False
    table = pages.table_starts[sequence]
    for entry in range(table + start // pages.block_size, table + (end - 1) // pages.block_size + 1):
        if not (0 <= entry < pages.num_entries and 0 <= pages.blocks[entry] < pages.num_blocks):
            return False
    return True


@inlined
def locate(pages: Pages, sequence: int, kv_head: int, position: int) -> tuple[int, int]:
    """The offset of a position's key or value, and how many rows its block has from there on."""
    entry, row = divmod(position, pages.block_size)
    block = pages.blocks[pages.table_starts[sequence] + entry]
    offset = block * pages.block_stride + (kv_head * pages.block_size + row) * pages.head_size
    return offset, pages.block_size - row
