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

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


@dataclass(frozen=True)
class View:
    info: TensorInfo
    stored: StoredTensor
    offset: int
    """In the file."""
    paired_heads: int = 0

    def read(self, index: Index) -> Tensor:
        """On the host. Of a matrix, only the rows that are asked for are read."""
        info, (first, *others) = self.info, index or (slice(None),)
        rows = range(info.shape[0])
        if isinstance(first, slice) and not self.paired_heads:
            rows, first = rows[first], slice(None)
        row_bytes = info.nbytes // info.shape[0]
        data = torch.empty(len(rows) * row_bytes, dtype=torch.uint8, device="cpu")
        self.stored.file.read_into(data.numpy().data, self.offset + rows.start * row_bytes)
        tensor = data.view(info.dtype).view(len(rows), *info.shape[1:])
        if self.paired_heads:
            tensor = unpaired(tensor, self.paired_heads)
        part = tensor[first, *others]
        return part if part.numel() == tensor.numel() else part.clone(memory_format=torch.contiguous_format)


def unpaired(rows: Tensor, num_heads: int) -> Tensor:
    """From llama.cpp's order of q and k to that of Hugging Face."""
    return torch.unflatten(rows, 0, (num_heads, -1, 2)).transpose(1, 2).flatten(0, 2)


def views_of(stored: StoredTensor, names: Names) -> Iterator[View]:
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
        yield from (_cut(stored, piece, num_experts, last) for piece in pieces)


def whole_view(stored: StoredTensor) -> View:
    dtype = _dtype_of(stored)
    shape = *stored.shape[:-1], stored.row_bytes // dtype.itemsize
    return View(TensorInfo(stored.name, shape, dtype), stored, stored.offset)


def _cut(stored: StoredTensor, piece: Piece, num_experts: int, last: str) -> View:
    whole, offset = whole_view(stored).info, stored.offset
    shape = whole.shape
    if piece.expert is not None:
        if len(shape) != 3 or shape[0] != num_experts:
            raise _misfit(stored, f"{num_experts} experts")
        shape, offset = shape[1:], offset + piece.expert * whole.nbytes // num_experts
    unit, rest = divmod(shape[0], piece.whole)
    rows = unit * (piece.stop - piece.start)
    if rest or rows % (2 * piece.paired_heads or 1):
        raise _misfit(stored, "the model's heads" if piece.expert is None else "gate and up")
    offset += unit * piece.start * math.prod(shape[1:]) * whole.dtype.itemsize
    info = TensorInfo(f"{piece.module}.{last}", (rows, *shape[1:]), whole.dtype)
    return View(info, stored, offset, piece.paired_heads)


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
