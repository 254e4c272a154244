"""Moves small arrays to the device without waiting for it."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# Triton compiles a kernel again for pointers of another alignment.
ALIGNMENT_BYTES = 16
_DTYPES = {np.dtype("f4"): torch.float32, np.dtype("i4"): torch.int32, np.dtype("i8"): torch.int64}


def host_buffer(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Memory to copy to `device` from. torch reuses locked memory only after the copies from it are done."""
    return torch.empty(size, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")


def upload(device: torch.device, *arrays: NDArray[Any]) -> list[Tensor]:
    """Contiguous copies of the arrays, made in one transfer."""
    if device.type == "cpu":
        return [torch.from_numpy(array.copy()) for array in arrays]
    sizes = [-(-array.nbytes // ALIGNMENT_BYTES) * ALIGNMENT_BYTES for array in arrays]
    packed = host_buffer(sum(sizes), torch.uint8, device)
    memory, spans, start = packed.numpy(), [], 0
    for array, size in zip(arrays, sizes, strict=True):
        spans.append(slice(start, start + array.nbytes))
        np.copyto(memory[spans[-1]].view(array.dtype).reshape(array.shape), array)
        start += size
    moved = packed.to(device, non_blocking=True)
    flat = [moved[span].view(_DTYPES[array.dtype]) for array, span in zip(arrays, spans, strict=True)]
    return [
        each if array.ndim == 1 else each.view(array.shape) for each, array in zip(flat, arrays, strict=True)
    ]
