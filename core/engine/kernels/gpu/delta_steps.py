"""The gated delta rule for short runs, token by token.

The columns of a memory do not depend on each other. A program holds some of one head's in its registers, so
they are read once and written once.
"""

import triton
import triton.language as tl

from engine.kernels.gpu.delta_inputs import (
    SHORT_RUN_TOKENS,
    convolve,
    load_gates,
    locate_head,
    locate_memory,
    read_run,
    to_unit_length,
)
from engine.kernels.gpu.launch import await_inputs, prefetch, start_next


@triton.jit(do_not_specialize=["runs"])
def step_kernel(
    qkvz: tl.tensor,
    ba: tl.tensor,
    read: tl.tensor,
    weights: tl.tensor,
    log_decay_rates: tl.tensor,
    step_biases: tl.tensor,
    recent_inputs: tl.tensor,
    memories: tl.tensor,
    runs: tl.tensor,
    sizes: tl.tuple,
    FEATURES: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    start_next(OVERLAP)
    head = tl.program_id(1)
    first_row, count, source, target = read_run(runs, tl.program_id(2))
    decay_rate, step_bias = tl.exp(tl.load(log_decay_rates + head)), tl.load(step_biases + head)
    features, columns = tl.arange(0, FEATURES), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    in_key, in_value = features < sizes.key_size, columns < sizes.value_size
    q_start, k_start, v_start = locate_head(head, sizes)
    is_short = (count > 0) & (count <= SHORT_RUN_TOKENS)
    if OVERLAP and is_short:
        # The projection before this kernel hides the latency of all but its own result.
        slot, keys = tl.maximum(source, 0), tl.minimum(features, sizes.key_size - 1)
        for line in tl.static_range(0, COLUMNS, 32):
            prefetch(locate_memory(memories, slot, head, keys, tl.program_id(0) * COLUMNS + line, sizes))
        _prefetch_taps(weights, recent_inputs, slot, q_start + keys, sizes)
        _prefetch_taps(weights, recent_inputs, slot, k_start + keys, sizes)
        _prefetch_taps(
            weights, recent_inputs, slot, v_start + tl.minimum(columns, sizes.value_size - 1), sizes
        )
    await_inputs(OVERLAP)
    if not is_short:
        return

    inside = in_key[:, None] & in_value[None, :]
    cells = locate_memory(memories, source, head, features[:, None], columns[None, :], sizes)
    memory = tl.load(cells, inside & (source >= 0), 0.0)
    history = qkvz + first_row * sizes.width, recent_inputs, source, weights
    for token in range(count):
        row, is_live = first_row + token, token < count
        q = convolve(*history, token, is_live, q_start + features, in_key, sizes, True)
        k = convolve(*history, token, is_live, k_start + features, in_key, sizes, True)
        v = convolve(*history, token, is_live, v_start + columns, in_value, sizes, True)
        rate, log_decay = load_gates(ba, decay_rate, step_bias, row, is_live, head, sizes)
        q, k = to_unit_length(q)[:, None], to_unit_length(k)[:, None]
        memory *= tl.exp(log_decay)
        memory += k * (rate * (v - tl.sum(k * memory, 0)))[None, :]
        own = read + (row * sizes.value_heads + head) * sizes.value_size
        tl.store(own + columns, tl.sum(q * memory, 0), in_value)
    tl.store(
        locate_memory(memories, target, head, features[:, None], columns[None, :], sizes), memory, inside
    )


@triton.jit
def _prefetch_taps(
    weights: tl.tensor, recent_inputs: tl.tensor, slot: tl.tensor, channels: tl.tensor, sizes: tl.tuple
) -> None:
    """Neighbouring channels share cache lines, so they can take turns with the taps."""
    prefetch(weights + channels * sizes.taps)
    prefetch(
        recent_inputs + (slot * (sizes.taps - 1) + channels % (sizes.taps - 1)) * sizes.channels + channels
    )
