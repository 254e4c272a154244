"""The checks that stand between a tensor and a raw pointer."""

import torch
from torch import Tensor

FLOAT, INT = torch.float32, torch.int32


def address(tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...] | None = None) -> int:
    """Where the data starts, provided that the tensor is what the kernel takes it for."""
    has_shape = shape is None or tensor.shape == shape
    if has_shape and tensor.dtype is dtype and tensor.is_cpu and tensor.is_contiguous():
        return tensor.data_ptr()
    raise _unfit(tensor, f"a contiguous {dtype} tensor of shape {tuple(shape or tensor.shape)}")


def describe_view(tensor: Tensor, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The address of float32 rows that may lie apart, and the strides of all axes but the last."""
    *strides, step = tensor.stride()
    if tensor.shape == shape and tensor.dtype is FLOAT and tensor.is_cpu and (step == 1 or shape[-1] == 1):
        return tensor.data_ptr(), *strides
    raise _unfit(tensor, f"a {FLOAT} tensor of shape {tuple(shape)} with contiguous rows")


def _unfit(tensor: Tensor, expected: str) -> ValueError:
    return ValueError(
        f"expected {expected} on the CPU, "
        f"got {tensor.dtype} of shape {tuple(tensor.shape)} and strides {tensor.stride()} on {tensor.device}"
    )
