"""Chooses the dtype and the kernels for a rank's device."""

import os
from dataclasses import dataclass, replace

import torch
from transformers import PreTrainedConfig

from engine.errors import OptionError
from engine.loading import capabilities
from engine.loading.seats import Seat
from engine.plugin import Architecture, Component, CoreOptions, Target, traits
from engine.plugin.discovery import is_importable

DRIVER_BYTES = 640 * 2**20
"""What the driver takes of a card for a process that has loaded no kernels."""


@dataclass(frozen=True)
class Hardware:
    seat: Seat
    target: Target
    device_component: Component
    dtype_component: Component
    shares_host_memory: bool

    @property
    def memory_bytes(self) -> int:
        return self.seat.memory_bytes

    @property
    def most_free_bytes(self) -> int:
        return self.memory_bytes - (DRIVER_BYTES if self.target.device.type == "cuda" else 0)


def choose_hardware(
    seat: Seat, options: CoreOptions, config: PreTrainedConfig, architecture: Architecture, is_imagined: bool
) -> Hardware:
    on_cpu = seat.device == "cpu"
    component = (
        capabilities.CPU if on_cpu else capabilities.OLD_CUDA if seat.has_old_card else capabilities.CUDA
    )
    kernels = _choose_kernels(options.kernels, component, is_imagined or is_importable("triton"))
    if kernels != ("numba" if on_cpu else "triton"):
        component = replace(component, traits=component.traits - {traits.GRAPH_SAFE, traits.REPLAY_SAFE})
    dtype_name = options.dtype if options.dtype != "auto" else _natural_dtype(config, architecture, component)
    dtype = getattr(torch, dtype_name)
    target = Target(torch.device(seat.device), dtype, torch.float32 if on_cpu else dtype, kernels)
    shares_host_memory = on_cpu and not options.gpu_memory
    return Hardware(seat, target, component, capabilities.DTYPES[dtype_name], shares_host_memory)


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
