"""The two ways in which AWQ packs its integers."""

from dataclasses import replace

import torch

from engine.plugin import Checkpoint, Module
from engine.plugin.integers import IntSource, IntSpec, PackedMatrix, count_groups, count_words
from engine.plugin.qweights import RowPackedSpec
from engine_awq.config import AWQ

_BITS = 4
# The gemv layout pads its zeros to a multiple of this many words, for these group sizes.
_GEMV_WORDS = {32: 4, 64: 2}


class GemmSpec(RowPackedSpec):
    format = AWQ


class GemvSpec(IntSpec):
    format = AWQ

    def __init__(self, module: Module, checkpoint: Checkpoint, *, group_size: int) -> None:
        name, rows = module.name, module.rows
        words = count_words(count_groups(module.columns, group_size), _BITS)
        words += -words % _GEMV_WORDS.get(group_size, 1)
        codes = PackedMatrix(f"{name}.qweight", _BITS, "columns", is_transposed=False)
        zeros = replace(codes, name=f"{name}.qzeros")
        checkpoint.expect(codes.name, (rows, count_words(module.columns, _BITS)), torch.int32)
        checkpoint.expect(zeros.name, (rows, words), torch.int32)
        scales = checkpoint.expect(f"{name}.scales", (rows, 8 * words), dummy=lambda noise: noise / 8)
        source = IntSource(codes=codes, zeros=zeros, scales=scales, group_size=group_size)
        super().__init__(module, checkpoint, source)
