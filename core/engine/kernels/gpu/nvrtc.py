"""CUDA kernels compiled at run time, for the few hot loops at which Triton falls short.

NVRTC and its bindings come with CUDA builds of torch. CUDA's headers do not, so a source includes nothing:
it gets `prelude.cuh` instead, and any headers of our own that its `CudaKernel` lists.
"""

import ctypes
import hashlib
import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor

from engine.kernels.gpu.launch import card_of

try:
    from cuda.bindings import driver, nvrtc
except ImportError:
    driver = nvrtc = None

__all__ = ["CudaKernel", "can_compile"]

_PRELUDE = Path(__file__).with_name("prelude.cuh")


@cache
def architectures() -> tuple[int, ...]:
    """Those that kernels can be compiled for, such as 86 for compute capability 8.6. None without NVRTC."""
    try:
        known = _call(nvrtc.nvrtcGetSupportedArchs) if nvrtc else ()
    except (OSError, RuntimeError):  # the bindings are there, the library is not
        return ()
    return tuple(architecture for architecture in known if architecture >= 80)


@cache
def can_compile(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and _architecture_of(device) in architectures()


class CudaKernel:
    """An `extern "C" __global__` function, compiled at its first launch with each set of constants."""

    def __init__(self, source_file: Path, name: str, headers: tuple[Path, ...] = ()) -> None:
        self._files, self._name = (_PRELUDE, *headers, source_file), name
        self._loaded: dict[tuple[object, ...], tuple[Any, Any, list[Any]]] = {}

    def launch(
        self,
        constants: dict[str, int],
        grid: tuple[int, ...],
        threads: int,
        *arguments: Tensor | int | None,
        shared_bytes: int = 0,
    ) -> None:
        """Runs on torch's current device and stream. The kernel must call `await_inputs`.

        Constants become macros, tensors pointers, None a null pointer, and integers `int`.
        """
        index = torch.cuda.current_device()
        key = (index, *constants.items())
        if key not in self._loaded:
            self._loaded[key] = self._load(constants, torch.device("cuda", index))
        context, function, attributes = self._loaded[key]

        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = (*grid, 1, 1)[:3]
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.sharedMemBytes, config.hStream = shared_bytes, torch._C._cuda_getCurrentRawStream(index)
        if attributes:
            config.attrs, config.numAttrs = attributes, len(attributes)
        values = tuple([a.data_ptr() if isinstance(a, Tensor) else a or 0 for a in arguments])
        types = tuple([ctypes.c_int if isinstance(a, int) else ctypes.c_void_p for a in arguments])
        # A thread has no context until torch happens to need one there.
        _call(driver.cuCtxSetCurrent, context)
        _call(driver.cuLaunchKernelEx, config, function, (values, types), 0)

    def compile(self, constants: dict[str, int], architecture: int, overlap: bool = False) -> bytes:
        """The cubin, kept on disk in Triton's cache folder. This needs no card."""
        macros = "".join(f"#define {k} {int(v)}\n" for k, v in (constants | {"OVERLAP": overlap}).items())
        source = macros + "".join(f'#line 1 "{file.name}"\n{file.read_text("utf-8")}' for file in self._files)
        # Hopper's own instructions need the suffix.
        options = [f"-arch=sm_{architecture}{'a' * (architecture == 90)}", "-std=c++17", "-default-device"]
        digest = hashlib.sha256(repr((source, options, nvrtc.nvrtcVersion()[1:])).encode()).hexdigest()
        file = Path(triton.knobs.cache.dir, "nvrtc", f"{digest}.cubin")
        with suppress(OSError):
            return file.read_bytes()
        cubin = _compile(source, options)
        with suppress(OSError):
            _write_atomically(file, cubin)
        return cubin

    def _load(self, constants: dict[str, int], device: torch.device) -> tuple[Any, Any, list[Any]]:
        """The device's context, the function, and the attributes of its launches."""
        overlaps = card_of(device).overlaps_launches
        cubin = self.compile(constants, _architecture_of(device), overlaps)
        handle = _call(driver.cuDeviceGet, device.index)
        context = _call(driver.cuDevicePrimaryCtxRetain, handle)
        _call(driver.cuCtxSetCurrent, context)
        module = _call(driver.cuModuleLoadData, cubin)
        function = _call(driver.cuModuleGetFunction, module, self._name.encode())
        _allow_all_shared_memory(function, handle)

        overlap = driver.CUlaunchAttribute()
        overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        return context, function, [overlap] if overlaps else []


def _architecture_of(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def _allow_all_shared_memory(function: Any, device: Any) -> None:
    limit = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
    static = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
    dynamic = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    free = _call(driver.cuDeviceGetAttribute, limit, device)
    free -= _call(driver.cuFuncGetAttribute, static, function)
    _call(driver.cuFuncSetAttribute, function, dynamic, free)


def _call(function: Any, *arguments: object) -> Any:
    """The bindings return a status, and then the result if there is one."""
    returned = function(*arguments)
    if returned[0]:
        raise RuntimeError(f"{function.__name__} failed with {returned[0].name}")
    return returned[-1]


def _compile(source: str, options: list[str]) -> bytes:
    program = _call(nvrtc.nvrtcCreateProgram, source.encode(), b"constants", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status:
            log = bytearray(_call(nvrtc.nvrtcGetProgramLogSize, program))
            _call(nvrtc.nvrtcGetProgramLog, program, log)
            raise RuntimeError(f"{status.name}:\n{log[:-1].decode(errors='replace')}")
        cubin = bytearray(_call(nvrtc.nvrtcGetCUBINSize, program))
        _call(nvrtc.nvrtcGetCUBIN, program, cubin)
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _write_atomically(file: Path, content: bytes) -> None:
    """Other ranks may be compiling the same kernel."""
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_suffix(f".{os.urandom(8).hex()}")
    draft.write_bytes(content)
    draft.replace(file)
