"""What launches need to know about the card, and how consecutive kernels overlap on it."""

from dataclasses import dataclass
from functools import cache

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@dataclass(frozen=True, slots=True)
class Card:
    multiprocessors: int
    shared_memory: int  # the most bytes that one program may use
    overlaps_launches: bool  # programmatic dependent launch

    @property
    def overlap(self) -> dict[str, bool]:
        """Launch arguments for a kernel that calls `await_inputs`."""
        return {"OVERLAP": self.overlaps_launches, "launch_pdl": self.overlaps_launches}


@cache
def card_of(device: torch.device) -> Card:
    if device.type == "cpu":
        return Card(multiprocessors=2, shared_memory=99 << 10, overlaps_launches=False)
    driver = triton.runtime.driver.active
    properties = driver.utils.get_device_properties(device.index)
    target = driver.get_current_target()
    overlaps_launches = target.backend == "cuda" and target.arch >= 90
    return Card(properties["multiprocessor_count"], properties["max_shared_mem"], overlaps_launches)


@triton.jit
def await_inputs(OVERLAP: tl.constexpr) -> None:
    """Let the next kernel start, then wait until all earlier ones have finished.

    Every program calls this before it reads or writes anything, and before any early return: the next
    kernel waits only for this one, and relies on it to have waited for the rest.
    """
    if OVERLAP:
        gdc_launch_dependents()
        gdc_wait()


# Triton's own versions of these two cost microseconds a call on the host.
def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def ceil_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length()
