"""Where the CUDA kernel in `lookup.cu` is faster than Triton, and how its work is cut into blocks."""

from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from engine.kernels.gpu.launch import card_of, ceil_div, ceil_power_of_2
from engine.kernels.gpu.nvrtc import CudaKernel, can_compile
from engine.kernels.gpu.splits import new_parts, sum_parts
from engine_aqlm.layout import Layout

_KERNEL = CudaKernel(Path(__file__).with_name("lookup.cu"), "multiply")
_SPAN, _WARP_COLUMNS, _STEP_ROWS, _MOST_WARPS, _MOST_PARTS = 64, 256, 16, 16, 3
# Every slice reads every code: with more of them, gathering from the L2 cache is faster.
_MOST_SLICES = 5
# With fewer codes than this, copying a large codebook to every multiprocessor does not pay.
_CODES_WORTH_A_COPY = 1 << 20
# A block takes about as long to start as to multiply this many rows.
_START_ROWS = 64


class Plan(NamedTuple):
    layout: Layout
    constants: dict[str, int]
    table_bytes: int


def plan_for(layout: Layout, x: Tensor, tokens: int) -> Plan | None:
    """For matrices that each meet this many tokens. None where Triton does as well, or has to do."""
    if x.dtype == torch.float32 or x.data_ptr() % 16 or not can_compile(x.device):
        return None
    return _plan(layout, ceil_power_of_2(tokens), x.dtype, card_of(x.device).is_large)


@cache
def _plan(layout: Layout, tokens: int, dtype: torch.dtype, is_large_card: bool) -> Plan | None:
    scheme = layout.scheme
    books, entries, has_wide_codes = scheme.num_codebooks, 1 << scheme.code_bits, scheme.code_bits > 8
    # Each batch of 16 tokens repeats the look-ups, and small cards have slower tensor cores.
    most_tokens = 16 if has_wide_codes else 128 if is_large_card else 64
    if tokens > most_tokens or not _is_supported(layout):
        return None

    batch = next((size for size in (1, 8) if tokens <= size), 16)
    ways = 1 if has_wide_codes else 8
    exchange_bytes = 2 * _MOST_WARPS * _STEP_ROWS * max(batch, 4) * 4
    entry_bytes = ways * scheme.group_size * 2
    slices = ceil_div(entries * entry_bytes, ((227 if is_large_card else 99) << 10) - exchange_bytes)
    held = ceil_div(entries, 8 * slices) * 8  # whole cache lines
    if has_wide_codes and (slices > _MOST_SLICES or layout.rows * layout.num_groups < _CODES_WORTH_A_COPY):
        if tokens == 1:  # Triton gathers from global memory just as fast
            return None
        slices, held = 1, 0

    splits = ceil_div(layout.columns, _MOST_WARPS * _WARP_COLUMNS)
    constants = {
        "BFLOAT16": dtype == torch.bfloat16,
        "COLUMNS": layout.columns,
        "GROUP_SIZE": scheme.group_size,
        "BOOKS": books,
        "CODE_BITS": scheme.code_bits,
        "TOKENS": batch,
        "WARPS": ceil_div(layout.columns, splits * _WARP_COLUMNS),
        "HELD": held,
        "WAYS": ways,
        "SLICES": slices,
        "PARTIALS": slices * splits,
    }
    return Plan(layout, constants, held * entry_bytes)


def _is_supported(layout: Layout) -> bool:
    scheme = layout.scheme
    span_bytes = _SPAN // scheme.group_size * scheme.num_codebooks * ceil_div(scheme.code_bits, 8)
    return (
        scheme.num_codebooks in ((1,) if scheme.code_bits > 8 else (1, 2, 4, 8))
        and scheme.group_size >= 8
        and 4 <= span_bytes <= 32
        and layout.columns % _SPAN == 0
        and len(layout.part_ends) <= _MOST_PARTS
    )


def multiply(
    x: Tensor,
    plan: Plan,
    tensors: tuple[Tensor, ...],
    experts: Tensor | None = None,
    slots: Tensor | None = None,
) -> Tensor:
    """With `experts`, a row for each of them, by a plan for one token."""
    layout, constants, table_bytes = plan
    tokens, ends = len(x) if experts is None else experts.numel(), layout.part_ends
    partials, batches = constants["PARTIALS"], ceil_div(tokens, constants["TOKENS"])
    ranges, length = _cut_rows(ends, partials * batches, card_of(x.device).multiprocessors)
    out = new_parts(x, partials, tokens, layout.rows)
    _KERNEL.launch(
        constants,
        (partials, ranges, batches),
        32 * constants["WARPS"],
        *(x, *tensors, out),
        *(experts, slots, tokens // len(x), tokens),
        *(length, len(ends), *(*ends, layout.rows, layout.rows)[:_MOST_PARTS]),
        shared_bytes=table_bytes,
    )
    return sum_parts(out, x.dtype)


@cache
def _cut_rows(ends: tuple[int, ...], copies: int, multiprocessors: int) -> tuple[int, int]:
    """The number of ranges and their length that finish soonest, if each range takes `copies` blocks."""
    parts = [end - start for start, end in pairwise((0, *ends))]
    lengths = range(_STEP_ROWS, max(parts) + _STEP_ROWS, _STEP_ROWS)
    cuts = [(sum(ceil_div(part, rows) for part in parts), rows) for rows in lengths]
    return min(cuts, key=lambda cut: ceil_div(cut[0] * copies, multiprocessors) * (cut[1] + _START_ROWS))
