"""Copies from the host that run beside the device's other work."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

Copies: TypeAlias = Sequence[tuple[Tensor, Tensor]]
"""Destinations, each with its source."""
Arrival: TypeAlias = Callable[[], None]
"""Makes all later work wait for some copies."""


class Link:
    """That of a CPU, which copies at once."""

    def send(self, copies: Copies) -> Arrival:
        """They start after all the work and all the copies that have been launched so far."""

        def launch() -> None:
            for destination, source in copies:
                destination.copy_(source, non_blocking=True)

        return self.run(launch)

    def run(self, launch: Callable[[], None]) -> Arrival:
        """Likewise, for kernels that copy."""
        launch()
        return lambda: None


def link_to(device: torch.device) -> Link:
    return _CopyStream(device) if device.type == "cuda" else Link()


class _CopyStream(Link):
    def __init__(self, device: torch.device) -> None:
        # torch hands out a few streams in turn. Of this priority, none is one that the engine computes on.
        self._stream = torch.cuda.Stream(device, priority=-1)

    def run(self, launch: Callable[[], None]) -> Arrival:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            launch()
        wait: Arrival = self._stream.record_event().wait
        return wait
