"""Attention over the paged cache with an online softmax, in base 2.

A program takes one KV head of one tile. Its rows are (token, query head) pairs, so that the heads that share
keys read them once. A context may be split among programs: each then leaves its own result and the logarithm
of its softmax's denominator in a slot of `partials`, and `merge_kernel` weighs them.
"""

import triton
import triton.language as tl

from engine.kernels import layout
from engine.kernels.gpu.launch import await_inputs

MAX_SPLITS = tl.constexpr(64)
_TILE_FIELDS = tl.constexpr(layout.TILE_FIELDS)
# Finite, so that a row that has seen no key yet does not compute inf - inf.
_NO_SCORE = tl.constexpr(-1e30)


@triton.jit(do_not_specialize=["blocks", "table_starts", "tiles", "window", "least_keys"])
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
    least_keys: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    FEATURES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    kv_head, first_pair = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS * ROWS
    tile, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    first_row, num_tokens, sequence, first_position = _read_tile(tiles, tile)
    earliest = first_position + first_pair // GROUP
    latest = first_position + tl.minimum((first_pair + ROWS - 1) // GROUP, num_tokens - 1)
    start, end = _context(sequence, earliest, latest, window)
    used_splits = 1
    if partials is not None:
        # All of a tile's programs must cut the context at the same places.
        start, end = _context(sequence, first_position, first_position + num_tokens - 1, window)
        span, used_splits = _cut_context(end - start, splits, least_keys, KEYS)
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

    peak = tl.full([ROWS], _NO_SCORE, tl.float32)
    mass = tl.zeros([ROWS], tl.float32)
    result = tl.zeros([ROWS, FEATURES], tl.float32)
    for first_key in range(start, end, KEYS):
        seen = (first_key + tl.arange(0, KEYS)).to(tl.uint32)
        is_written = first_key + tl.arange(0, KEYS) < end
        block = tl.load(table + seen // BLOCK_SIZE, is_written, 0).to(tl.int64)
        slots = ((block * KV_HEADS + kv_head) * BLOCK_SIZE + seen % BLOCK_SIZE)[:, None] * HEAD_SIZE
        k = tl.load(keys + slots + features, is_written[:, None] & in_head, 0.0)
        v = tl.load(values + slots + features, is_written[:, None] & in_head, 0.0)

        scores = tl.dot(queries, tl.trans(k), input_precision="ieee")
        factor = scale
        if soft_cap is not None:
            scores, factor = 2 * tl.sigmoid(scores * (2 * scale / soft_cap)) - 1, soft_cap
        # A branch rather than separate loops for the edges, which would each refill the load pipeline.
        if (first_key + KEYS - 1 > earliest) | (first_key <= latest - window):
            distance = (first_position + tokens - first_key)[:, None] - tl.arange(0, KEYS)[None, :]
            scores = tl.where((distance >= 0) & (distance < window), scores, -float("inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1) * factor)
        weights = tl.exp2(scores * factor - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        mass = mass * decay + tl.sum(weights, 1)
        result = tl.dot(weights.to(v.dtype), v, result * decay[:, None], input_precision="ieee")
        peak = new_peak

    mass = tl.where(mass == 0, 1.0, mass)
    result *= (1 / mass)[:, None]
    if used_splits == 1:
        tl.store(out + offsets, result, is_live & in_head)
    elif partials is not None:
        pair_ids = (tile * TILE_TOKENS + tokens) * (KV_HEADS * GROUP) + heads
        partial = _partial(partials, pair_ids * splits + split, FEATURES)[:, None]
        tl.store(partial + features, result, is_live)
        tl.store(partial + FEATURES, (peak + tl.log2(mass))[:, None], is_live)


@triton.jit(do_not_specialize=["tiles", "window", "least_keys", "splits"])
def merge_kernel(
    out: tl.tensor,
    partials: tl.tensor,
    tiles: tl.tensor,
    window: tl.tensor,
    least_keys: tl.tensor,
    splits: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    KEYS: tl.constexpr,
    FEATURES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    head, heads, tile = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    first_row, num_tokens, sequence, first_position = _read_tile(tiles, tile)
    start, end = _context(sequence, first_position, first_position + num_tokens - 1, window)
    _, used_splits = _cut_context(end - start, splits, least_keys, KEYS)
    if used_splits == 1:
        return

    split, features = tl.arange(0, MAX_SPLITS), tl.arange(0, FEATURES)
    is_used = split < used_splits
    for token in range(num_tokens):
        partial = _partial(partials, ((tile * TILE_TOKENS + token) * heads + head) * splits + split, FEATURES)
        log_mass = tl.load(partial + FEATURES, is_used, -float("inf"))
        results = tl.load(partial[:, None] + features[None, :], is_used[:, None], 0.0)
        mass = tl.exp2(log_mass - tl.max(log_mass))
        target = out + ((first_row + token).to(tl.int64) * heads + head) * HEAD_SIZE
        tl.store(target + features, tl.sum(results * mass[:, None], 0) / tl.sum(mass), features < HEAD_SIZE)


@triton.jit
def _read_tile(tiles: tl.tensor, tile: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    fields = tiles + tile * _TILE_FIELDS
    return tl.load(fields), tl.load(fields + 1), tl.load(fields + 2), tl.load(fields + 3)


@triton.jit
def _context(
    sequence: tl.tensor, earliest: tl.tensor, latest: tl.tensor, window: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The range of keys that queries at these positions see, which is empty for padding."""
    start = tl.maximum(earliest - window + 1, 0)
    return start, tl.where(sequence >= 0, latest + 1, start)


@triton.jit
def _cut_context(
    length: tl.tensor, splits: tl.tensor, least_keys: tl.tensor, KEYS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The keys in each split, and the number of splits that this takes."""
    span = tl.maximum(tl.cdiv(length, splits * KEYS) * KEYS, least_keys)
    return span, tl.maximum(tl.cdiv(length, span), 1)


@triton.jit
def _partial(partials: tl.tensor, slot: tl.tensor, FEATURES: tl.constexpr) -> tl.tensor:
    # The logarithm follows the features, padded to keep slots aligned.
    return partials + slot * (FEATURES + 4)
