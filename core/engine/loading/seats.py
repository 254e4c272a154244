"""Finds a device for each rank, and tells how much memory it may take."""

import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path

import psutil
import torch

from engine.errors import OptionError
from engine.plugin import CoreOptions, Rank

_FIRST_TRITON_CAPABILITY = (8, 0)


@dataclass(frozen=True)
class Seat:
    rank: Rank
    device: str
    memory_bytes: int
    """Its share of a GPU's memory, or of what is available of the host's; or `gpu_memory`."""
    host_bytes: int
    """Available for weights."""
    least_memory_bytes: int
    """Of any rank. Defaults go by this, so that they are the same for all."""
    has_old_card: bool
    """Whether any rank's is from before Triton could use the tensor cores."""
    draft_commit: str | None = None
    """On the hub, of the draft model that the front opened for it."""


def find_seats(options: CoreOptions) -> list[Seat]:
    """Ray's nodes are taken to be like this machine, with a stage on each."""
    count, host_bytes = options.ranks_per_host, available_host_bytes()
    on_ray = options.distributed_executor_backend == "ray"
    # Ray shows a stage only its own GPUs, so this one's first card stands for them all.
    cards = _choose_devices(options, 1) * count if on_ray else _choose_devices(options, count)
    if cards[0] == "cpu":
        return _seat(options, cards, [host_bytes // count] * count, host_bytes, has_old_card=False)
    sizes = [
        torch.cuda.get_device_properties(card).total_memory // (1 if on_ray else cards.count(card))
        for card in cards
    ]
    names = [f"cuda:{number}" for number in range(count)] if on_ray else cards
    return _seat(options, names, sizes, host_bytes, any(map(_is_old, cards)))


def imagine_seats(options: CoreOptions) -> list[Seat]:
    """On some other machine, whose cards `gpu_memory` describes, and whose host has room."""
    count, indices = options.ranks_per_host, _listed_indices(options)
    first = indices[0] if indices else 0
    names = [f"cuda:{index}" for index in (indices if indices[1:] else range(first, first + count))]
    return _seat(options, names, [sys.maxsize] * count, sys.maxsize, has_old_card=False)


def take_seat(seat: Seat, options: CoreOptions) -> Seat:
    """A worker may find less than the front saw. Other replicas may be loaded by now, but not its own."""
    host_bytes = available_host_bytes()
    if seat.device == "cpu":
        memory_bytes = host_bytes // min(options.ranks_per_host, options.parallelism.ranks_per_replica)
    else:
        memory_bytes = torch.cuda.get_device_properties(seat.device).total_memory
    return replace(
        seat, memory_bytes=min(seat.memory_bytes, memory_bytes), host_bytes=min(seat.host_bytes, host_bytes)
    )


def available_host_bytes() -> int:
    available = psutil.virtual_memory().available
    # psutil reports the whole machine, also inside a container with a limit of its own.
    with suppress(OSError, ValueError):
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        return min(available, limit - psutil.Process().memory_info().rss)
    return available


def _seat(
    options: CoreOptions, devices: list[str], sizes: list[int], host_bytes: int, has_old_card: bool
) -> list[Seat]:
    """The devices and their sizes are those of one host."""
    sizes = [min(size, options.gpu_memory or size) for size in sizes]
    places = zip(options.parallelism.list_ranks(), cycle(devices), cycle(sizes), strict=False)
    return [Seat(rank, device, size, host_bytes, min(sizes), has_old_card) for rank, device, size in places]


def _is_old(card: str) -> bool:
    properties = torch.cuda.get_device_properties(card)
    return (properties.major, properties.minor) < _FIRST_TRITON_CAPABILITY


def _listed_indices(options: CoreOptions) -> list[int]:
    return [int(index) for index in options.device.partition(":")[2].split(",") if index]


def _choose_devices(options: CoreOptions, count: int) -> list[str]:
    name = options.device
    num_gpus = 0 if name == "cpu" or not torch.cuda.is_available() else torch.cuda.device_count()
    if name == "cpu" or (name == "auto" and not num_gpus):
        return ["cpu"] * count
    indices = _listed_indices(options)
    seen = f"torch {torch.__version__} sees {num_gpus} GPUs"
    if max(indices, default=0) >= num_gpus:
        is_cpu_build = not num_gpus and not torch.backends.cuda.is_built()
        fix = "Install a CUDA build of torch" if is_cpu_build else "Check the driver and CUDA_VISIBLE_DEVICES"
        raise OptionError(f"There is no device {name}: {seen}. {fix}, or pass device='cpu'.")
    if len(indices) < count:
        first = indices[0] if indices else torch.cuda.current_device() if count == 1 else 0
        if first + count > num_gpus:
            listed = "device='cuda:" + ",".join(str(number % num_gpus) for number in range(count)) + "'"
            fix = (
                f"Set {listed}."
                if count <= num_gpus
                else (
                    "Lower those sizes, or use distributed_executor_backend='ray' for other machines' GPUs. "
                    f"For a trial, which is slow, ranks can share cards: {listed}."
                )
            )
            flags = options.parallelism.as_flags()
            raise OptionError(f"{flags} needs {count} GPUs from cuda:{first} on, but {seen}. {fix}")
        indices = list(range(first, first + count))
    return [f"cuda:{index}" for index in indices]
