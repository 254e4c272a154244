"""Packs and unpacks the layout of `integers.py`, in plain torch."""

import torch
from torch import Tensor

from engine.kernels.integers import PLANES, RUN_WORDS, WORD_BITS, IntLayout, Tensors

__all__ = ["pack_codes"]


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """From uint8 `[rows, stored_columns]`."""
    low, *high = PLANES[bits]
    if not high:
        return _pack_plane(codes, low)
    return torch.cat([_pack_plane(codes & (1 << low) - 1, low), _pack_plane(codes >> low, *high)], dim=1)


def _pack_plane(codes: Tensor, width: int) -> Tensor:
    # A field of a run is eight bytes, which are quicker to shift as one integer.
    fields = codes.contiguous().view(torch.int64).view(len(codes), -1, 2, 8 // width)
    low, high = (_merge(half, width).view(torch.uint8).short() for half in fields.unbind(2))
    return low | high << 8


def _merge(fields: Tensor, width: int) -> Tensor:
    merged, *others = fields.unbind(2)
    for place, field in enumerate(others, start=1):
        merged = merged | field << place * width
    return merged.contiguous()


def unpack_codes(words: Tensor, bits: int) -> Tensor:
    """To int16 `[rows, stored_columns]`."""
    widths = PLANES[bits]
    planes = words.split([words.shape[1] * width // bits for width in widths], dim=1)
    low, *high = (_unpack_plane(plane, width) for plane, width in zip(planes, widths, strict=True))
    return low | high[0] << widths[0] if high else low


def _unpack_plane(words: Tensor, width: int) -> Tensor:
    shifts = torch.arange(0, WORD_BITS, width, dtype=words.dtype, device=words.device)[:, None]
    return (words.reshape(len(words), -1, 1, RUN_WORDS) >> shifts & (1 << width) - 1).flatten(1)


def dequantize(layout: IntLayout, tensors: Tensors, rows: slice | Tensor = slice(None)) -> Tensor:
    """Some rows of the matrix, in float32, with the columns in the order of the input features."""
    codes = unpack_codes(tensors["codes"][rows], layout.bits)
    codes = codes.view(len(codes), -1, RUN_WORDS)
    if layout.group_size is None:
        groups = tensors["groups"]
    else:
        groups = torch.arange(0, layout.stored_columns, RUN_WORDS, device=codes.device) // layout.group_size
    scales, zeros = (tensors[name][rows].index_select(1, groups)[:, :, None] for name in ("scales", "zeros"))
    stored = ((codes - zeros) * scales.float()).flatten(1)
    if not layout.is_reordered:
        return stored[:, : layout.columns]
    # The padding sorts first.
    return stored.index_select(1, tensors["order"].argsort()[-layout.columns :])
