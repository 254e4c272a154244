"""Formats of grouped integers only say where their tensors are. This repacks them for the kernels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from engine.errors import CheckpointError, UnsupportedError
from engine.kernels import IntLayout, Routing, packing
from engine.kernels.integers import RUN_WORDS, WORD_BITS, pad_columns
from engine.plugin.bit_fields import PackedMatrix, SignedMatrix, count_words
from engine.plugin.checkpoint import Checkpoint, TensorInfo
from engine.plugin.weights import ExpertStack, Module, Shard, Target, Weight, WeightSpec

__all__ = [
    "IntSource",
    "IntSpec",
    "IntWeight",
    "PackedMatrix",
    "SignedMatrix",
    "count_groups",
    "count_words",
    "expect_group_index",
]

_HOST = torch.device("cpu")
_OF_EACH_ROW = ("codes", "scales", "zeros")
# Shards of this many columns need no padding at 4 bits.
_FINEST_CUT = 32


@dataclass(frozen=True, eq=False)
class IntWeight(Weight):
    """What an `IntSpec` loads, in the layout of `engine.kernels.integers`."""

    layout: IntLayout

    def dequantize(self) -> Tensor:
        return packing.dequantize(self.layout, self.tensors).to(self.target.compute_dtype)

    def lookup(self, token_ids: Tensor) -> Tensor:
        return packing.dequantize(self.layout, self.tensors, token_ids).to(self.target.compute_dtype)

    def apply(self, x: Tensor) -> Tensor:
        return self.target.kernels.int_linear(x, self.layout, self.tensors, self.target.exact)

    def apply_stack(self, stack: ExpertStack, x: Tensor, routing: Routing) -> Tensor:
        target = self.target
        return target.kernels.int_grouped_linear(
            x, self.layout, stack.tensors, stack.slots, routing, target.exact
        )

    def join(self, others: Sequence[Weight]) -> Weight | None:
        if not all(map(self._has_same_columns, others)):
            return None
        store = self.target.kernels.store_weight
        joined = {name: store(*(part.tensors[name] for part in (self, *others))) for name in _OF_EACH_ROW}
        return IntWeight(
            {**self.tensors, **joined}, self.target, replace(self.layout, rows=len(joined["codes"]))
        )

    def _has_same_columns(self, other: Weight) -> bool:
        mine, theirs = self.tensors, other.tensors
        return (
            isinstance(other, IntWeight)
            and replace(other.layout, rows=self.layout.rows) == self.layout
            and theirs["scales"].dtype == mine["scales"].dtype
            and all(torch.equal(mine[name], theirs[name]) for name in mine.keys() - _OF_EACH_ROW)
        )


@dataclass(frozen=True, kw_only=True)
class IntSource:
    """Where a checkpoint keeps `weight[n, k] = (codes[n, k] - zeros[n, g]) * scales[n, g]`."""

    codes: PackedMatrix | SignedMatrix
    zeros: PackedMatrix | SignedMatrix | None
    """None if all are the middle code."""
    scales: TensorInfo
    """Transposed if the codes are. Scales and zeros may have further groups, as padding."""
    group_size: int
    """Or -1 for one group."""
    group_index: TensorInfo | None = None
    """Each column's `g`, which is otherwise `k // group_size`."""
    is_shuffled: bool = False
    """Whether the config says that the index is out of order. The plan goes by this, loading by the index."""


class IntSpec(WeightSpec):
    """A subclass names its `format`, expects its tensors, and passes them on as an `IntSource`."""

    def __init__(self, module: Module, checkpoint: Checkpoint, source: IntSource) -> None:
        self.module, self.checkpoint, self.source = module, checkpoint, source
        self._group_size = source.group_size if source.group_size > 0 else module.columns
        self._num_groups = count_groups(module.columns, source.group_size)
        self._is_shuffled = source.is_shuffled and self._num_groups > 1
        # With one group, or shuffled ones, any cut goes through all of them.
        self.granularity = 1, _FINEST_CUT if self._is_shuffled or self._num_groups == 1 else self._group_size
        if source.scales.dtype == torch.float64:
            raise UnsupportedError(f"Tensor {source.scales.name} is in float64. Save the model in 16 bits.")
        # Some packers save a bias for every layer.
        bias = f"{module.name}.bias"
        is_spare = not module.has_bias and bias in checkpoint.tensors
        self._spare_bias = checkpoint.expect(bias, (module.rows,)) if is_spare else None

    def nbytes(self, shard: Shard, target: Target) -> int:
        layout = self._lay_out(shard, self._is_shuffled)
        stored, group_bytes = layout.stored_columns, self.source.scales.dtype.itemsize + 1
        indices = stored * layout.is_reordered + (0 if layout.group_size else stored // RUN_WORDS)
        return layout.rows * (stored * layout.bits // 8 + layout.num_groups * group_bytes) + 4 * indices

    def load(self, shard: Shard, target: Target) -> Weight:
        self._check_spare_bias()
        group_of, layout = self._inspect_groups(shard)
        # Shards of shuffled groups keep them all.
        groups = range(self._num_groups) if layout.group_size is None else self._groups_in(shard.columns)
        indices = _arrange(group_of - groups.start, layout) if layout.is_reordered else {}
        indices = {name: index.to(target.device, torch.int32) for name, index in indices.items()}
        scales, zeros = self.read_groups(shard.rows, groups, target.device)
        tensors = {
            "codes": self._repack_codes(shard, layout, indices.get("order"), target.device),
            "scales": _widen(scales, layout.num_groups),
            "zeros": _widen(zeros, layout.num_groups),
        }
        stored = {name: target.kernels.store_weight(tensor.contiguous()) for name, tensor in tensors.items()}
        return IntWeight(stored | indices, target, layout)

    def read_groups(self, rows: range, groups: range, device: torch.device) -> tuple[Tensor, Tensor]:
        """Scales and zeros, each as `[rows, groups]`."""
        source, read = self.source, self.checkpoint.read
        if source.codes.is_transposed:
            scales = read(source.scales.name, device, groups, rows).T
        else:
            scales = read(source.scales.name, device, rows, groups)
        if source.zeros is None:
            return scales, torch.full_like(scales, 1 << source.codes.bits - 1, dtype=torch.uint8)
        return scales, torch.cat(list(source.zeros.read(self.checkpoint, Shard(rows, groups), device)))

    def _groups_in(self, columns: range) -> range:
        return range(columns.start // self._group_size, count_groups(columns.stop, self._group_size))

    def _lay_out(self, shard: Shard, is_shuffled: bool, is_uneven: bool = False, gaps: int = 0) -> IntLayout:
        bits, columns, size = self.source.codes.bits, len(shard.columns), self._group_size
        group_size: int | None
        if is_uneven or (is_shuffled and columns < self.module.columns):
            stored = pad_columns(columns + _room_for_gaps(self._num_groups, gaps), bits)
            group_size, num_groups, is_padded = None, self._num_groups, True
        else:
            count = len(self._groups_in(shard.columns))
            gap = -size % RUN_WORDS if count > 1 else 0
            stored = pad_columns(columns + (count - 1) * gap, bits)
            group_size = size + gap if count > 1 else stored
            num_groups, is_padded = count_groups(stored, group_size), gap > 0
        return IntLayout(
            bits=bits,
            rows=len(shard.rows),
            columns=columns,
            stored_columns=stored,
            group_size=group_size,
            num_groups=num_groups,
            is_reordered=is_shuffled or is_padded,
        )

    def _inspect_groups(self, shard: Shard) -> tuple[Tensor, IntLayout]:
        """The group of each of the shard's columns, and the layout that they call for."""
        in_order = torch.arange(self.module.columns, device=_HOST) // self._group_size
        index, own = self.source.group_index, slice(shard.columns.start, shard.columns.stop)
        group_of = self.checkpoint.read(index.name, _HOST).long() if index else in_order
        if not index or torch.equal(group_of, in_order):
            return in_order[own], self._lay_out(shard, self._is_shuffled)
        if not torch.equal(group_of.unique(), in_order.unique()):
            raise CheckpointError(
                f"Tensor {index.name} of {self.checkpoint.name} should name each of {self._num_groups} "
                "groups, and no other. Download or export the model again."
            )
        is_uneven = not torch.equal(group_of.sort().values, in_order)
        gaps = int((-group_of[own].bincount() % RUN_WORDS).sum())
        return group_of[own], self._lay_out(shard, True, is_uneven, gaps)

    def _repack_codes(
        self, shard: Shard, layout: IntLayout, order: Tensor | None, device: torch.device
    ) -> Tensor:
        shape = layout.rows, layout.stored_columns * layout.bits // WORD_BITS
        packed, end = torch.empty(shape, dtype=torch.int16, device=device), 0
        for codes in self.source.codes.read(self.checkpoint, shard, device):
            if order is None:
                codes = _widen(codes, layout.stored_columns)
            else:
                codes = codes.gather(1, order.clamp(min=0).long().expand(len(codes), -1))
            end += len(codes)
            packed[end - len(codes) : end] = packing.pack_codes(codes, layout.bits)
        return packed

    def _check_spare_bias(self) -> None:
        if self._spare_bias and self.checkpoint.read(self._spare_bias.name, _HOST).any():
            raise CheckpointError(
                f"Tensor {self._spare_bias.name} of {self.checkpoint.name} is not zero, but its config calls "
                "for no bias there. Check that config and weights belong together."
            )


def count_groups(columns: int, group_size: int) -> int:
    """The last may be short. A size of -1 means one group."""
    return math.ceil(columns / group_size) if group_size > 0 else 1


def expect_group_index(module: Module, checkpoint: Checkpoint, part: str, group_size: int) -> TensorInfo:
    """An `IntSource.group_index`, by the name that follows the module's. A dummy one is shuffled."""

    def shuffle_groups(noise: Tensor) -> Tensor:
        # Modules that read the same input are shuffled alike.
        return (
            torch.randperm(len(noise), generator=torch.Generator().manual_seed(0), device=_HOST) // group_size
        )

    stored = checkpoint.tensors.get(name := f"{module.name}.{part}")
    dtype = torch.int64 if stored and stored.dtype == torch.int64 else torch.int32
    return checkpoint.expect(name, (module.columns,), dtype, dummy=shuffle_groups)


def _room_for_gaps(num_groups: int, needed: int) -> int:
    """What a random order all but never exceeds, so that planning need not read the index; or the worst."""
    worst = (RUN_WORDS - 1) * num_groups
    deviation = math.sqrt(num_groups * (RUN_WORDS**2 - 1) / 12)
    likely = min(round(worst / 2 + 5 * deviation), worst)
    return likely if needed <= likely else worst


def _widen(matrix: Tensor, columns: int) -> Tensor:
    return matrix if matrix.shape[1] == columns else functional.pad(matrix, (0, columns - matrix.shape[1]))


def _arrange(group_of: Tensor, layout: IntLayout) -> dict[str, Tensor]:
    """Sorts the columns by group, and starts each group at a multiple of eight."""
    groups, features = group_of.sort(stable=True)
    sizes = groups.bincount()
    gaps = -sizes % RUN_WORDS
    places = torch.arange(len(groups), device=_HOST) + (gaps.cumsum(0) - gaps)[groups]
    order = features.new_full((layout.stored_columns,), -1).index_copy(0, places, features)
    if layout.group_size:
        return {"order": order}
    return {"order": order, "groups": torch.zeros_like(order).index_copy(0, places, groups)[::RUN_WORDS]}
