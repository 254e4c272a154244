"""Page-locks memory that we have allocated. torch's own locked memory comes only in powers of two."""

from typing import Any, Protocol

import torch
from torch import Tensor


class LockError(Exception):
    """The system will not lock this memory."""


class Locker(Protocol):
    def lock(self, region: Tensor) -> None:
        """Bytes that start at a page."""

    def unlock(self, region: Tensor) -> None: ...

    def map(self, region: Tensor) -> Tensor:
        """Locked bytes as a tensor of the device, whose kernels then read them over the link."""


def locker_for(device: torch.device) -> Locker | None:
    return CudaLocker(device) if device.type == "cuda" else None


class CudaLocker:
    """It asks the driver, because a failure in the runtime would stay behind and fail torch's next kernel."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def lock(self, region: Tensor) -> None:
        portable_and_mapped = 3
        self._call("cuMemHostRegister", region.data_ptr(), region.nbytes, portable_and_mapped)

    def unlock(self, region: Tensor) -> None:
        self._call("cuMemHostUnregister", region.data_ptr())

    def map(self, region: Tensor) -> Tensor:
        address = int(self._call("cuMemHostGetDevicePointer", region.data_ptr(), 0))
        return torch.as_tensor(_DeviceBytes(address, region), device=self._device)

    def _call(self, name: str, *arguments: int) -> Any:
        try:
            from cuda.bindings import driver
        except ImportError:
            raise LockError("it needs: pip install cuda-bindings") from None
        with torch.cuda.device(self._device):
            # This also gives the thread the device's context.
            torch.cuda.synchronize()
            returned = getattr(driver, name)(*arguments)
        if returned[0]:
            raise LockError(returned[0].name)
        return returned[-1]


class _DeviceBytes:
    def __init__(self, address: int, region: Tensor) -> None:
        self._region = region  # kept alive by the tensor that is made of this
        self.__cuda_array_interface__ = {
            "version": 2,
            "typestr": "|u1",
            "shape": (len(region),),
            "data": (address, False),
        }
