"""How the work of `ring_matmul.cuh` is cut into blocks. That file explains the terms."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from engine.kernels.gpu.launch import Card, ceil_div

__all__ = ["Block", "Packing"]

UNIT = 128
# For more, it is faster to decode once and call cuBLAS.
_MOST_FUSED_TOKENS = 1024


class Block(NamedTuple):
    tokens: int
    row_tiles: int
    row_warps: int
    units: int
    stages: int
    splits: int = 1
    warpgroups: bool = False
    fetch_warps: int = 0
    least_bytes: int = 128
    """How much of a row a `Plane` tries to fetch at once."""
    residents: int = 1
    """The registers must allow this many blocks on a multiprocessor."""

    @property
    def rows(self) -> int:
        return 16 * self.row_tiles * self.row_warps

    @property
    def threads(self) -> int:
        return 32 * (self.row_warps * self.units + self.fetch_warps)

    def plane_bytes(self, size: int, sharers: int, columns: int) -> int:
        """The shared memory of a `Plane` with `size` bytes for every `sharers` columns."""
        if not size:
            return 128
        length = max(self.units * UNIT * size // sharers, 16, min(self.least_bytes, 1024 * size // sharers))
        period = length * sharers // size // (self.units * UNIT)
        overhang = 16 if columns // sharers * size % 16 else 0
        return ((self.stages - 2) // period + 2) * self.rows * (length + overhang)


@dataclass(frozen=True, eq=False)
class Packing:
    """A matrix in one format."""

    rows: int
    columns: int
    constants: dict[str, int]
    """The format's own."""
    weight_bytes: Callable[[Block], int]
    """The size of its `Weights::Memory`."""
    decodes_in_full: bool = False
    """It takes `DecodingWarp` and unpacks nothing, so it can have warpgroups and warps that only fetch."""

    def shared_bytes(self, block: Block) -> int:
        ring = block.stages * block.tokens * block.units * UNIT * 2 + self.weight_bytes(block)
        sums = block.units * block.tokens * (block.rows + 4) * 4
        return ceil_div(max(ring, sums) + 8 * block.stages, 128) * 128


def shared_limit(card: Card, block: Block) -> int:
    """With few tokens, a large card keeps room for the small blocks of the next kernel to start."""
    return (227 if block.warpgroups else 220 if card.is_large else 99) << 10


def block_for(card: Card, packing: Packing, tokens: int, is_routed: bool) -> Block | None:
    """For a power of two of tokens, in all or for each expert. None if Triton's kernels are faster."""
    for block in _choices(card, packing, tokens, is_routed):
        if packing.shared_bytes(block) <= shared_limit(card, block):
            return block
    return None


def _choices(card: Card, packing: Packing, tokens: int, is_routed: bool) -> list[Block]:
    if card.has_warpgroups and packing.decodes_in_full and tokens >= 32:
        if is_routed:
            return _expert_warpgroups(packing, tokens)
        return _sole_warpgroups(card, packing, tokens) if tokens <= _MOST_FUSED_TOKENS else []
    if tokens > (32 if card.is_large else 16):
        return []
    tokens = 1 if tokens == 1 else max(tokens, 8)
    return _by_length(_expert_warps(packing, tokens) if is_routed else _sole_warps(card, packing, tokens))


def _by_length(blocks: Iterable[Block]) -> list[Block]:
    """While memory is the bound, whole cache lines are worth more than a deep ring."""
    return [block._replace(least_bytes=size) for size, block in product((128, 64, 32), blocks)]


def _sole_warps(card: Card, packing: Packing, tokens: int) -> Iterator[Block]:
    """Blocks that have a multiprocessor to themselves, and an even share of the rows, best first.

    Small blocks start wherever the kernel before leaves room, so some multiprocessors would get far more.
    """
    tiles = ceil_div(packing.rows, 16 * card.multiprocessors)
    row_tiles, waves = 1 if tiles in (1, 3) else 2, ceil_div(tiles, 16 if tiles <= 32 else 8)
    row_warps = ceil_div(tiles, row_tiles * waves)
    fetch_warps = 4 if card.has_warpgroups and packing.decodes_in_full else 0
    most_warps = 16 if tokens > 8 or (fetch_warps and row_warps <= 4) else 28
    depths = (3,) if fetch_warps or tokens > 16 else (4, 3)
    # Two stages leave the memory idle at times, and one unit gives few warps.
    for units, stages in *product((8, 4, 2), depths), (2, 2), (1, 3), (1, 2):
        if units * row_warps <= most_warps:
            yield Block(tokens, row_tiles, row_warps, units, stages, fetch_warps=fetch_warps)


def _expert_warps(packing: Packing, tokens: int) -> Iterator[Block]:
    """Small blocks, several of which share a multiprocessor."""
    if tokens == 1:
        units = 8 if packing.columns >= 2048 else 4
        yield Block(1, row_tiles=1, row_warps=1, units=units, stages=3, residents=4)
        return
    if packing.columns >= 4096 and tokens < 32:
        yield Block(tokens, row_tiles=2, row_warps=2, units=4, stages=3)
    yield Block(tokens, row_tiles=2, row_warps=2, units=2, stages=3 if tokens < 32 else 2)


def _expert_warpgroups(packing: Packing, tokens: int) -> list[Block]:
    """The largest blocks multiply fastest. Pairs of smaller ones hide each other's start and end."""
    if tokens > 256 and packing.columns >= 2048:
        return _warpgroups(128, rows=192, splits=1)
    paired = Block(tokens, row_tiles=1, row_warps=8, units=1, stages=3, warpgroups=True, residents=2)
    if tokens >= 128:
        paired = paired._replace(tokens=128, stages=2, least_bytes=32)
    if 2 * packing.shared_bytes(paired) <= 226 << 10:
        return [paired]
    return _warpgroups(paired.tokens, rows=128, splits=1)


def _sole_warpgroups(card: Card, packing: Packing, all_tokens: int) -> list[Block]:
    """Of the shapes that the registers allow, the one that should be fastest."""
    tokens = min(all_tokens, 128)

    def microseconds(shape: tuple[int, int]) -> float:
        """Fitted to an H100. A unit is bound by decoding and multiplying, or by reading inputs from L2."""
        rows, splits = shape
        blocks = ceil_div(packing.rows, rows) * splits * all_tokens // tokens
        unit = max(rows * (tokens + 120), 140 * tokens) / 40_000
        block = 1.5 + unit * ceil_div(packing.columns, UNIT * splits)
        summing = 1 + splits * all_tokens * packing.rows / 600_000 if splits > 1 else 0
        return ceil_div(blocks, card.multiprocessors) * block + summing

    heights = (64, 128, 192) if tokens == 128 else (64, 128, 192, 256)
    return _warpgroups(tokens, *min(product(heights, (1, 2, 3, 4, 8)), key=microseconds))


def _warpgroups(tokens: int, rows: int, splits: int) -> list[Block]:
    row_tiles = 2 if rows == 256 else 1
    row_warps = rows // 16 // row_tiles
    blocks = [
        Block(tokens, row_tiles, row_warps, units, stages, splits, warpgroups=True, fetch_warps=4)
        for units, stages in product((4, 2, 1), (4, 3))
        if units * row_warps <= (16 if tokens * row_tiles <= 64 else 12)
    ]
    if tokens < 128:
        return _by_length(blocks)
    return [block._replace(least_bytes=size) for block, size in product(blocks, (64, 32))]
