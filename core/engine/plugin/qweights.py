"""Two layouts of `qweight`, `qzeros` and `scales` that many quantizers write.

In both, each tensor has the inputs or their groups first, and a word of zeros holds neighbouring rows.
"""

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor

from engine.errors import CheckpointError, UnsupportedError
from engine.plugin.bit_fields import PackedMatrix, count_words, unpack_fields
from engine.plugin.checkpoint import Checkpoint, TensorInfo
from engine.plugin.integers import IntSource, IntSpec, count_groups, expect_group_index
from engine.plugin.weights import Module

__all__ = ["ColumnPackedSpec", "RowPackedSpec"]

_ROW_PACKED_BITS = 4
# Fewer might all be alike by chance.
_ENOUGH_ZEROS = 32


class ColumnPackedSpec(IntSpec):
    """A word of codes holds neighbouring columns, lowest bits first. `g_idx` may give each column's group.

    Some writers *lower* the zeros: they store each less one.
    """

    zeros_entry: ClassVar[str]
    """The entry of the config that says whether they are lowered."""
    zeros_values: ClassVar[tuple[str, str]]
    """Its value if they are, and if they are not."""

    def __init__(
        self,
        module: Module,
        checkpoint: Checkpoint,
        *,
        bits: int,
        group_size: int,
        has_lowered_zeros: bool,
        is_symmetric: bool,
        is_shuffled: bool = False,
    ) -> None:
        if module.kind == "embedding":
            raise UnsupportedError(
                f"{checkpoint.name} has its embedding in the {self.format.name} format, which is not "
                "supported. Use another export."
            )
        self._is_symmetric, self._has_lowered_zeros = is_symmetric, has_lowered_zeros
        rows, columns, groups = module.rows, module.columns, count_groups(module.columns, group_size)
        codes = PackedMatrix(f"{module.name}.qweight", bits, "columns", is_transposed=True)
        # Some writers pad the last group.
        padded, stored = (count_words(groups * group_size, bits), rows), checkpoint.tensors.get(codes.name)
        shape = padded if stored and stored.shape == padded else (count_words(columns, bits), rows)
        checkpoint.expect(codes.name, shape, torch.int32)
        unpack_zeros = _unpack_lowered if has_lowered_zeros else unpack_fields
        zeros, scales = _expect_groups(module, checkpoint, bits, groups, unpack_zeros)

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
        # Symmetric zeros are the middle code, so reading them in the wrong way shows.
        misread = 2 ** (self.source.codes.bits - 1) + (1 if self._has_lowered_zeros else -1)
        if self._is_symmetric and zeros.numel() >= _ENOUGH_ZEROS and (zeros == misread).all():
            stated, found = self.zeros_values if self._has_lowered_zeros else reversed(self.zeros_values)
            fix = {"quantization_config": {self.zeros_entry: found}}
            raise CheckpointError(
                f"Tensor {self.module.name}.qzeros of {self.checkpoint.name} holds the zeros of {found}, "
                f"but the config says {stated}. Pass hf_overrides={fix}."
            )
        return scales, zeros


class RowPackedSpec(IntSpec):
    """A word of codes or of zeros holds eight neighbouring rows: the four even ones, and then the odd."""

    def __init__(self, module: Module, checkpoint: Checkpoint, *, group_size: int) -> None:
        bits, groups = _ROW_PACKED_BITS, count_groups(module.columns, group_size)
        codes = PackedMatrix(
            f"{module.name}.qweight", bits, "rows", is_transposed=True, unpack=_unpack_even_first
        )
        checkpoint.expect(codes.name, (module.columns, count_words(module.rows, bits)), torch.int32)
        zeros, scales = _expect_groups(module, checkpoint, bits, groups, _unpack_even_first)
        source = IntSource(codes=codes, zeros=zeros, scales=scales, group_size=group_size)
        super().__init__(module, checkpoint, source)


def _expect_groups(
    module: Module, checkpoint: Checkpoint, bits: int, groups: int, unpack: Callable[[Tensor, int], Tensor]
) -> tuple[PackedMatrix, TensorInfo]:
    """The zeros and the scales."""
    name, rows = module.name, module.rows
    zeros = PackedMatrix(f"{name}.qzeros", bits, "rows", is_transposed=True, unpack=unpack)
    checkpoint.expect(zeros.name, (groups, count_words(rows, bits)), torch.int32)
    scales = checkpoint.expect(f"{name}.scales", (groups, rows), dummy=lambda noise: noise / 2 ** (bits - 1))
    return zeros, scales


def _unpack_lowered(words: Tensor, bits: int) -> Tensor:
    """Except at 3 bits, a zero of 0 borrowed from its neighbour."""
    if bits == 3:
        return unpack_fields(words, bits) + 1 & 7
    return unpack_fields(words + sum(1 << shift for shift in range(0, 32, bits)), bits)


def _unpack_even_first(words: Tensor, bits: int) -> Tensor:
    fields = torch.arange(8, dtype=torch.int32, device=words.device)[:, None]
    shifts = bits * (fields // 2 + fields % 2 * 4)
    # The result is wanted transposed, and words are eight times quicker to transpose than fields.
    return ((words.T.contiguous()[:, None] >> shifts).to(torch.uint8) & (1 << bits) - 1).flatten(0, 1).T
