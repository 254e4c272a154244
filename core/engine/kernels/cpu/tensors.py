"""The checks that stand between a tensor and a raw pointer."""

import torch
from torch import Tensor

FLOAT, INT = torch.float32, torch.int32


def address(tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...] | None = None) -> int:
    """Where the data starts, provided that the tensor is what the kernel takes it for."""
    has_shape = shape is None or tensor.shape == shape
    if has_shape and tensor.dtype is dtype and tensor.is_cpu and tensor.is_contiguous():
        return tensor.data_ptr()
    raise ValueError(
        f"expected a contiguous {dtype} tensor of shape {tuple(shape or tensor.shape)} on the CPU, "
        f"got {tensor.dtype} of shape {tuple(tensor.shape)} and strides {tensor.stride()} on {tensor.device}"
    )
