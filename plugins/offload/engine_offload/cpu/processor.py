"""Products that the CPU computes from weights where they lie, for a device that waits for them.

Activations go both ways through one locked arena, which kernels of the device write and read. Copies would
queue behind the weights that are crossing the link.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor

from engine.kernels import Routing
from engine.kernels.cpu.jobs import Arena, Job, JobRecorder, UnrecordableError
from engine.kernels.cpu.routing import sort_pairs
from engine.kernels.cpu.squad import Squad
from engine.plugin import Batch, ExpertStack, Site, SiteOutline, Target
from engine_offload.cpu.handover import Handover, HandoverError, handover_through
from engine_offload.cpu.threads import count_threads
from engine_offload.host_memory import HostMemory
from engine_offload.link import Arrival
from engine_offload.locking import Locker
from engine_offload.options import CPU_STEP_SIZES
from engine_offload.parcels import parcel_of

_FLOAT, _INT = torch.float32, torch.int32
_SPARE_ARENA_BYTES = 1 << 16


@dataclass(frozen=True)
class LinearProduct:
    """For up to so many tokens as `x` has rows. The tensors are the device's views of the arena."""

    handover: Handover
    job: Job
    x: Tensor
    out: Tensor

    def apply(self, x: Tensor, batch: Batch | None = None) -> Tensor:
        _pass(x, self.x[: len(x)])
        self.handover.start(self.job)()
        return _pass(self.out[: len(x)], x.new_empty(len(x), self.out.shape[1]))


@dataclass(frozen=True)
class GroupedProduct:
    """Likewise. The rows of pairs whose experts it is not given are zero."""

    handover: Handover
    job: Job
    x: Tensor
    out: Tensor
    experts: Tensor
    rows: Tensor

    def start(self, x: Tensor, experts: Tensor, rows: Tensor) -> Arrival:
        """`rows` has each expert's row in the stack, or -1 to leave it out."""
        _pass(rows, self.rows)
        _pass(x, self.x[: len(x)])
        _pass(experts, self.experts[: len(experts)])
        if len(experts) < len(self.experts):
            self.experts[len(experts) :].fill_(-1)
        return self.handover.start(self.job)


class Processor:
    """A product must have been read before the next one starts."""

    def __init__(self, target: Target, sites: Sequence[SiteOutline], locker: Locker | None) -> None:
        """Raises HandoverError if the device cannot be given the arena, or cannot post jobs."""
        self._target = target
        self.obstacle = "there is no whole weight for it to take"
        """Why it might have no share."""
        # Inputs may be reordered, padded and rounded, and outputs joined.
        row_floats = [site.experts_per_token * (4 * site.columns + 2 * site.rows) for site in sites]
        size = max(CPU_STEP_SIZES) * max(row_floats) * _FLOAT.itemsize + _SPARE_ARENA_BYTES
        like = torch.empty(size, dtype=torch.uint8, device="meta")
        with ExitStack() as stack:
            memory = stack.enter_context(closing(HostMemory(locker)))
            parts = memory.allocate({"arena": like, "cell": like.new_empty(1, dtype=torch.int64)})
            if memory.setback:
                raise HandoverError("no memory could be locked to pass it the activations")
            self._arena, whole = parts["arena"], parcel_of(parts)
            self._mapped = locker.map(whole) if locker else whole
            self.squad = stack.enter_context(closing(Squad(count_threads())))
            self.squad.start()
            self._recorder = JobRecorder(self.squad)
            # A grouped site has a job for tokens' rows and one for pairs'.
            cell, most_jobs = parts["cell"], 2 * len(CPU_STEP_SIZES) * len(sites)
            self.handover = stack.enter_context(
                closing(handover_through(cell, self._on_device(cell), most_jobs))
            )
            # With nothing to wait for, this only shows whether the driver allows it.
            self.handover.join()
            self.close = stack.pop_all().close

    def record_linear(self, site: Site, outline: SiteOutline, num_tokens: int) -> LinearProduct | None:
        """None if the CPU would need torch for it, and so Python."""
        arena, product = Arena(self._arena), site.product([each.for_cpu() for each in site.weights])
        x = arena.take((num_tokens, outline.columns), _FLOAT)
        if not (job := self._record(lambda: product(x, cast(Batch, None)), arena)):
            return None
        return LinearProduct(self.handover, job, self._on_device(x), self._on_device(job.output))

    def record_grouped(
        self, site: Site, outline: SiteOutline, num_tokens: int, num_rows: int
    ) -> GroupedProduct | None:
        """Its input has a row for each token or for each pair. Also None if the experts are not all alike."""
        (stack, *others), arena = site.weights, Arena(self._arena)
        if others:
            return None
        x = arena.take((num_rows, outline.columns), _FLOAT)
        experts = arena.take((num_tokens, outline.experts_per_token), _INT).fill_(-1)
        rows = arena.take((outline.num_experts,), _INT).fill_(-1)
        assert isinstance(stack, ExpertStack)
        chosen = replace(stack.for_cpu(), slots=rows)
        routing = Routing(experts, x.new_zeros(experts.shape), outline.num_experts)
        if not (job := self._record(lambda: chosen.apply_grouped(x, sort_pairs(routing)), arena)):
            return None
        return GroupedProduct(self.handover, job, *map(self._on_device, (x, job.output, experts, rows)))

    def make_input(self, num_tokens: int, outline: SiteOutline) -> Tensor:
        """For a trial. Its values do not bear on the time."""
        target = self._target
        return torch.ones(num_tokens, outline.columns, dtype=target.compute_dtype, device=target.device)

    def _record(self, call: Callable[[], Tensor], arena: Arena) -> Job | None:
        try:
            return self._recorder.record(call, arena)
        except UnrecordableError as error:
            self.obstacle = f"it cannot multiply these weights alone: {error}"
            return None

    def _on_device(self, tensor: Tensor) -> Tensor:
        start = tensor.data_ptr() - self._arena.data_ptr()
        return self._mapped[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)


def _pass(source: Tensor, destination: Tensor) -> Tensor:
    """Always a kernel, which `copy_` is only between dtypes."""
    return torch.mul(source, 1, out=destination)
