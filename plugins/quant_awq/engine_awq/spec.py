"""The two ways in which AWQ packs its integers."""

from dataclasses import replace

import torch
from torch import Tensor

from engine.plugin import Checkpoint, Module
from engine.plugin.bit_fields import PackedMatrix, count_words
from engine.plugin.integers import IntSource, IntSpec, count_groups
from engine_awq.config import AWQ, AwqConfig

# The gemv layout pads its zeros to a multiple of this many words, for these group sizes.
_GEMV_WORDS = {32: 4, 64: 2}


class AwqSpec(IntSpec):
    format = AWQ

    def __init__(self, module: Module, checkpoint: Checkpoint, config: AwqConfig) -> None:
        name, rows, columns, bits = module.name, module.rows, module.columns, config.bits
        groups = count_groups(columns, config.group_size)
        if config.version == "gemm":
            words = count_words(rows, bits)
            shapes, scales_shape = ((columns, words), (groups, words)), (groups, rows)
            codes = PackedMatrix(f"{name}.qweight", bits, "rows", is_transposed=True, unpack=_unpack_gemm)
        else:
            words = count_words(groups, bits)
            words += -words % _GEMV_WORDS.get(config.group_size, 1)
            shapes, scales_shape = ((rows, count_words(columns, bits)), (rows, words)), (rows, 8 * words)
            codes = PackedMatrix(f"{name}.qweight", bits, "columns", is_transposed=False)
        zeros = replace(codes, name=f"{name}.qzeros")
        for packed, shape in zip((codes, zeros), shapes, strict=True):
            checkpoint.expect(packed.name, shape, torch.int32)
        scales = checkpoint.expect(f"{name}.scales", scales_shape, dummy=lambda noise: noise / 8)
        source = IntSource(codes=codes, zeros=zeros, scales=scales, group_size=config.group_size)
        super().__init__(module, checkpoint, source)


def _unpack_gemm(words: Tensor, bits: int) -> Tensor:
    """A word holds its four even fields, and then its four odd ones."""
    fields = torch.arange(8, dtype=torch.int32, device=words.device)[:, None]
    shifts = bits * (fields // 2 + fields % 2 * 4)
    # The result is wanted transposed, and words are eight times quicker to transpose than fields.
    return ((words.T.contiguous()[:, None] >> shifts).to(torch.uint8) & (1 << bits) - 1).flatten(0, 1).T
