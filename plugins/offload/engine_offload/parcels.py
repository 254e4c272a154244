"""Named tensors side by side in one run of bytes, which one copy moves."""

from collections.abc import Mapping

import torch
from torch import Tensor

# Of cache lines, and of what kernels and copy engines read at once.
_ALIGNMENT = 256


def parcel_bytes(like: Mapping[str, Tensor]) -> int:
    return sum(_padded(tensor) for tensor in like.values())


def unpack(parcel: Tensor, like: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Views of the bytes, with these tensors' names, shapes and dtypes."""
    pieces = parcel.split([_padded(tensor) for tensor in like.values()])
    return {
        name: piece[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        for (name, tensor), piece in zip(like.items(), pieces, strict=True)
    }


def parcel_of(views: Mapping[str, Tensor]) -> Tensor:
    """The bytes that they were unpacked from, if those had a storage to themselves."""
    storage = next(iter(views.values())).untyped_storage()
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _padded(tensor: Tensor) -> int:
    return tensor.nbytes + -tensor.nbytes % _ALIGNMENT
