"""A Gated DeltaNet layer: two launches for a step without long runs, and three more for one with them.

Short runs (`delta_steps.py`) and long ones (`delta_tiles.py`) update their memories, and leave what their
queries read. Many programs share a head's convolution state, and a head's norm spans several, so the last
kernel advances the one and applies the other.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.gpu.delta_inputs import load_inputs, read_run, silu
from engine.kernels.gpu.delta_steps import step_kernel
from engine.kernels.gpu.delta_tiles import convolve_kernel, scan_kernel, solve_kernel
from engine.kernels.gpu.launch import await_inputs, card_of, ceil_div, ceil_power_of_2, start_next
from engine.kernels.layout import LONG_TILE_TOKENS, TokenLayout
from engine.kernels.recurrence import DeltaRule, DeltaSizes, StateCache

_STEP_COLUMNS, _CONVOLVED_ROWS, _FINISH_BLOCK = 32, 8, 512
# Programs that start after the projection has finished would only wait for memory twice.
_MOST_EARLY_TOKENS = 2
# A graph has room for far more long runs than a step has, and even an idle program of the scan takes time.
_RUNS_ABREAST = 8


def delta_rule(qkvz: Tensor, ba: Tensor, rule: DeltaRule, cache: StateCache, layout: TokenLayout) -> Tensor:
    sizes, tokens, num_runs = DeltaSizes.of(rule, cache), len(qkvz), len(cache.runs)
    options = card_of(qkvz.device).options
    read = qkvz.new_empty((tokens, sizes.value_heads * sizes.value_size), dtype=torch.float32)
    columns = min(_STEP_COLUMNS, _padded(sizes.value_size))
    step_kernel[ceil_div(sizes.value_size, columns), sizes.value_heads, num_runs](
        qkvz,
        ba,
        read,
        rule.convolution,
        rule.log_decay_rates,
        rule.step_biases,
        *cache.tensors,
        cache.runs,
        _as_constants(sizes),
        FEATURES=_padded(sizes.key_size),
        COLUMNS=columns,
        READS_EARLY=tokens <= _MOST_EARLY_TOKENS,
        num_warps=2,
        num_stages=1,
        **options,
    )
    if len(layout.long_tiles):
        _read_long_runs(qkvz, ba, read, rule, cache, layout.long_tiles)

    out, block = torch.empty_like(read, dtype=qkvz.dtype), max(_FINISH_BLOCK, _padded(sizes.value_size))
    heads = block // _padded(sizes.value_size)
    programs = num_runs * ceil_div(sizes.channels, block) + tokens * ceil_div(sizes.value_heads, heads)
    _finish_kernel[(programs,)](
        qkvz,
        read,
        out,
        rule.norm,
        cache.tensors[0],
        cache.runs,
        layout.sequences,
        num_runs,
        # Queries were not divided by the root of their size, which the norm undoes but for this.
        float(rule.eps * sizes.key_size),
        _as_constants(sizes),
        BLOCK=block,
        HEADS=heads,
        **options,
    )
    return out


def _read_long_runs(
    qkvz: Tensor, ba: Tensor, read: Tensor, rule: DeltaRule, cache: StateCache, tiles: Tensor
) -> None:
    sizes, (recent_inputs, memories), card = DeltaSizes.of(rule, cache), cache.tensors, card_of(qkvz.device)
    constants, features, heads = _as_constants(sizes), _padded(sizes.key_size), sizes.value_heads
    is_float32 = qkvz.dtype == torch.float32
    # Where keys repeat, a tile's updates cancel each other, and bfloat16 would leave little but their errors.
    qkv = qkvz.new_empty((len(qkvz), sizes.channels), dtype=torch.float32 if is_float32 else torch.float16)
    convolve_kernel[2 * sizes.key_heads + heads, LONG_TILE_TOKENS // _CONVOLVED_ROWS, len(tiles)](
        qkvz,
        qkv,
        rule.convolution,
        recent_inputs,
        cache.runs,
        tiles,
        constants,
        ROWS=_CONVOLVED_ROWS,
        FEATURES=max(features, _padded(sizes.value_size)),
        num_warps=2,
        **card.options,
    )
    mixers = qkv.new_empty((len(qkvz), heads, 2, LONG_TILE_TOKENS))
    decays = read.new_empty((len(qkvz), heads, 2))
    # Without tensor cores a product takes many registers, of which the compiler would grant few.
    most_registers = 255 if is_float32 else None
    solve_kernel[heads, len(tiles)](
        qkv,
        ba,
        mixers,
        decays,
        rule.log_decay_rates,
        rule.step_biases,
        tiles,
        constants,
        FEATURES=16 if is_float32 else features,
        num_warps=8 if is_float32 else 4,
        maxnreg=most_registers,
        **card.options,
    )
    columns, warps, stages = (16, 8, 1) if is_float32 else (64, 4, 3) if card.is_large else (32, 4, 2)
    columns = min(columns, _padded(sizes.value_size))
    scan_kernel[ceil_div(sizes.value_size, columns), heads, min(len(tiles), _RUNS_ABREAST)](
        qkv,
        mixers,
        decays,
        read,
        memories,
        cache.runs,
        len(cache.runs),
        constants,
        FEATURES=features,
        COLUMNS=columns,
        num_warps=warps,
        num_stages=stages,
        maxnreg=most_registers,
        **card.options,
    )


def _padded(size: int) -> int:
    """Tensor cores take no side under 16."""
    return max(ceil_power_of_2(size), 16)


@cache
def _as_constants(sizes: DeltaSizes) -> DeltaSizes:
    return DeltaSizes(*map(tl.constexpr, sizes))


@triton.jit(do_not_specialize=["runs", "sequences", "num_runs"])
def _finish_kernel(
    qkvz: tl.tensor,
    read: tl.tensor,
    out: tl.tensor,
    norm: tl.tensor,
    recent_inputs: tl.tensor,
    runs: tl.tensor,
    sequences: tl.tensor,
    num_runs: tl.tensor,
    eps: tl.tensor,
    sizes: tl.tuple,
    BLOCK: tl.constexpr,
    HEADS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The first programs take a block of a run's channels each, and the others some heads of a row."""
    RUN_PARTS: tl.constexpr = (sizes.channels + BLOCK - 1) // BLOCK
    ROW_PARTS: tl.constexpr = (sizes.value_heads + HEADS - 1) // HEADS
    start_next(OVERLAP)
    program = tl.program_id(0)
    if program < num_runs * RUN_PARTS:
        first_row, count, source, target = read_run(runs, program // RUN_PARTS)
        await_inputs(OVERLAP)
        KEPT: tl.constexpr = sizes.taps - 1
        places = tl.arange(0, triton.next_power_of_2(KEPT))[:, None]
        channels = program % RUN_PARTS * BLOCK + tl.arange(0, BLOCK)[None, :]
        is_kept = (places < KEPT) & (channels < sizes.channels) & (count > 0)
        run_inputs = qkvz + first_row * sizes.width
        kept = load_inputs(
            run_inputs, recent_inputs, source, count - KEPT + places, channels, is_kept, sizes, True
        )
        # One thread may overwrite what another moves.
        tl.debug_barrier()
        tl.store(recent_inputs + (target * KEPT + places) * sizes.channels + channels, kept, is_kept)
    else:
        program -= num_runs * RUN_PARTS
        row = (program // ROW_PARTS).to(tl.int64)
        heads = program % ROW_PARTS * HEADS + tl.arange(0, HEADS)[:, None]
        columns = tl.arange(0, BLOCK // HEADS)[None, :]
        offsets = heads * sizes.value_size + columns
        inside = (heads < sizes.value_heads) & (columns < sizes.value_size)
        gain = tl.load(norm + columns, columns < sizes.value_size, 0.0)
        is_real = inside & (tl.load(sequences + row) >= 0)
        await_inputs(OVERLAP)
        z = tl.load(qkvz + row * sizes.width + sizes.channels + offsets, is_real, 0.0).to(tl.float32)
        offsets += row * (sizes.value_heads * sizes.value_size)
        x = tl.load(read + offsets, is_real, 0.0)
        x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / sizes.value_size + eps)
        tl.store(out + offsets, x * gain * silu(z), inside)
