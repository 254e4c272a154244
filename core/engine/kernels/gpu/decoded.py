"""Linear layers and embeddings with packed weights, of any format that has a tile decoder.

Few tokens meet each tile as it is decoded. For many, it is faster to decode once and call cuBLAS.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.gpu.block_product import (
    FLOAT32_BLOCKING,
    PACKED_BLOCKINGS,
    Blocking,
    blocking_for,
    launch_within_shared_memory,
    multiply_block,
    one_row_blocking,
)
from engine.kernels.gpu.launch import await_inputs, card_of, ceil_div, ceil_power_of_2
from engine.kernels.gpu.splits import new_parts, sum_parts
from engine.kernels.gpu.tile_decoder import TileDecoder

SCRATCH_BYTES = 128 << 20
_DECODED_ROWS, _DECODED_COLUMNS = tl.constexpr(16), tl.constexpr(256)
_LOOKED_UP_COLUMNS = tl.constexpr(1024)


def decoded_linear(x: Tensor, decoder: TileDecoder, tensors: tuple[Tensor, ...]) -> Tensor:
    """`linear` with the matrix that `decoder` reads from slot 0 of `tensors`."""
    x, tensors = x.contiguous(), tuple(tensor.contiguous() for tensor in tensors)
    blocking = _blocking(x, decoder)
    return _decode_first(x, decoder, tensors) if blocking is None else _fuse(x, decoder, tensors, blocking)


def decoded_lookup(
    token_ids: Tensor, decoder: TileDecoder, tensors: tuple[Tensor, ...], columns: int, dtype: torch.dtype
) -> Tensor:
    """These rows of the matrix in slot 0 of `tensors`. An id outside it gets the nearest row."""
    out = token_ids.new_empty((len(token_ids), columns), dtype=dtype)
    _lookup_kernel[(len(token_ids), ceil_div(columns, _LOOKED_UP_COLUMNS.value))](
        token_ids.contiguous(),
        tuple(tensor.contiguous() for tensor in tensors),
        out,
        DECODE=decoder.decode,
        constants=tuple(map(tl.constexpr, decoder.constants)),
        ROWS=decoder.num_rows,
        COLUMNS=columns,
        **card_of(out.device).options,
    )
    return out


def _blocking(x: Tensor, decoder: TileDecoder) -> Blocking | None:
    tokens, inputs = x.shape
    if tokens == 1:
        return one_row_blocking(inputs)
    if x.dtype == torch.float32:
        # cuBLAS would round, if the process has allowed it to.
        return FLOAT32_BLOCKING
    return blocking_for(tokens, PACKED_BLOCKINGS) if tokens <= decoder.most_fused_tokens else None


def _splits(x: Tensor, blocks: int, blocking: Blocking) -> int:
    """The largest power of two whose programs all run at once, for at least four steps each."""
    tokens, inputs = x.shape
    room = card_of(x.device).multiprocessors * (4 if blocking.rows <= 64 else 2)
    programs = blocks * ceil_div(ceil_power_of_2(tokens), blocking.rows)
    return ceil_power_of_2(max(min(room // programs, inputs // (4 * blocking.inputs)), 1) + 1) // 2


def _fuse(x: Tensor, decoder: TileDecoder, tensors: tuple[Tensor, ...], blocking: Blocking) -> Tensor:
    (tokens, inputs), outputs = x.shape, decoder.num_rows
    blocks = ceil_div(outputs, blocking.outputs)
    splits = _splits(x, blocks, blocking)
    parts = new_parts(x, splits, tokens, outputs)
    launch_within_shared_memory(
        _fused_kernel[(ceil_div(tokens, blocking.rows) * blocks, splits)],
        x,
        tensors,
        parts,
        tokens,
        DECODE=decoder.decode,
        constants=tuple(map(tl.constexpr, decoder.constants)),
        OUTPUTS=outputs,
        INPUTS=inputs,
        SPLITS=splits,
        **blocking.options,
        **card_of(x.device).options,
    )
    return sum_parts(parts, x.dtype)


def _decode_first(x: Tensor, decoder: TileDecoder, tensors: tuple[Tensor, ...]) -> Tensor:
    (tokens, inputs), outputs = x.shape, decoder.num_rows
    # Equal pieces, in whole tiles of cuBLAS.
    most_rows = max(SCRATCH_BYTES // (inputs * x.itemsize) // 256, 1) * 256
    step = ceil_div(outputs, 256 * ceil_div(outputs, most_rows)) * 256
    out, scratch = x.new_empty((tokens, outputs)), x.new_empty((min(step, outputs), inputs))
    for first in range(0, outputs, step):
        piece = scratch[: outputs - first]
        _decode_kernel[(ceil_div(len(piece), _DECODED_ROWS.value), ceil_div(inputs, _DECODED_COLUMNS.value))](
            tensors,
            piece,
            first,
            len(piece),
            DECODE=decoder.decode,
            constants=tuple(map(tl.constexpr, decoder.constants)),
            INPUTS=inputs,
            **card_of(x.device).options,
        )
        with _float32_sums(x.dtype):
            torch.mm(x, piece.T, out=out[:, first : first + step])
    return out


@contextmanager
def _float32_sums(dtype: torch.dtype) -> Iterator[None]:
    """By default, torch lets cuBLAS add up the parts of a split product in 16 bits."""
    settings = torch.backends.cuda.matmul
    name = f"allow_{'fp16' if dtype == torch.float16 else 'bf16'}_reduced_precision_reduction"
    with ExitStack() as stack:
        if getattr(settings, name):
            stack.callback(setattr, settings, name, True)
            setattr(settings, name, False)
        yield


@triton.jit(do_not_specialize=["num_rows"])
def _fused_kernel(
    x: tl.tensor,
    tensors: tl.tuple,
    parts: tl.tensor,
    num_rows: tl.tensor,
    DECODE: tl.constexpr,
    constants: tl.tuple,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    WEIGHT_LEADS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    # The tiles of tokens run abreast, so that they share the weights in the L2 cache.
    tiles = tl.cdiv(num_rows, BLOCK_ROWS)
    rows = (tl.program_id(0) % tiles).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    outputs = (tl.program_id(0) // tiles).to(tl.int64) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)[:, None]
    read = outputs if OUTPUTS % BLOCK_OUTPUTS == 0 else tl.minimum(outputs, OUTPUTS - 1)
    is_live, slot, split = rows < num_rows, tl.zeros([], tl.int64), tl.program_id(1)
    sums = multiply_block(
        x,
        rows,
        is_live,
        tensors,
        slot,
        read,
        DECODE,
        constants,
        INPUTS,
        BLOCK_INPUTS,
        WEIGHT_LEADS,
        split,
        SPLITS,
    )
    places = (split * num_rows + rows[None, :]) * OUTPUTS + outputs
    tl.store(parts + places, sums, (outputs < OUTPUTS) & is_live[None, :])


@triton.jit(do_not_specialize=["first_row", "num_rows"])
def _decode_kernel(
    tensors: tl.tuple,
    out: tl.tensor,
    first_row: tl.tensor,
    num_rows: tl.tensor,
    DECODE: tl.constexpr,
    constants: tl.tuple,
    INPUTS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    rows = tl.program_id(0).to(tl.int64) * _DECODED_ROWS + tl.arange(0, _DECODED_ROWS)[:, None]
    read, start = first_row + tl.minimum(rows, num_rows - 1), tl.program_id(1) * _DECODED_COLUMNS
    tile = DECODE(tensors, tl.zeros([], tl.int64), read, start, _DECODED_COLUMNS, *constants)
    columns = start + tl.arange(0, _DECODED_COLUMNS)[None, :]
    tl.store(out + rows * INPUTS + columns, tile, (rows < num_rows) & (columns < INPUTS))


@triton.jit(do_not_specialize=["token_ids"])
def _lookup_kernel(
    token_ids: tl.tensor,
    tensors: tl.tuple,
    out: tl.tensor,
    DECODE: tl.constexpr,
    constants: tl.tuple,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    token, start = tl.program_id(0).to(tl.int64), tl.program_id(1) * _LOOKED_UP_COLUMNS
    row = tl.minimum(tl.maximum(tl.load(token_ids + token).to(tl.int64), 0), ROWS - 1)
    tile = DECODE(tensors, tl.zeros([], tl.int64), row[None, None], start, _LOOKED_UP_COLUMNS, *constants)
    columns = start + tl.arange(0, _LOOKED_UP_COLUMNS)[None, :]
    tl.store(out + token * COLUMNS + columns, tile, columns < COLUMNS)
