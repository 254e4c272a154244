"""Attention over the paged cache with an online softmax, in base 2.

A program takes one KV head of one tile. Its rows are (token, query head) pairs, so that the heads that share
keys read them once. A context may be split among programs: each then leaves its own result and the logarithm
of its softmax's denominator in a slot of `partials`, and `merge_kernel` weighs them.

An FP8 cache is read in 16-bit words, which is what shared memory can transpose. So the even and the odd
features of a head go through products of their own, in float16 unless the model is in float32.
"""

import triton
import triton.language as tl

from engine.kernels import layout
from engine.kernels.gpu.cache_codes import shrinkage, widen
from engine.kernels.gpu.launch import await_inputs

_SPLITS_AT_ONCE = tl.constexpr(16)
# The logarithm follows a slot's features, padded to keep slots aligned.
SLOT_TAIL = tl.constexpr(4)
_TILE_FIELDS = tl.constexpr(layout.TILE_FIELDS)
# Finite, so that a row that has seen no key yet does not compute inf - inf.
_NO_SCORE = tl.constexpr(-1e30)


@triton.jit(do_not_specialize=["blocks", "table_starts", "tiles", "window", "grain"])
def attend_kernel(
    q: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    blocks: tl.tensor,
    table_starts: tl.tensor,
    tiles: tl.tensor,
    scale: tl.tensor,
    soft_cap: tl.tensor,
    window: tl.tensor,
    grain: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    FEATURES: tl.constexpr,
    MANTISSA: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    kv_head, first_pair = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS * ROWS
    tile, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    first_row, num_tokens, sequence, first_position = _read_tile(tiles, tile)
    start, end, span, used_splits = _cut_context(num_tokens, sequence, first_position, window, splits, grain)
    start += split * span
    end = tl.minimum(end, start + span)
    if (first_pair >= num_tokens * GROUP) | (split >= used_splits):
        return

    pairs = first_pair + tl.arange(0, ROWS)
    tokens, heads = pairs // GROUP, kv_head * GROUP + pairs % GROUP
    features = tl.arange(0, FEATURES)[None, :]
    in_head = features < HEAD_SIZE
    is_live = (tokens < num_tokens)[:, None]
    offsets = ((first_row + tokens).to(tl.int64) * (KV_HEADS * GROUP) + heads)[:, None] * HEAD_SIZE + features
    table = blocks + tl.load(table_starts + sequence, sequence >= 0, 0)
    queries = tl.load(q + offsets, is_live & in_head, 0.0)
    PER_WORD: tl.constexpr = 1 if MANTISSA is None else 2
    WORDS: tl.constexpr = HEAD_SIZE // PER_WORD
    # Offsets are summed in whole rows if they can be, which saves a 64-bit product for each.
    UNIT: tl.constexpr = WORDS if BLOCK_STRIDE % WORDS == 0 else 1
    words = tl.arange(0, FEATURES // PER_WORD)[None, :]
    if MANTISSA is not None:
        if queries.dtype == tl.bfloat16:
            queries = queries.to(tl.float16)
        queries, odd_queries = queries.reshape(ROWS, FEATURES // 2, 2).split()
        odd_result = tl.zeros([ROWS, FEATURES // 2], tl.float32)
        scale *= shrinkage(MANTISSA)

    peak = tl.full([ROWS], _NO_SCORE, tl.float32)
    mass = tl.zeros([ROWS], tl.float32)
    result = tl.zeros([ROWS, FEATURES // PER_WORD], tl.float32)
    # Block ids are read an iteration ahead: left to Triton, that read would stall the pipeline of keys.
    upcoming = _look_up(table, start, end, BLOCK_SIZE, KEYS)
    for first_key in range(start, end, KEYS):
        block, upcoming = upcoming.to(tl.int64), _look_up(table, first_key + KEYS, end, BLOCK_SIZE, KEYS)
        seen = first_key + tl.arange(0, KEYS)
        head_start = block * (BLOCK_STRIDE // UNIT) + kv_head * (BLOCK_SIZE * WORDS // UNIT)
        slots = (head_start + seen.to(tl.uint32) % BLOCK_SIZE * (WORDS // UNIT)) * UNIT
        is_written = (seen < end)[:, None] & (words < WORDS)
        k = tl.load(keys + slots[:, None] + words, is_written, 0)
        v = tl.load(values + slots[:, None] + words, is_written, 0)

        scores = _multiply(queries, tl.trans(k), None, 0, MANTISSA)
        if MANTISSA is not None:
            scores = _multiply(odd_queries, tl.trans(k), scores, 1, MANTISSA)
        factor = scale
        if soft_cap is not None:
            scores, factor = 2 * tl.sigmoid(scores * (2 * scale / soft_cap)) - 1, soft_cap
        # A branch rather than separate loops for the edges, which would each refill the load pipeline.
        if (first_key + KEYS - 1 > first_position) | (first_key < first_position + num_tokens - window):
            distance = (first_position + tokens - first_key)[:, None] - tl.arange(0, KEYS)[None, :]
            scores = tl.where((distance >= 0) & (distance < window), scores, -float("inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1) * factor)
        weights = tl.exp2(scores * factor - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        mass = mass * decay + tl.sum(weights, 1)
        weights = weights.to(queries.dtype)
        result = _multiply(weights, v, result * decay[:, None], 0, MANTISSA)
        if MANTISSA is not None:
            odd_result = _multiply(weights, v, odd_result * decay[:, None], 1, MANTISSA)
        peak = new_peak

    mass = tl.where(mass == 0, 1.0, mass)
    if MANTISSA is not None:
        result = tl.interleave(result, odd_result)
    result *= (shrinkage(MANTISSA) / mass)[:, None]
    if used_splits == 1:
        tl.store(out + offsets, result, is_live & in_head)
    else:
        pair_ids = (tile * TILE_TOKENS + tokens) * (KV_HEADS * GROUP) + heads
        partial = _partial(partials, pair_ids * splits + split, FEATURES)[:, None]
        tl.store(partial + features, result, is_live)
        tl.store(partial + FEATURES, (peak + tl.log2(mass))[:, None], is_live)


@triton.jit(do_not_specialize=["tiles", "tile_tokens", "window", "grain", "splits"])
def merge_kernel(
    out: tl.tensor,
    partials: tl.tensor,
    tiles: tl.tensor,
    tile_tokens: tl.tensor,
    window: tl.tensor,
    grain: tl.tensor,
    splits: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    FEATURES: tl.constexpr,
    PARTS: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program takes one of the `PARTS` of a head's features."""
    await_inputs(OVERLAP)
    head, heads, tile = tl.program_id(0) // PARTS, tl.num_programs(0) // PARTS, tl.program_id(1)
    first_row, num_tokens, sequence, first_position = _read_tile(tiles, tile)
    _, _, _, used_splits = _cut_context(num_tokens, sequence, first_position, window, splits, grain)
    if used_splits == 1:
        return

    WIDTH: tl.constexpr = FEATURES // PARTS
    features = tl.program_id(0) % PARTS * WIDTH + tl.arange(0, WIDTH)
    for token in range(tl.program_id(2), num_tokens, tl.num_programs(2)):
        first_slot = ((tile * tile_tokens + token) * heads + head) * splits
        every = tl.arange(0, MAX_SPLITS)
        log_masses = _load_log_mass(partials, first_slot + every, every < used_splits, FEATURES)
        peak = tl.max(log_masses)
        sums = tl.zeros([_SPLITS_AT_ONCE, WIDTH], tl.float32)
        for first_split in range(0, used_splits, _SPLITS_AT_ONCE):
            some = first_split + tl.arange(0, _SPLITS_AT_ONCE)[:, None]
            results = tl.load(
                _partial(partials, first_slot + some, FEATURES) + features, some < used_splits, 0.0
            )
            sums += results * tl.exp2(
                _load_log_mass(partials, first_slot + some, some < used_splits, FEATURES) - peak
            )
        target = out + ((first_row + token).to(tl.int64) * heads + head) * HEAD_SIZE
        tl.store(
            target + features, tl.sum(sums, 0) / tl.sum(tl.exp2(log_masses - peak)), features < HEAD_SIZE
        )


@triton.jit
def _multiply(
    a: tl.tensor, cached: tl.tensor, total: tl.tensor, BYTE: tl.constexpr, MANTISSA: tl.constexpr
) -> tl.tensor:
    if MANTISSA is not None:
        cached = widen(cached, BYTE, MANTISSA).to(a.dtype)
    return tl.dot(a, cached, total, input_precision="ieee")


@triton.jit
def _read_tile(tiles: tl.tensor, tile: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    fields = tiles + tile * _TILE_FIELDS
    return tl.load(fields), tl.load(fields + 1), tl.load(fields + 2), tl.load(fields + 3)


@triton.jit
def _look_up(
    table: tl.tensor, first_key: tl.tensor, end: tl.tensor, BLOCK_SIZE: tl.constexpr, KEYS: tl.constexpr
) -> tl.tensor:
    positions = first_key + tl.arange(0, KEYS)
    return tl.load(table + positions.to(tl.uint32) // BLOCK_SIZE, positions < end, 0)


@triton.jit
def _cut_context(
    num_tokens: tl.tensor,
    sequence: tl.tensor,
    first_position: tl.tensor,
    window: tl.tensor,
    splits: tl.tensor,
    grain: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The range of keys that a tile sees, the keys in each split of it, and the splits that this takes."""
    start = tl.maximum(first_position - window + 1, 0)
    end = tl.where(sequence >= 0, first_position + num_tokens, start)
    length = tl.maximum(end - start, 1)
    span = tl.cdiv(length, splits * grain) * grain
    return start, end, span, tl.cdiv(length, span)


@triton.jit
def _load_log_mass(
    partials: tl.tensor, slot: tl.tensor, is_used: tl.tensor, FEATURES: tl.constexpr
) -> tl.tensor:
    return tl.load(_partial(partials, slot, FEATURES) + FEATURES, is_used, -float("inf"))


@triton.jit
def _partial(partials: tl.tensor, slot: tl.tensor, FEATURES: tl.constexpr) -> tl.tensor:
    return partials + slot * (FEATURES + SLOT_TAIL)
