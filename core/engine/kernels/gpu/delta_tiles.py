"""The gated delta rule for long runs, a tile of rows at a time, on tensor cores.

Let `S` be a memory at a tile's start, and `D[i, j]` the decay after row `j` up to row `i`, with -1 for the
start. Row `i` adds `k[i] u[i]'` to the memory, where

    u[i] = rate[i] (v[i] - D[i, -1] S'k[i] - sum over j < i of D[i, j] (k[i] . k[j]) u[j])

That is a triangular system whose matrix does not depend on `S`. So `solve_kernel` inverts those of all tiles
at once, which leaves a few matrix products a tile to `scan_kernel`, the only one that goes in order.
"""

import triton
import triton.language as tl

from engine.kernels import layout
from engine.kernels.gpu.delta_inputs import (
    RUN_FIELDS,
    SHORT_RUN_TOKENS,
    convolve_earlier,
    load_gates,
    load_tap,
    locate_head,
    locate_memory,
    read_run,
    silu,
    to_unit_length,
)
from engine.kernels.gpu.launch import await_inputs

_TILE = tl.constexpr(layout.LONG_TILE_TOKENS)
_TILE_LEVELS = tl.constexpr(layout.LONG_TILE_TOKENS.bit_length() - 1)
_TILE_FIELDS = tl.constexpr(layout.TILE_FIELDS)
# Values, and all that is linear in them, are held this much smaller, so that their sums fit in float16.
_HEADROOM = tl.constexpr(64.0)
_RUNS_AT_ONCE = tl.constexpr(256)


@triton.jit(do_not_specialize=["runs", "tiles"])
def convolve_kernel(
    qkvz: tl.tensor,
    qkv: tl.tensor,
    weights: tl.tensor,
    recent_inputs: tl.tensor,
    runs: tl.tensor,
    tiles: tl.tensor,
    sizes: tl.tuple,
    ROWS: tl.constexpr,
    FEATURES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program takes some rows of a tile, in one head of q, k or v."""
    await_inputs(OVERLAP)
    head, skipped, tile = tl.program_id(0), tl.program_id(1) * ROWS, tiles + tl.program_id(2) * _TILE_FIELDS
    tile_row, tile_size, sequence = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    if skipped >= tile_size:
        return
    first_row, count, source, _ = read_run(runs, sequence)
    is_key = head < 2 * sizes.key_heads
    v_start = 2 * sizes.key_heads * (sizes.key_size - sizes.value_size) + head * sizes.value_size
    features = tl.arange(0, FEATURES)[None, :]
    channels = tl.where(is_key, head * sizes.key_size, v_start) + features
    inside = features < tl.where(is_key, sizes.key_size, sizes.value_size)

    first_token = tile_row + skipped - first_row.to(tl.int32)
    tokens = first_token + tl.arange(0, ROWS)[:, None]
    history = qkvz + first_row * sizes.width, recent_inputs, source, weights
    if first_token < sizes.taps - 1:
        x = convolve_earlier(*history, tokens, tokens < count, channels, inside, sizes, True)
    else:
        x = convolve_earlier(*history, tokens, tokens < count, channels, inside, sizes, False)
    rows, mask = first_row + tokens, (tokens < count) & inside
    own = tl.load(qkvz + rows * sizes.width + channels, mask, 0.0)
    x = silu(x + own * load_tap(weights, 0, channels, inside, sizes))
    x = to_unit_length(x) if is_key else x * (1 / _HEADROOM)
    tl.store(qkv + rows * sizes.channels + channels, x, mask)


@triton.jit(do_not_specialize=["tiles"])
def solve_kernel(
    qkv: tl.tensor,
    ba: tl.tensor,
    mixers: tl.tensor,
    decays: tl.tensor,
    log_decay_rates: tl.tensor,
    step_biases: tl.tensor,
    tiles: tl.tensor,
    sizes: tl.tuple,
    FEATURES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """For each row `i` and head, leaves two rows of `mixers` and two `decays`.

    The mixers give `u[i]` from the tile's `v - D S'k`, and what `q[i]` reads from its `u`. The decays are
    `D[i, -1]` and `D[last, i]`.
    """
    await_inputs(OVERLAP)
    head, tile = tl.program_id(0), tiles + tl.program_id(1) * _TILE_FIELDS
    first_row, tile_size = tl.load(tile).to(tl.int64), tl.load(tile + 1)
    if tile_size == 0:
        return
    places = tl.arange(0, _TILE)
    rows, is_live = first_row + places, places < tile_size
    i, j = places[:, None], places[None, :]
    q_start, k_start, _ = locate_head(head, sizes)
    scores, likeness = tl.zeros([_TILE, _TILE], tl.float32), tl.zeros([_TILE, _TILE], tl.float32)
    for start in range(0, sizes.key_size, FEATURES):
        features = start + tl.arange(0, FEATURES)[None, :]
        inputs, inside = qkv + rows[:, None] * sizes.channels + features, features < sizes.key_size
        q = tl.load(inputs + q_start, is_live[:, None] & inside, 0.0)
        k = tl.load(inputs + k_start, is_live[:, None] & inside, 0.0)
        scores, likeness = _dot(q, k.T, scores), _dot(k, k.T, likeness)

    decay_rate, step_bias = tl.exp(tl.load(log_decay_rates + head)), tl.load(step_biases + head)
    rates, log_decays = load_gates(ba, decay_rate, step_bias, rows, is_live, head, sizes)
    # After a strong decay, the differences of float32 sums would be too coarse for the weak ones.
    sums = tl.cumsum(log_decays.to(tl.float64))
    high = sums.to(tl.float32)
    low = (sums - high).to(tl.float32)
    entries = 2 * (rows * sizes.value_heads + head)
    tl.store(decays + entries, tl.exp(high), is_live)
    tl.store(decays + entries + 1, tl.exp((tl.min(sums) - sums).to(tl.float32)), is_live)
    between = (high[:, None] - high[None, :]) + (low[:, None] - low[None, :])
    between = tl.exp(tl.where(i >= j, between, -float("inf")))

    own = mixers + entries[:, None] * _TILE + j
    tl.store(own + _TILE, scores * between, is_live[:, None])
    system = likeness * between * rates[:, None]
    tl.store(own, _invert(system.to(qkv.dtype.element_ty), i, j) * rates[None, :], is_live[:, None])


@triton.jit
def _invert(lower: tl.tensor, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    """The inverse of a lower triangular matrix with ones in place of its diagonal.

    The inverted blocks on the diagonal double in size at each level. Summing the matrix's powers would take
    as many products, but those grow huge when keys repeat, while no entry here exceeds 1.
    """
    inverse = tl.where(i == j, 1.0, tl.where(i ^ j == 1, -lower, 0.0)).to(lower.dtype)
    for level in range(1, _TILE_LEVELS):
        corners = tl.where((i ^ j) >> level == 1, -lower, 0.0).to(lower.dtype)
        inverse += _dot(_dot(inverse, corners), inverse).to(lower.dtype)
    return inverse


@triton.jit(do_not_specialize=["runs", "num_runs"])
def scan_kernel(
    qkv: tl.tensor,
    mixers: tl.tensor,
    decays: tl.tensor,
    read: tl.tensor,
    memories: tl.tensor,
    runs: tl.tensor,
    num_runs: tl.tensor,
    sizes: tl.tuple,
    FEATURES: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program takes some columns of one head's memory, in its share of the long runs.

    All is transposed, so that each product's result is the next one's left operand, and stays in registers.
    """
    await_inputs(OVERLAP)
    head, rank = tl.program_id(1), tl.program_id(2)
    places, features = tl.arange(0, _TILE).to(tl.int64), tl.arange(0, FEATURES)[None, :]
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    in_key, in_value = features < sizes.key_size, columns < sizes.value_size
    q_start, k_start, v_start = locate_head(head, sizes)
    sequence = _find_long_run(runs, num_runs, rank)
    while sequence < num_runs:
        first_row, count, source, target = read_run(runs, sequence)
        cells = locate_memory(memories, source, head, features, columns, sizes)
        memory = tl.load(cells, in_key & in_value & (source >= 0), 0.0) * (1 / _HEADROOM)
        for start in range(0, count, _TILE):
            rows, is_live = first_row + start + places, places < count - start
            entries, inputs = rows * sizes.value_heads + head, qkv + rows[:, None] * sizes.channels
            last_row = first_row + tl.minimum(start + _TILE, count) - 1
            throughout = tl.load(decays + 2 * (last_row * sizes.value_heads + head))
            from_start = tl.load(decays + 2 * entries, is_live, 0.0)[None, :]
            to_end = tl.load(decays + 2 * entries + 1, is_live, 0.0)[None, :]
            own_mixers = mixers + 2 * _TILE * entries[:, None] + places[None, :]

            k = tl.load(inputs + k_start + features, is_live[:, None] & in_key, 0.0)
            recalled = _dot(memory, k.T) * from_start
            v = tl.load(inputs + v_start + columns.T, is_live[:, None] & in_value.T, 0.0)
            to_updates = tl.load(own_mixers, is_live[:, None], 0.0)
            # Only what a product reads is fetched ahead into shared memory, so `v` gets one of its own.
            updates = _dot(-recalled, to_updates.T, _dot(v.T, to_updates.T))

            q = tl.load(inputs + q_start + features, is_live[:, None] & in_key, 0.0)
            result = _dot(memory, q.T) * from_start
            result = _dot(updates, tl.load(own_mixers + _TILE, is_live[:, None], 0.0).T, result)
            own = read + entries[None, :] * sizes.value_size + columns
            tl.store(own, result * _HEADROOM, is_live[None, :] & in_value)
            memory = _dot(updates * to_end, k, memory * throughout)
        cells = locate_memory(memories, target, head, features, columns, sizes)
        tl.store(cells, memory * _HEADROOM, in_key & in_value)
        rank += tl.num_programs(2)
        sequence = _find_long_run(runs, num_runs, rank)


@triton.jit
def _find_long_run(runs: tl.tensor, num_runs: tl.tensor, rank: tl.tensor) -> tl.tensor:
    """The one with `rank` others before it, or else a number past the runs."""
    sequence, passed = 0, 0
    for start in range(0, num_runs, _RUNS_AT_ONCE):
        some = start + tl.arange(0, _RUNS_AT_ONCE)
        is_long = (tl.load(runs + some * RUN_FIELDS + 1, some < num_runs, 0) > SHORT_RUN_TOKENS).to(tl.int32)
        sequence += tl.sum((passed + tl.cumsum(is_long) <= rank).to(tl.int32))
        passed += tl.sum(is_long)
    return sequence


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, sums: tl.tensor = None) -> tl.tensor:
    return tl.dot(left.to(right.dtype), right, sums, input_precision="ieee")
