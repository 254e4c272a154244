"""Where compressed-tensors keeps FP8, and integers that are packed or have a byte each."""

import math

import torch
from torch import Tensor

from engine.plugin import Checkpoint, Module, TensorInfo, WeightSpec
from engine.plugin.fp8 import Fp8Spec, ScaleBlock, ignore_activation_scales, is_fp8
from engine.plugin.integers import (
    IntSource,
    IntSpec,
    PackedMatrix,
    SignedMatrix,
    count_groups,
    count_words,
    expect_group_index,
)
from engine_compressed_tensors.config import COMPRESSED_TENSORS, CompressedTensorsConfig
from engine_compressed_tensors.schemes import Grid

_BYTE_BITS = 8


class FloatSpec(Fp8Spec):
    format = COMPRESSED_TENSORS


class IntegerSpec(IntSpec):
    format = COMPRESSED_TENSORS

    def __init__(self, module: Module, checkpoint: Checkpoint, grid: Grid) -> None:
        self._has_one_scale, group_size = grid.block[0] < 0, grid.block[1]
        scales = f"{module.name}.weight_scale"
        shape = (1,) if self._has_one_scale else _count_blocks(module, grid)
        codes = _find_codes(module, checkpoint, grid.num_bits)
        has_zeros = not grid.symmetric or _stored(module, checkpoint, "weight_zero_point")
        index = None
        if grid.is_shuffled or _stored(module, checkpoint, "weight_g_idx"):
            index = expect_group_index(module, checkpoint, "weight_g_idx", group_size)
        source = IntSource(
            codes=codes,
            zeros=_find_zeros(module, checkpoint, shape, codes.bits) if has_zeros else None,
            scales=checkpoint.expect(
                scales,
                _as_stored(checkpoint, scales, shape),
                dummy=lambda noise: noise / 2 ** (codes.bits - 1),
            ),
            group_size=group_size,
            group_index=index,
            is_shuffled=grid.is_shuffled,
        )
        super().__init__(module, checkpoint, source)

    def read_groups(self, rows: range, groups: range, device: torch.device) -> tuple[Tensor, Tensor]:
        if not self._has_one_scale:
            return super().read_groups(rows, groups, device)
        source, read = self.source, self.checkpoint.read
        scale = read(source.scales.name, device)
        zero = read(source.zeros.name, device) if source.zeros else torch.zeros_like(scale, dtype=torch.int8)
        code = zero.view(torch.uint8) + (1 << source.codes.bits - 1)
        return scale.repeat(len(rows), 1), code.repeat(len(rows), 1)


def claim(module: Module, checkpoint: Checkpoint, config: CompressedTensorsConfig) -> WeightSpec:
    grids = config.grids_for(module)
    grid = next((each for each in grids if _fits(module, checkpoint, each)), grids[0])
    if grid.type == "float":
        return FloatSpec(module, checkpoint, ScaleBlock(*grid.block))
    return IntegerSpec(module, checkpoint, grid)


def carve_expert(module: Module, checkpoint: Checkpoint) -> None:
    """Some files pack transformers 5's merged experts, as `experts.gate_up_proj_packed` and `_scale`."""
    if module.expert is None:
        return
    experts, _, projection = module.name.rsplit(".", 2)
    merged = f"{experts}.{'down_proj' if projection == 'down_proj' else 'gate_up_proj'}"
    if f"{merged}_packed" not in checkpoint.tensors:
        return
    first_row = module.rows if projection == "up_proj" else 0
    for part in "packed", "scale", "shape":
        if stored := checkpoint.tensors.get(f"{merged}_{part}"):
            checkpoint.expect(stored.name, stored.shape, stored.dtype)
            if part != "shape" and len(stored.shape) == 3 and module.expert < stored.shape[0]:
                index = module.expert, slice(first_row, first_row + module.rows)
                checkpoint.carve(stored, index, f"{module.name}.weight_{part}")


def ignore_calibration(module: Module, checkpoint: Checkpoint) -> None:
    """Accounts for what would round activations and the cache, which dense modules may have too."""
    ignore_activation_scales(module, checkpoint)
    parent = module.name.rpartition(".")[0]
    owners = f"{module.name}.input", f"{module.name}.output", *(f"{parent}.{each}" for each in "qkv")
    for owner in owners:
        if zeros := checkpoint.tensors.get(f"{owner}_zero_point"):
            checkpoint.expect(zeros.name, zeros.shape, zeros.dtype)


def _fits(module: Module, checkpoint: Checkpoint, grid: Grid) -> bool:
    """Whether the tensors that are there could be this grid's."""
    scales, packed, weight = (
        _stored(module, checkpoint, part) for part in ("weight_scale", "weight_packed", "weight")
    )
    words = count_words(module.columns, grid.num_bits)
    return (
        (not scales or math.prod(scales.shape) == math.prod(_count_blocks(module, grid)))
        and (not packed or (grid.type == "int" and packed.shape == (module.rows, words)))
        and (not weight or is_fp8(module, checkpoint) == (grid.type == "float"))
    )


def _find_codes(module: Module, checkpoint: Checkpoint, bits: int) -> PackedMatrix | SignedMatrix:
    name, rows, columns = module.name, module.rows, module.columns
    # The config has told the shape already.
    if shape := _stored(module, checkpoint, "weight_shape"):
        checkpoint.expect(shape.name, (2,), shape.dtype)
    if _stored(module, checkpoint, "weight"):
        return SignedMatrix(checkpoint.expect(f"{name}.weight", (rows, columns), torch.int8).name, _BYTE_BITS)
    words = checkpoint.expect(f"{name}.weight_packed", (rows, count_words(columns, bits)), torch.int32)
    return PackedMatrix(words.name, bits, "columns", is_transposed=False)


def _find_zeros(
    module: Module, checkpoint: Checkpoint, shape: tuple[int, ...], bits: int
) -> PackedMatrix | SignedMatrix:
    name = f"{module.name}.weight_zero_point"
    # Old files do not pack their zeros, and none packs a lone one.
    if len(shape) == 1 or ((stored := checkpoint.tensors.get(name)) and stored.dtype == torch.int8):
        checkpoint.expect(name, _as_stored(checkpoint, name, shape), torch.int8, dummy=torch.zeros_like)
        return SignedMatrix(name, bits)
    checkpoint.expect(name, (count_words(module.rows, bits), shape[1]), torch.int32)
    return PackedMatrix(name, bits, "rows", is_transposed=False)


def _as_stored(checkpoint: Checkpoint, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """A lone scale or zero may have any number of axes."""
    return checkpoint.match_axes(name, shape) if shape == (1,) else shape


def _count_blocks(module: Module, grid: Grid) -> tuple[int, ...]:
    return tuple(map(count_groups, (module.rows, module.columns), grid.block))


def _stored(module: Module, checkpoint: Checkpoint, part: str) -> TensorInfo | None:
    return checkpoint.tensors.get(f"{module.name}.{part}")
