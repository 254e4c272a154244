"""Chooses the device, the dtype and the kernels, and tells how much memory there is."""

import os
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch
from transformers import PreTrainedConfig

from engine.errors import OptionError
from engine.loading import capabilities
from engine.plugin import Architecture, Component, CoreOptions, Target, traits
from engine.plugin.discovery import is_importable

_FIRST_TRITON_CAPABILITY = (8, 0)
DRIVER_BYTES = 640 * 2**20
"""What the driver takes of a card for a process that has loaded no kernels."""


@dataclass(frozen=True)
class Hardware:
    target: Target
    components: tuple[Component, Component]
    """The device and the dtype."""
    memory_bytes: int
    """All of a GPU's memory, or what is available of the host's; or `gpu_memory`."""
    host_bytes: int
    """Available for weights."""
    shares_host_memory: bool

    @property
    def most_free_bytes(self) -> int:
        return self.memory_bytes - (DRIVER_BYTES if self.target.device.type == "cuda" else 0)


def choose_hardware(
    options: CoreOptions, config: PreTrainedConfig, architecture: Architecture, may_imagine: bool
) -> Hardware:
    """With `may_imagine`, `gpu_memory` describes a card of some other machine, whose host has room."""
    host_bytes, has_triton = available_host_bytes(), is_importable("triton")
    if may_imagine and options.gpu_memory and options.device != "cpu":
        device, component, memory_bytes = torch.device("cuda", 0), capabilities.CUDA, options.gpu_memory
        host_bytes, has_triton = sys.maxsize, True
    elif (device := _choose_device(options.device)).type == "cpu":
        component, memory_bytes = capabilities.CPU, host_bytes
    else:
        card = torch.cuda.get_device_properties(device)
        is_old = (card.major, card.minor) < _FIRST_TRITON_CAPABILITY
        component, memory_bytes = capabilities.OLD_CUDA if is_old else capabilities.CUDA, card.total_memory

    kernels = _choose_kernels(options.kernels, component, has_triton)
    if kernels != ("numba" if device.type == "cpu" else "triton"):
        component = replace(component, traits=component.traits - {traits.GRAPH_SAFE, traits.REPLAY_SAFE})
    dtype_name = options.dtype if options.dtype != "auto" else _natural_dtype(config, architecture, component)
    dtype = getattr(torch, dtype_name)
    target = Target(device, dtype, torch.float32 if device.type == "cpu" else dtype, kernels)
    return Hardware(
        target,
        (component, capabilities.DTYPES[dtype_name]),
        min(memory_bytes, options.gpu_memory or memory_bytes),
        host_bytes,
        shares_host_memory=device.type == "cpu" and not options.gpu_memory,
    )


def available_host_bytes() -> int:
    available = psutil.virtual_memory().available
    # psutil reports the whole machine, also inside a container with a limit of its own.
    with suppress(OSError, ValueError):
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        return min(available, limit - psutil.Process().memory_info().rss)
    return available


def _choose_device(name: str) -> torch.device:
    num_gpus = 0 if name == "cpu" or not torch.cuda.is_available() else torch.cuda.device_count()
    if name == "cpu" or (name == "auto" and not num_gpus):
        return torch.device("cpu")
    index = name.partition(":")[2]
    if int(index or 0) >= num_gpus:
        raise OptionError(
            f"There is no device {name}: torch {torch.__version__} sees {num_gpus} GPUs. "
            "Check the driver and CUDA_VISIBLE_DEVICES, or pass device='cpu'."
        )
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def _choose_kernels(name: str, device: Component, has_triton: bool) -> str:
    if device is capabilities.CPU:
        interpreted = has_triton and os.environ.get("TRITON_INTERPRET") == "1"
        usable = ["numba", "torch", *(["triton"] if interpreted else [])]
    else:
        usable = ["triton", "torch"] if has_triton and device is capabilities.CUDA else ["torch"]
    if name not in ("auto", *usable):
        raise OptionError(f"The {name} kernels cannot run on this {device}. Use {' or '.join(usable)}.")
    return usable[0] if name == "auto" else name


def _natural_dtype(config: PreTrainedConfig, architecture: Architecture, device: Component) -> str:
    stated = str(config.dtype).removeprefix("torch.")
    # Quantizers write float16 into the config, whatever the model was trained in.
    if stated == "float16" and architecture.overflows_float16:
        stated = "bfloat16"
    if device.name == capabilities.CPU.name:
        return stated if stated in capabilities.DTYPES else "float32"
    return "bfloat16" if stated != "float16" and traits.BFLOAT16 in device.traits else "float16"
