"""Formats of FP8 weights only say where their scales are. This repacks them for the kernels."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from engine.errors import CheckpointError, UnsupportedError
from engine.kernels.fp8 import SCALE_LIMIT, STRIP, TILE_ROWS, Fp8Layout, pack_values
from engine.plugin.checkpoint import Checkpoint, TensorInfo
from engine.plugin.tuned import TunedWeight
from engine.plugin.weights import Module, Shard, Target, Weight, WeightSpec

__all__ = ["BaseFp8Spec", "Fp8Spec", "ScaleBlock", "ignore_activation_scales", "is_fp8"]

_HOST = torch.device("cpu")
_PIECE_VALUES = 1 << 23
# Brings a dummy checkpoint's floats to the upper part of FP8's range.
_DUMMY_GAIN = 8192
_EXPONENT_TYPES = (torch.uint8, torch.float8_e8m0fnu)
_OF_ACTIVATIONS = ("input_scale", "input_scale_ub", "activation_scale", "output_scale")
_OF_ATTENTION = ("q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale")


class ScaleBlock(NamedTuple):
    """The rows and columns that share a scale, from the first on. -1 stands for all."""

    rows: int
    columns: int


_PER_TENSOR, _PER_ROW, _USUAL_BLOCK = ScaleBlock(-1, -1), ScaleBlock(1, -1), ScaleBlock(128, 128)


@dataclass(frozen=True, eq=False)
class Fp8Weight(TunedWeight[Fp8Layout]):
    kernel_modules: ClassVar = {
        "torch": "engine.kernels.fp8",
        "triton": "engine.kernels.gpu.fp8",
        "numba": "engine.kernels.cpu.fp8",
    }

    @property
    def exact(self) -> bool:
        # The only rounding that its kernels know is to bfloat16, which is too coarse for a float16 model.
        return self.target.dtype != torch.bfloat16

    def join(self, others: Sequence[Weight]) -> Weight | None:
        """Exact, as no scale is shared beyond a tile of rows."""
        return self.join_alike(others)


class BaseFp8Spec(WeightSpec):
    """A matrix of float8_e4m3fn with a scale for each block, wherever those come from."""

    # A cut through a block only repeats its scale.
    granularity = 1, STRIP

    def __init__(self, module: Module, block: ScaleBlock, first_row: int = 0) -> None:
        """Rows of blocks may start `first_row` rows above the module's."""
        self.module, self._first_row = module, first_row
        self._row_grain = math.gcd(max(block.rows, 0), first_row)
        self._block_columns = block.columns if block.columns > 0 else module.columns
        if 0 < block.columns < module.columns and block.columns % STRIP:
            raise UnsupportedError(
                f"{module.name} has FP8 blocks of {block.columns} columns, and only multiples of {STRIP} are "
                "supported. Use another export of the model."
            )

    @abstractmethod
    def read(self, shard: Shard, device: torch.device) -> tuple[Tensor, Tensor]:
        """The shard's values; and on any device, float32 `[rows, blocks]` scales for its whole rows."""

    def nbytes(self, shard: Shard, target: Target) -> int:
        layout = self._lay_out(shard)
        return 2 * math.prod(layout.codes_shape) + 4 * math.prod(layout.scales_shape)

    def load(self, shard: Shard, target: Target) -> Weight:
        layout, codes, scales = self._lay_out(shard), [], []
        blocks = [start // self._block_columns for start in shard.columns[:: layout.group_columns]]
        step = TILE_ROWS * max(_PIECE_VALUES // (TILE_ROWS * self.module.columns), 1)
        for first in range(0, layout.rows, step):
            values, of_rows = self.read(replace(shard, rows=shard.rows[first : first + step]), target.device)
            codes.append(pack_values(values))
            scales.append(of_rows[:: layout.group_rows, blocks])
        if not (largest := torch.cat(scales).abs().max()) < SCALE_LIMIT:
            raise CheckpointError(
                f"{self.module.name} has an FP8 scale of {largest:g}, but scales multiply values of up to "
                f"448, and must be under {SCALE_LIMIT}. Download or export the model again."
            )
        store = target.kernels.store_weight
        return Fp8Weight({"codes": store(*codes), "scales": store(*scales).to(target.device)}, target, layout)

    def _lay_out(self, shard: Shard) -> Fp8Layout:
        rows, columns, width = shard.rows, shard.columns, self._block_columns
        has_tiles = math.gcd(self._row_grain, rows.start, len(rows)) % TILE_ROWS == 0
        is_one_group = columns.start // width == columns[-1] // width
        return Fp8Layout(
            rows=len(rows),
            columns=len(columns),
            group_rows=TILE_ROWS if has_tiles else 1,
            group_columns=len(columns) + -len(columns) % STRIP
            if is_one_group
            else math.gcd(width, columns.start),
        )


class Fp8Spec(BaseFp8Spec):
    """A module's `weight`, times the scales whose name is the weight's with a suffix.

    Scales are floats, or powers of two as bytes. Without a `block`, their number decides. Where experts are
    merged, as in `experts.gate_up_proj`, so are their scales, and blocks ignore the seams.
    """

    def __init__(
        self, module: Module, checkpoint: Checkpoint, block: ScaleBlock | None = None, suffix: str = "_scale"
    ) -> None:
        self._checkpoint, shape = checkpoint, (module.rows, module.columns)
        self._values = checkpoint.expect(
            f"{module.name}.weight", shape, torch.float8_e4m3fn, dummy=_dummy_values
        )
        source, index = checkpoint.origin(self._values.name)
        *stack, rows, columns = checkpoint.tensors[source].shape
        self._expert = [range(each, each + 1) for each in index if isinstance(each, int)]
        first_row = next((each.start for each in index if isinstance(each, slice)), 0)

        stored = checkpoint.tensors.get(source + suffix)
        block = _find_block(block, math.prod(stored.shape) // math.prod(stack) if stored else None, rows)
        super().__init__(module, block, first_row)
        self._block_rows = block.rows if block.rows > 0 else rows
        self._grid = math.ceil(rows / self._block_rows), math.ceil(columns / self._block_columns)
        dtype = stored.dtype if stored and stored.dtype in _EXPONENT_TYPES else None
        self._scales = _expect_loosely(checkpoint, source + suffix, (*stack, *self._grid), dtype)
        ignore_activation_scales(module, checkpoint)

    def read(self, shard: Shard, device: torch.device) -> tuple[Tensor, Tensor]:
        read, own = self._checkpoint.read, shard.rows
        scales = read(self._scales.name, _HOST, *self._expert).reshape(self._grid)
        if scales.dtype == torch.uint8:
            scales = scales.view(torch.float8_e8m0fnu)
        blocks = (torch.arange(own.start, own.stop, device=_HOST) + self._first_row) // self._block_rows
        return read(self._values.name, device, own, shard.columns), scales.float()[blocks]


def is_fp8(module: Module, checkpoint: Checkpoint) -> bool:
    """Whether the module's weight is in 8-bit floats of any kind. `Fp8Spec` refuses all but one."""
    stored = checkpoint.tensors.get(f"{module.name}.weight")
    return stored is not None and stored.dtype.is_floating_point and stored.dtype.itemsize == 1


def ignore_activation_scales(module: Module, checkpoint: Checkpoint) -> None:
    """Accounts for scales that were calibrated for FP8 activations or an FP8 cache, and bear on no weight."""
    tensors, parent = checkpoint.tensors, module.name.rpartition(".")[0]
    source, index = checkpoint.origin(f"{module.name}.weight")
    prefix, stack = (f"{source}_", tensors[source].shape[:-2]) if index else (f"{module.name}.", ())
    for name in (prefix + each for each in (*_OF_ACTIVATIONS, *_OF_ATTENTION)):
        if name in tensors:
            _expect_loosely(checkpoint, name, stack)
    # These may have an entry for each head.
    for name in (f"{parent}.{each}" for each in _OF_ATTENTION):
        if name in tensors:
            checkpoint.expect(name, tensors[name].shape)


def _find_block(stated: ScaleBlock | None, num_scales: int | None, rows: int) -> ScaleBlock:
    """A config gives one block for all modules, or leaves out the usual one."""
    if num_scales == 1:
        return _PER_TENSOR
    return stated or (_PER_TENSOR if num_scales is None else _PER_ROW if num_scales == rows else _USUAL_BLOCK)


def _expect_loosely(
    checkpoint: Checkpoint, name: str, shape: tuple[int, ...], dtype: torch.dtype | None = None
) -> TensorInfo:
    return checkpoint.expect(name, checkpoint.match_axes(name, shape), dtype, dummy=_dummy_scales)


def _dummy_values(noise: Tensor) -> Tensor:
    return noise * _DUMMY_GAIN


def _dummy_scales(noise: Tensor) -> Tensor:
    return (1 + 8 * noise) / _DUMMY_GAIN
