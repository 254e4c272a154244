"""What both kernels do: find a tile's rows, and go through the adapters among them."""

import triton
import triton.language as tl

from engine.kernels.gpu.launch import await_inputs, start_next
from engine_lora.kernels import operands

# The least that tensor cores take.
CHUNK = tl.constexpr(16)
RANK, DOWN, UP = map(tl.constexpr, (operands.RANK, operands.DOWN, operands.UP))
BIAS, GAIN, FIELDS = map(tl.constexpr, (operands.BIAS, operands.GAIN, operands.FIELDS))
UNSPECIALIZED = ["slots", "tile_slots", "order", "experts", "length", "first_entry"]


@triton.jit
def open_tile(
    tile: tl.tensor,
    slots: tl.tensor,
    tile_slots: tl.tensor,
    order: tl.tensor,
    experts: tl.tensor,
    length: tl.tensor,
    SLOT_ENTRIES: tl.constexpr,
    SEGMENTS: tl.constexpr,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its rows, their *keys*, and the first key to work on.

    A key is -1, or counts entries through all slots, from the site's first to the row's.
    """
    rows = tile * ROWS + tl.arange(0, ROWS)
    if tile_slots is not None:
        start_next(OVERLAP)
        key, rows = tl.load(tile_slots + tile) * SLOT_ENTRIES, tl.load(order + rows)
        keys = tl.where(rows >= 0, key, -1)
    else:
        await_inputs(OVERLAP)
        inside = rows < length
        if order is not None:
            rows = tl.load(order + rows, inside, 0)
        keys = tl.load(slots + rows // TOP_K, inside, -1) * SLOT_ENTRIES
        if experts is not None:
            chosen = tl.load(experts + rows, inside, -1)
            keys = tl.where(chosen >= 0, keys + chosen * SEGMENTS, -1)
        key = tl.max(keys)
    return rows.to(tl.int64), keys, key


@triton.jit
def next_key(keys: tl.tensor, key: tl.tensor, tile_slots: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    if tile_slots is not None or keys.shape[0] == 1:
        key = key * 0 - 1
    else:
        keys = tl.where(keys == key, -1, keys)
        key = tl.max(keys)
    return keys, key


@triton.jit
def start_of(slot: tl.tensor, field: tl.tensor) -> tl.tensor:
    """Where the values that an entry's field points to start."""
    return slot + tl.multiple_of(tl.load(field), 64)
