"""GPTQ's tensors, and its two ways of storing zeros."""

import torch
from torch import Tensor

from engine.plugin import Checkpoint, CheckpointError, Module, UnsupportedError
from engine.plugin.bit_fields import PackedMatrix, count_words, unpack_fields
from engine.plugin.integers import IntSource, IntSpec, count_groups
from engine_gptq.config import GPTQ, GptqConfig

# Fewer might all be alike by chance.
_ENOUGH_ZEROS = 32


class GptqSpec(IntSpec):
    format = GPTQ

    def __init__(self, module: Module, checkpoint: Checkpoint, config: GptqConfig) -> None:
        name, rows, columns, precision = module.name, module.rows, module.columns, config.precision_of(module)
        if module.kind == "embedding":
            raise UnsupportedError(
                f"{checkpoint.name} has its embedding in GPTQ, which is not supported. Use another export."
            )
        self._is_symmetric, self._is_v1 = precision.sym, config.checkpoint_format == "gptq"
        bits, groups = precision.bits, count_groups(columns, precision.group_size)
        codes = PackedMatrix(f"{name}.qweight", bits, "columns", is_transposed=True)
        unpack_zeros = _unpack_v1_zeros if self._is_v1 else unpack_fields
        zeros = PackedMatrix(f"{name}.qzeros", bits, "rows", is_transposed=True, unpack=unpack_zeros)
        checkpoint.expect(codes.name, (count_words(columns, bits), rows), torch.int32)
        checkpoint.expect(zeros.name, (groups, count_words(rows, bits)), torch.int32)
        scales = checkpoint.expect(
            f"{name}.scales", (groups, rows), dummy=lambda noise: noise / 2 ** (bits - 1)
        )

        def shuffle_groups(noise: Tensor) -> Tensor:
            # Modules that read the same input are shuffled alike.
            order = torch.randperm(columns, generator=torch.Generator().manual_seed(0), device="cpu")
            return order // precision.group_size

        index, is_shuffled = None, precision.desc_act and groups > 1
        # Old files have no index at all. If others have theirs, this one may well be shuffled.
        if "g_idx" in checkpoint.last_names or is_shuffled:
            stored = checkpoint.tensors.get(f"{name}.g_idx")
            dtype = torch.int64 if stored and stored.dtype == torch.int64 else torch.int32
            index = checkpoint.expect(f"{name}.g_idx", (columns,), dtype, dummy=shuffle_groups)
        source = IntSource(
            codes=codes,
            zeros=zeros,
            scales=scales,
            group_size=precision.group_size,
            group_index=index,
            is_shuffled=is_shuffled,
        )
        super().__init__(module, checkpoint, source)

    def read_groups(self, rows: range, groups: range, device: torch.device) -> tuple[Tensor, Tensor]:
        scales, zeros = super().read_groups(rows, groups, device)
        # Symmetric zeros are the middle code, so reading them as the wrong version shows.
        misread = 2 ** (self.source.zeros.bits - 1) + (1 if self._is_v1 else -1)
        if self._is_symmetric and zeros.numel() >= _ENOUGH_ZEROS and (zeros == misread).all():
            stated, found = ("gptq", "gptq_v2") if self._is_v1 else ("gptq_v2", "gptq")
            fix = {"quantization_config": {"checkpoint_format": found}}
            raise CheckpointError(
                f"Tensor {self.source.zeros.name} of {self.checkpoint.name} holds the zeros of {found}, "
                f"but the config says {stated}. Pass hf_overrides={fix}."
            )
        return scales, zeros


def _unpack_v1_zeros(words: Tensor, bits: int) -> Tensor:
    """Version 1 stores each zero less one. Except at 3 bits, a zero of 0 borrowed from its neighbour."""
    if bits == 3:
        return unpack_fields(words, bits) + 1 & 7
    return unpack_fields(words + sum(1 << shift for shift in range(0, 32, bits)), bits)
