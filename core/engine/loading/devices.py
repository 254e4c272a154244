"""Chooses the devices, the dtype and the kernels, and tells how much memory there is."""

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
from engine.plugin import Architecture, Component, CoreOptions, Rank, Target, traits
from engine.plugin.discovery import is_importable

_FIRST_TRITON_CAPABILITY = (8, 0)
DRIVER_BYTES = 640 * 2**20
"""What the driver takes of a card for a process that has loaded no kernels."""


@dataclass(frozen=True)
class Seat:
    """Where a rank runs, and what it may take there. Others may share the card, and the host."""

    rank: Rank
    device: str
    memory_bytes: int
    host_bytes: int


@dataclass(frozen=True)
class Hardware:
    """Of one rank."""

    target: Target
    components: tuple[Component, Component]
    """The device and the dtype."""
    memory_bytes: int
    """Its share of a GPU's memory, or of what is available of the host's; or `gpu_memory`."""
    host_bytes: int
    """Available for weights."""
    shares_host_memory: bool

    @property
    def most_free_bytes(self) -> int:
        return self.memory_bytes - (DRIVER_BYTES if self.target.device.type == "cuda" else 0)


def choose_hardware(
    options: CoreOptions,
    config: PreTrainedConfig,
    architecture: Architecture,
    may_imagine: bool,
    seat: Seat | None = None,
) -> dict[Rank, Hardware]:
    """For every rank, or for the one that has this seat. All get the dtype and kernels of the oldest card.

    With `may_imagine`, `gpu_memory` describes the cards of some other machine, whose host has room.
    """
    is_imagined = bool(may_imagine and options.gpu_memory and options.device != "cpu")
    seats = (
        [_look_at(seat, options)]
        if seat
        else _imagine_seats(options)
        if is_imagined
        else _find_seats(options)
    )
    if seats[0].device == "cpu":
        component = capabilities.CPU
    else:
        has_old_card = not is_imagined and any(_is_old(each.device) for each in seats)
        component = capabilities.OLD_CUDA if has_old_card else capabilities.CUDA

    on_cpu = component is capabilities.CPU
    kernels = _choose_kernels(options.kernels, component, is_imagined or is_importable("triton"))
    if kernels != ("numba" if on_cpu else "triton"):
        component = replace(component, traits=component.traits - {traits.GRAPH_SAFE, traits.REPLAY_SAFE})
    dtype_name = options.dtype if options.dtype != "auto" else _natural_dtype(config, architecture, component)
    dtype = getattr(torch, dtype_name)
    return {
        each.rank: Hardware(
            Target(torch.device(each.device), dtype, torch.float32 if on_cpu else dtype, kernels),
            (component, capabilities.DTYPES[dtype_name]),
            min(each.memory_bytes, options.gpu_memory or each.memory_bytes),
            each.host_bytes,
            shares_host_memory=on_cpu and not options.gpu_memory,
        )
        for each in seats
    }


def available_host_bytes() -> int:
    available = psutil.virtual_memory().available
    # psutil reports the whole machine, also inside a container with a limit of its own.
    with suppress(OSError, ValueError):
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        return min(available, limit - psutil.Process().memory_info().rss)
    return available


def _find_seats(options: CoreOptions) -> list[Seat]:
    layout = options.parallelism
    # Ray's nodes are taken to be like this one, with a stage on each. Their workers look again.
    on_ray = options.distributed_executor_backend == "ray"
    devices = (
        _choose_devices(options, 1) * layout.num_ranks
        if on_ray
        else _choose_devices(options, layout.num_ranks)
    )
    host_bytes = available_host_bytes() // (layout.tensor if on_ray else layout.num_ranks)
    return [
        Seat(rank, device, _memory_of(device, host_bytes, 1 if on_ray else devices.count(device)), host_bytes)
        for rank, device in zip(layout.list_ranks(), devices, strict=True)
    ]


def _imagine_seats(options: CoreOptions) -> list[Seat]:
    ranks = options.parallelism.list_ranks()
    return [Seat(rank, f"cuda:{number}", sys.maxsize, sys.maxsize) for number, rank in enumerate(ranks)]


def _look_at(seat: Seat, options: CoreOptions) -> Seat:
    """It may have less than the front saw. Other replicas may be loaded by now, but not this one's ranks."""
    layout, on_ray = options.parallelism, options.distributed_executor_backend == "ray"
    num_neighbours = layout.tensor if on_ray else layout.ranks_per_replica
    host_bytes = min(seat.host_bytes, available_host_bytes() // num_neighbours)
    memory_bytes = min(seat.memory_bytes, _memory_of(seat.device, host_bytes, 1))
    return replace(seat, memory_bytes=memory_bytes, host_bytes=host_bytes)


def _memory_of(device: str, host_bytes: int, num_sharers: int) -> int:
    return (
        host_bytes
        if device == "cpu"
        else torch.cuda.get_device_properties(device).total_memory // num_sharers
    )


def _is_old(device: str) -> bool:
    card = torch.cuda.get_device_properties(device)
    return (card.major, card.minor) < _FIRST_TRITON_CAPABILITY


def _choose_devices(options: CoreOptions, count: int) -> list[str]:
    name = options.device
    num_gpus = 0 if name == "cpu" or not torch.cuda.is_available() else torch.cuda.device_count()
    if name == "cpu" or (name == "auto" and not num_gpus):
        return ["cpu"] * count
    indices = [int(index) for index in name.partition(":")[2].split(",") if index]
    seen = f"torch {torch.__version__} sees {num_gpus} GPUs"
    if max(indices, default=0) >= num_gpus:
        raise OptionError(
            f"There is no device {name}: {seen}. "
            "Check the driver and CUDA_VISIBLE_DEVICES, or pass device='cpu'."
        )
    if len(indices) < count:
        first = indices[0] if indices else torch.cuda.current_device() if count == 1 else 0
        if first + count > num_gpus:
            shared = ",".join(str(number % num_gpus) for number in range(count))
            raise OptionError(
                f"{options.parallelism.as_flags()} needs {count} GPUs from cuda:{first} on, but {seen}. "
                "Lower those sizes, or use distributed_executor_backend='ray' for other machines' GPUs. "
                f"For a trial, which is slow, ranks can share cards: device='cuda:{shared}'."
            )
        indices = list(range(first, first + count))
    return [f"cuda:{index}" for index in indices]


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
