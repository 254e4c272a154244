"""The gated delta rule for short runs, token by token.

The columns of a memory do not depend on each other. A program holds some of one head's in its registers, so
they are read once and written once.
"""

import triton
import triton.language as tl

from engine.kernels.gpu.delta_inputs import (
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
from engine.kernels.gpu.launch import await_inputs, start_next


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
    READS_EARLY: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    start_next(OVERLAP)
    head = tl.program_id(1)
    first_row, count, source, target = read_run(runs, tl.program_id(2))
    if (count == 0) | (count > SHORT_RUN_TOKENS):
        await_inputs(OVERLAP)
        return

    # Only an earlier step writes states, so they can be read while the projection before this kernel runs.
    await_inputs(OVERLAP and not READS_EARLY)
    features, columns = tl.arange(0, FEATURES), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    in_key, in_value = features < sizes.key_size, columns < sizes.value_size
    cells, inside = (head, features[:, None], columns[None, :]), in_key[:, None] & in_value[None, :]
    memory = tl.load(locate_memory(memories, source, *cells, sizes), inside & (source >= 0), 0.0)
    decay_rate, step_bias = tl.exp(tl.load(log_decay_rates + head)), tl.load(step_biases + head)
    q_start, k_start, v_start = locate_head(head, sizes)
    history = qkvz + first_row * sizes.width, recent_inputs, source, weights
    for token in range(count):
        row, is_live = first_row + token, token < count
        q = convolve_earlier(*history, token, is_live, q_start + features, in_key, sizes, True)
        k = convolve_earlier(*history, token, is_live, k_start + features, in_key, sizes, True)
        v = convolve_earlier(*history, token, is_live, v_start + columns, in_value, sizes, True)
        q_tap = load_tap(weights, 0, q_start + features, in_key, sizes)
        k_tap = load_tap(weights, 0, k_start + features, in_key, sizes)
        v_tap = load_tap(weights, 0, v_start + columns, in_value, sizes)
        await_inputs(OVERLAP and READS_EARLY)

        inputs = qkvz + row * sizes.width
        q = silu(q + q_tap * tl.load(inputs + q_start + features, in_key, 0.0))
        k = silu(k + k_tap * tl.load(inputs + k_start + features, in_key, 0.0))
        v = silu(v + v_tap * tl.load(inputs + v_start + columns, in_value, 0.0))
        rate, log_decay = load_gates(ba, decay_rate, step_bias, row, is_live, head, sizes)
        q, k = to_unit_length(q)[:, None], to_unit_length(k)[:, None]
        memory *= tl.exp(log_decay)
        memory += k * (rate * (v - tl.sum(k * memory, 0)))[None, :]
        own = read + (row * sizes.value_heads + head) * sizes.value_size
        tl.store(own + columns, tl.sum(q * memory, 0), in_value)
    tl.store(locate_memory(memories, target, *cells, sizes), memory, inside)
