"""A file's tensors, cut and reordered into those that a Hugging Face checkpoint would have."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from engine.plugin import CheckpointError, Index, TensorInfo, UnsupportedError
from engine_gguf.block_types import BLOCK_TYPES
from engine_gguf.container.header import StoredTensor
from engine_gguf.declarations import BLOCKS_PREFIX
from engine_gguf.names import Names, Piece
from engine_gguf.orders import Swap

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


@dataclass(frozen=True)
class View:
    info: TensorInfo
    stored: StoredTensor
    offset: int
    """In the file."""
    row_order: Swap | None = None
    column_order: Swap | None = None

    @property
    def lasting_column_order(self) -> Swap | None:
        """One that `read` cannot undo, because it would have to cut blocks."""
        order, block_type = self.column_order, BLOCK_TYPES.get(self.stored.type_name)
        cuts_blocks = order and block_type and not order.fits(self.stored.shape[-1] // block_type.columns)
        return order if cuts_blocks else None

    def read(self, index: Index) -> Tensor:
        """On the host. Of a matrix, only the rows that are asked for are read."""
        info, (first, *others) = self.info, index or (slice(None),)
        rows = range(info.shape[0])
        if isinstance(first, slice) and not self.row_order:
            rows, first = rows[first], slice(None)
        row_bytes = info.nbytes // info.shape[0]
        data = torch.empty(len(rows) * row_bytes, dtype=torch.uint8, device="cpu")
        self.stored.file.read_into(data.numpy().data, self.offset + rows.start * row_bytes)
        tensor = data.view(info.dtype).view(len(rows), *info.shape[1:])
        if self.row_order:
            tensor = self.row_order.undo(tensor, 0)
        if self.column_order and not self.lasting_column_order:
            tensor = self.column_order.undo(tensor, 1)
        part = tensor[first, *others]
        return part if part.numel() == tensor.numel() else part.clone(memory_format=torch.contiguous_format)


def views_of(stored: StoredTensor, names: Names) -> Iterator[View]:
    if vector := names.vector(stored.name):
        yield _cut(stored, vector, 1, vector.module)
    else:
        yield from views_of_modules(stored, names)


def views_of_modules(stored: StoredTensor, names: Names) -> Iterator[View]:
    stem, _, last = stored.name.rpartition(".")
    pieces = names.pieces(stem)
    num_experts = len({piece.expert for piece in pieces})
    if not pieces or last not in ("weight", "bias", "scale", "input_scale"):
        raise CheckpointError(
            f"{stored.file.name} has a tensor that its architecture does not account for: {stored.name}. "
            "Use a file that llama.cpp's converter wrote."
        )
    if last == "scale" and math.prod(stored.shape) == num_experts:
        # One number for a matrix, whatever it is cut into.
        dtype = _dtype_of(stored)
        for piece in pieces:
            offset = stored.offset + dtype.itemsize * (piece.expert or 0)
            yield View(TensorInfo(f"{piece.module}.scale", (1,), dtype), stored, offset)
    # This one is for engines that round activations to four bits.
    elif last != "input_scale":
        if last == "weight" and stored.type_name in BLOCK_TYPES:
            last = BLOCKS_PREFIX + stored.type_name
        yield from (_cut(stored, piece, num_experts, f"{piece.module}.{last}") for piece in pieces)


def whole_view(stored: StoredTensor) -> View:
    dtype = _dtype_of(stored)
    shape = *stored.shape[:-1], stored.row_bytes // dtype.itemsize
    return View(TensorInfo(stored.name, shape, dtype), stored, stored.offset)


def _cut(stored: StoredTensor, piece: Piece, num_experts: int, name: str) -> View:
    whole, offset = whole_view(stored).info, stored.offset
    shape = whole.shape
    if piece.expert is not None:
        if len(shape) != 3 or shape[0] != num_experts:
            raise _misfit(stored, f"{num_experts} experts")
        shape, offset = shape[1:], offset + piece.expert * whole.nbytes // num_experts
    unit, rest = divmod(shape[0], piece.whole)
    rows = unit * (piece.stop - piece.start)
    columns = stored.shape[-1] if len(shape) == 2 else 0
    if rest or not piece.fits(rows, columns):
        raise _misfit(stored, "the model's heads" if piece.expert is None else "gate and up")
    offset += unit * piece.start * math.prod(shape[1:]) * whole.dtype.itemsize
    shape = rows, *shape[1:]
    if (axis := piece.squeezed_axis) is not None and len(shape) == axis + 1:
        shape = *shape[:axis], 1, *shape[axis:]
    return View(TensorInfo(name, shape, whole.dtype), stored, offset, piece.row_order, piece.column_order)


def _dtype_of(stored: StoredTensor) -> torch.dtype:
    if stored.type_name not in (*_FLOATS, *BLOCK_TYPES):
        raise UnsupportedError(
            f"Tensor {stored.name} of {stored.file.name} has the type {stored.type_name}, which is not "
            f"supported. Use a quantization in {', '.join([*_FLOATS, *BLOCK_TYPES])}."
        )
    return _FLOATS.get(stored.type_name, torch.uint8)


def _misfit(stored: StoredTensor, what: str) -> CheckpointError:
    return CheckpointError(
        f"Tensor {stored.name} of {stored.file.name} is {list(stored.shape)}, which does not divide into "
        f"{what}. Convert the model again."
    )
