"""What the two attention kernels share: a call's arguments and the queries of one task."""

from typing import NamedTuple

from engine.kernels.cpu.codegen import inlined, routine
from engine.kernels.cpu.paging import Pages, is_mapped
from engine.kernels.cpu.pointers import Floats, Ints
from engine.kernels.cpu.vector_math import tanh
from engine.kernels.cpu.vectors import Vector
from engine.kernels.layout import TILE_FIELDS

# Where a running maximum starts. It is finite so that a hidden score, -inf, less the maximum is not NaN.
LOWEST_SCORE = -3e38


class Call(NamedTuple):
    pages: Pages
    out: Floats
    q: Floats
    rows: int
    group: int  # query heads per KV head
    window: int
    scale: float
    soft_cap: float  # or 0


class Queries(NamedTuple):
    """Those of one tile that read one KV head, numbered by row and then by head."""

    first_row: int
    rows: int
    sequence: int
    first_position: int
    kv_head: int
    first_key: int  # the position of the oldest key that any of them sees


@inlined
def find_queries(call: Call, tiles: Ints, index: int) -> Queries:
    """`index` counts the KV heads of all tiles."""
    tile, kv_head = divmod(index, call.pages.kv_heads)
    fields = tiles + tile * TILE_FIELDS
    return Queries(fields[0], fields[1], fields[2], fields[3], kv_head, max(0, fields[3] - call.window + 1))


@routine
def is_in_bounds(call: Call, queries: Queries, max_rows: int) -> bool:
    if not (0 < queries.rows <= max_rows and 0 <= queries.first_row <= call.rows - queries.rows):
        return False
    end = queries.first_position + queries.rows
    return queries.sequence < 0 or (
        queries.first_position >= 0 and is_mapped(call.pages, queries.sequence, queries.first_key, end)
    )


@inlined
def query_offset(call: Call, queries: Queries, query: int) -> int:
    """Where a query is in `q`, and its result in `out`."""
    row, head = divmod(query, call.group)
    kv_head = (queries.first_row + row) * call.pages.kv_heads + queries.kv_head
    return (kv_head * call.group + head) * call.pages.head_size


@inlined
def capped(scores: Vector, soft_cap: float) -> Vector:
    return tanh(scores / soft_cap) * soft_cap if soft_cap else scores
