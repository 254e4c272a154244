"""What launches need to know about the card, and how consecutive kernels overlap on it."""

from dataclasses import dataclass
from functools import cache
from subprocess import CalledProcessError

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from engine.errors import UnsupportedError, first_line

__all__ = [
    "IS_INTERPRETED",
    "Card",
    "await_inputs",
    "card_of",
    "ceil_div",
    "ceil_power_of_2",
    "prefetch",
    "start_next",
]

# The interpreter runs no assembly.
IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@dataclass(frozen=True, slots=True)
class Card:
    multiprocessors: int
    is_large: bool  # a program may use an H100's 227 KB of shared memory, rather than 99 KB
    overlaps_launches: bool  # programmatic dependent launch
    has_warpgroups: bool = False  # the `wgmma` instructions, which only Hopper has

    @property
    def options(self) -> dict[str, bool]:
        """Launch arguments for a kernel that calls `await_inputs`."""
        overlaps = self.overlaps_launches
        return {"OVERLAP": overlaps, "launch_pdl": overlaps, "enable_fp_fusion": True}


@cache
def card_of(device: torch.device) -> Card:
    if device.type == "cpu":
        # The interpreter runs programs one by one; this is just enough for it to take every path.
        return Card(multiprocessors=8, is_large=True, overlaps_launches=False)
    try:
        driver = triton.runtime.driver.active
    except (AssertionError, CalledProcessError, OSError, RuntimeError) as error:
        cause = "its C code did not compile" if isinstance(error, CalledProcessError) else first_line(error)
        raise UnsupportedError(
            f"Triton cannot start ({cause}). It needs a C compiler, Python's headers and libcuda.so.1: on "
            "Ubuntu, `apt install gcc python3-dev`. Or set kernels='torch', which is much slower."
        ) from error
    properties = driver.utils.get_device_properties(device.index)
    target = driver.get_current_target()
    return Card(
        multiprocessors=properties["multiprocessor_count"],
        is_large=properties["max_shared_mem"] >= 227 << 10,
        overlaps_launches=target.backend == "cuda" and target.arch >= 90,
        has_warpgroups=target.arch == 90,
    )


@triton.jit
def await_inputs(OVERLAP: tl.constexpr) -> None:
    """Let the next kernel start, then wait until all earlier ones have finished.

    Every program calls this before it reads or writes anything, and before any early return: the next
    kernel waits only for this one, and relies on it to have waited for the rest.
    """
    if OVERLAP:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def start_next(OVERLAP: tl.constexpr) -> None:
    """A program that reads what no kernel writes, before `await_inputs`, need not hold up the next."""
    if OVERLAP:
        gdc_launch_dependents()


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Starts to fill the L2 cache, which later writes also pass through: this may precede `await_inputs`."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointers], tl.int32, is_pure=False, pack=1)


# Triton's own versions of these two cost microseconds a call on the host.
def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def ceil_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length()
