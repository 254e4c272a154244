"""The layouts of `qweight`, `qzeros` and `scales` that AutoGPTQ and AutoAWQ began, and others write too."""

from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor

from engine.errors import CheckpointError, UnsupportedError
from engine.plugin.bit_fields import PackedMatrix, count_words, unpack_fields
from engine.plugin.checkpoint import Checkpoint
from engine.plugin.integers import IntSource, IntSpec, count_groups, expect_group_index
from engine.plugin.weights import Module

AWQ_BITS = 4
# Fewer might all be alike by chance.
_ENOUGH_ZEROS = 32


class GptqLayoutSpec(IntSpec):
    """GPTQ's layout has two versions: the first stores each zero less one."""

    version_entry: ClassVar[str]
    """The entry of the config that says which."""
    version_names: ClassVar[tuple[str, str]]

    def __init__(
        self,
        module: Module,
        checkpoint: Checkpoint,
        *,
        bits: int,
        group_size: int,
        is_v1: bool,
        is_symmetric: bool,
        is_shuffled: bool = False,
    ) -> None:
        if module.kind == "embedding":
            raise UnsupportedError(
                f"{checkpoint.name} has its embedding in GPTQ, which is not supported. Use another export."
            )
        self._is_symmetric, self._is_v1 = is_symmetric, is_v1
        name, rows, columns = module.name, module.rows, module.columns
        groups = count_groups(columns, group_size)
        codes = PackedMatrix(f"{name}.qweight", bits, "columns", is_transposed=True)
        unpack_zeros = _unpack_v1_zeros if is_v1 else unpack_fields
        zeros = PackedMatrix(f"{name}.qzeros", bits, "rows", is_transposed=True, unpack=unpack_zeros)
        # AutoRound may pad the last group.
        padded, stored = (count_words(groups * group_size, bits), rows), checkpoint.tensors.get(codes.name)
        shape = padded if stored and stored.shape == padded else (count_words(columns, bits), rows)
        checkpoint.expect(codes.name, shape, torch.int32)
        checkpoint.expect(zeros.name, (groups, count_words(rows, bits)), torch.int32)
        scales = checkpoint.expect(
            f"{name}.scales", (groups, rows), dummy=lambda noise: noise / 2 ** (bits - 1)
        )

        index, is_shuffled = None, is_shuffled and groups > 1
        # Old files have no index at all. If others have theirs, this one may well be shuffled.
        if "g_idx" in checkpoint.last_names or is_shuffled:
            index = expect_group_index(module, checkpoint, "g_idx", group_size)
        source = IntSource(
            codes=codes,
            zeros=zeros,
            scales=scales,
            group_size=group_size,
            group_index=index,
            is_shuffled=is_shuffled,
        )
        super().__init__(module, checkpoint, source)

    def read_groups(self, rows: range, groups: range, device: torch.device) -> tuple[Tensor, Tensor]:
        scales, zeros = super().read_groups(rows, groups, device)
        # Symmetric zeros are the middle code, so reading them as the wrong version shows.
        misread = 2 ** (self.source.codes.bits - 1) + (1 if self._is_v1 else -1)
        if self._is_symmetric and zeros.numel() >= _ENOUGH_ZEROS and (zeros == misread).all():
            stated, found = self.version_names if self._is_v1 else reversed(self.version_names)
            fix = {"quantization_config": {self.version_entry: found}}
            raise CheckpointError(
                f"Tensor {self.module.name}.qzeros of {self.checkpoint.name} holds the zeros of {found}, "
                f"but the config says {stated}. Pass hf_overrides={fix}."
            )
        return scales, zeros


def find_awq_gemm(module: Module, checkpoint: Checkpoint, group_size: int) -> IntSource:
    """AWQ's usual layout."""
    name, words = module.name, count_words(module.rows, AWQ_BITS)
    groups = count_groups(module.columns, group_size)
    codes = PackedMatrix(f"{name}.qweight", AWQ_BITS, "rows", is_transposed=True, unpack=_unpack_gemm)
    zeros = replace(codes, name=f"{name}.qzeros")
    checkpoint.expect(codes.name, (module.columns, words), torch.int32)
    checkpoint.expect(zeros.name, (groups, words), torch.int32)
    scales = checkpoint.expect(f"{name}.scales", (groups, module.rows), dummy=lambda noise: noise / 8)
    return IntSource(codes=codes, zeros=zeros, scales=scales, group_size=group_size)


def _unpack_v1_zeros(words: Tensor, bits: int) -> Tensor:
    """Except at 3 bits, a zero of 0 borrowed from its neighbour."""
    if bits == 3:
        return unpack_fields(words, bits) + 1 & 7
    return unpack_fields(words + sum(1 << shift for shift in range(0, 32, bits)), bits)


def _unpack_gemm(words: Tensor, bits: int) -> Tensor:
    """A word holds its four even fields, and then its four odd ones."""
    fields = torch.arange(8, dtype=torch.int32, device=words.device)[:, None]
    shifts = bits * (fields // 2 + fields % 2 * 4)
    # The result is wanted transposed, and words are eight times quicker to transpose than fields.
    return ((words.T.contiguous()[:, None] >> shifts).to(torch.uint8) & (1 << bits) - 1).flatten(0, 1).T
