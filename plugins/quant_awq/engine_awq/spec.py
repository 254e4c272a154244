"""The two ways in which AWQ packs its integers."""

from dataclasses import replace

import torch

from engine.plugin import Checkpoint, Module
from engine.plugin.bit_fields import PackedMatrix, count_words
from engine.plugin.integers import IntSource, IntSpec, count_groups
from engine.plugin.qweights import AWQ_BITS, find_awq_gemm
from engine_awq.config import AWQ, AwqConfig

# The gemv layout pads its zeros to a multiple of this many words, for these group sizes.
_GEMV_WORDS = {32: 4, 64: 2}


class AwqSpec(IntSpec):
    format = AWQ

    def __init__(self, module: Module, checkpoint: Checkpoint, config: AwqConfig) -> None:
        find = find_awq_gemm if config.version == "gemm" else _find_gemv
        super().__init__(module, checkpoint, find(module, checkpoint, config.group_size))


def _find_gemv(module: Module, checkpoint: Checkpoint, group_size: int) -> IntSource:
    name, rows = module.name, module.rows
    words = count_words(count_groups(module.columns, group_size), AWQ_BITS)
    words += -words % _GEMV_WORDS.get(group_size, 1)
    codes = PackedMatrix(f"{name}.qweight", AWQ_BITS, "columns", is_transposed=False)
    zeros = replace(codes, name=f"{name}.qzeros")
    checkpoint.expect(codes.name, (rows, count_words(module.columns, AWQ_BITS)), torch.int32)
    checkpoint.expect(zeros.name, (rows, words), torch.int32)
    scales = checkpoint.expect(f"{name}.scales", (rows, 8 * words), dummy=lambda noise: noise / 8)
    return IntSource(codes=codes, zeros=zeros, scales=scales, group_size=group_size)
