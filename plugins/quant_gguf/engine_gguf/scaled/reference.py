"""The layout of `layout.py`, read in plain torch."""

import torch
from torch import Tensor

from engine.kernels import Tensors
from engine_gguf.bit_planes import spread, transpose
from engine_gguf.scaled.layout import Layout, Scheme


def dequantize(layout: Layout, tensors: Tensors) -> Tensor:
    """The float32 matrix of these tensors, which may hold any number of rows."""
    scheme = layout.scheme
    values = torch.unflatten(_read_values(scheme, tensors), 1, (-1, scheme.span))
    # The last axis has the scale, and then any offset.
    spans = _read_scales(scheme, tensors["scales"]).unflatten(1, (layout.columns // scheme.block, 1, -1))
    if scheme.has_factors:
        factors = spread(tensors["factors"], 4, 1) if scheme.bits == 2 else tensors["factors"].flatten(1)
        spans = spans * factors.unflatten(1, (spans.shape[1], -1, spans.shape[3]))
    spans = spans.flatten(1, 2)
    values *= spans[..., :1]
    return (values.add_(spans[..., 1:]) if scheme.has_offsets else values).flatten(1)


def _read_values(scheme: Scheme, tensors: Tensors) -> Tensor:
    codes = _read_runs(tensors["codes"], scheme.low_bits)
    if scheme.bits == 8:
        return codes.view(torch.int8).float()
    if scheme.bits == 6:
        codes |= _read_runs(tensors["high_codes"], 2) << 4
    elif scheme.bits != scheme.low_bits:
        codes |= transpose(spread(tensors["high_codes"].view(torch.uint8), 1, 4), 8, 2) << scheme.low_bits
    if not scheme.table:
        return codes.float().sub_(scheme.zero)
    # Made on the device, where a copy from the host could not be captured in a graph.
    table = torch.cat([codes.new_full((1,), value, dtype=torch.float32) for value in scheme.table])
    return table[codes.int()]


def _read_runs(words: Tensor, bits: int) -> Tensor:
    return spread(transpose(words.view(torch.uint8), 8, 2), bits, 16)


def _read_scales(scheme: Scheme, scales: Tensor) -> Tensor:
    if scheme.scale_type == "e8m0":
        exponents = scales.int()
        return torch.where(scales < 2, 1 << exponents + 21, exponents - 1 << 23).view(torch.float32)
    if scheme.scale_type == "e4m3":
        # With its exponent's top bit clear, a float16 is 256 times smaller. ggml reads the NaN as zero.
        halves = ((scales.short() & 0x7F) << 7).view(torch.float16)
        return (halves.float() * 128).masked_fill_(scales == 0x7F, 0)
    return scales.float().flatten(1)
