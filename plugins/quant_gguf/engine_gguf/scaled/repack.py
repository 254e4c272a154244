"""From ggml's blocks to the layout of `layout.py`."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor

from engine_gguf.bit_planes import gather, interleave, spread, transpose
from engine_gguf.scaled.layout import SCHEMES


class _Fields(NamedTuple):
    """Each is `[rows, blocks, bytes]`. Codes have a byte for each column."""

    codes: Tensor
    scales: Tensor
    high_codes: Tensor | None = None
    factors: Tensor | None = None


def repack(type_name: str, stored: Tensor) -> dict[str, Tensor]:
    """`stored` is uint8, with a row of blocks for each row of the matrix."""
    scheme, (_, block_bytes) = SCHEMES[type_name], GGML_QUANT_SIZES[GGMLQuantizationType[type_name]]
    fields = _READERS[type_name](stored.unflatten(1, (-1, block_bytes)))
    # Copies, because a view would be unaligned, and would keep the blocks alive.
    codes, scales, high, factors = (
        each if each is None else each.clone(memory_format=torch.contiguous_format).flatten(1)
        for each in fields
    )
    assert codes is not None and scales is not None
    tensors = {"codes": _pack_runs(codes, scheme.low_bits)}
    if high is not None:
        tensors["high_codes"] = _pack_runs(high, 2) if scheme.bits == 6 else _pack_last_bits(high)
    pairs = (-1, 2) if scheme.has_offsets else (-1,)
    scales = scales.view(torch.float16) if scheme.scale_type == "float16" else scales
    tensors["scales"] = scales.unflatten(1, pairs)
    if factors is not None:
        tensors["factors"] = factors if scheme.bits == 2 else factors.view(torch.int8).unflatten(1, pairs)
    return tensors


def _pack_runs(codes: Tensor, bits: int) -> Tensor:
    return interleave(gather(codes, bits, 16))


def _pack_last_bits(bits: Tensor) -> Tensor:
    return gather(interleave(bits).view(torch.uint8), 1, 4).view(torch.int32)


def _read_plain(blocks: Tensor, scale_bytes: int, stretch: int = 16) -> _Fields:
    return _Fields(spread(blocks[..., scale_bytes:], 4, stretch), blocks[..., :scale_bytes])


def _read_q5(blocks: Tensor) -> _Fields:
    return _Fields(spread(blocks[..., -16:], 4, 16), blocks[..., :-20], spread(blocks[..., -20:-16], 1, 1))


def _read_q8(blocks: Tensor) -> _Fields:
    return _Fields(blocks[..., 2:], blocks[..., :2])


def _read_q2_k(blocks: Tensor) -> _Fields:
    factors, codes, scales = blocks.split([16, 64, 4], -1)
    return _Fields(spread(codes, 2, 32), _negate_offsets(scales), factors=factors)


def _read_q3_k(blocks: Tensor) -> _Fields:
    high, codes, low_factors, high_factors, scales = blocks.split([32, 64, 8, 4, 2], -1)
    factors = (spread(low_factors, 4, 8) | spread(high_factors, 2, 4) << 4) - 32
    return _Fields(spread(codes, 2, 32), scales, spread(high, 1, 32), factors)


def _read_q4_k(blocks: Tensor) -> _Fields:
    # The first four spans have a byte for each factor. The others' top bits ride in those bytes.
    early, late = blocks[..., 4:12], spread(blocks[..., 12:16], 4, 4)
    halves = (transpose(half, 2, 4) for half in (early & 63, late | early >> 6 << 4))
    codes = spread(blocks[..., -128:], 4, 32)
    return _Fields(codes, _negate_offsets(blocks[..., :4]), factors=torch.cat(tuple(halves), -1))


def _read_q5_k(blocks: Tensor) -> _Fields:
    return _read_q4_k(blocks)._replace(high_codes=spread(blocks[..., 16:48], 1, 32))


def _read_q6_k(blocks: Tensor) -> _Fields:
    codes, high, factors, scales = blocks.split([128, 64, 16, 2], -1)
    return _Fields(spread(codes, 4, 64), scales, spread(high, 2, 32), factors)


def _read_iq4_xs(blocks: Tensor) -> _Fields:
    scales, high_factors, low_factors, codes = blocks.split([2, 2, 4, 128], -1)
    factors = (spread(low_factors, 4, 1) | spread(high_factors, 2, 1) << 4) - 32
    return _Fields(spread(codes, 4, 16), scales, factors=factors)


def _read_tq2(blocks: Tensor) -> _Fields:
    return _Fields(spread(blocks[..., :64], 2, 32), blocks[..., 64:])


def _negate_offsets(pairs: Tensor) -> Tensor:
    """The K types subtract theirs."""
    return torch.cat([pairs[..., :3], pairs[..., 3:] ^ 0x80], -1)


_READERS: dict[str, Callable[[Tensor], _Fields]] = {
    "Q4_0": partial(_read_plain, scale_bytes=2),
    "Q4_1": partial(_read_plain, scale_bytes=4),
    "Q5_0": _read_q5,
    "Q5_1": _read_q5,
    "Q8_0": _read_q8,
    "Q2_K": _read_q2_k,
    "Q3_K": _read_q3_k,
    "Q4_K": _read_q4_k,
    "Q5_K": _read_q5_k,
    "Q6_K": _read_q6_k,
    "IQ4_NL": partial(_read_plain, scale_bytes=2),
    "IQ4_XS": _read_iq4_xs,
    "MXFP4": partial(_read_plain, scale_bytes=1),
    "NVFP4": partial(_read_plain, scale_bytes=4, stretch=8),
    "TQ2_0": _read_tq2,
}
