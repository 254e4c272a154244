"""What the front asks of a worker, and the worker that lives in the front's process."""

import gc
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import torch

from engine.errors import InsufficientMemoryError, WorkerError, first_line
from engine.loading.blueprint import Blueprint
from engine.parallel.channel import Channel
from engine.plugin import Plan
from engine.runtime.cuda_graphs import apart_from_captures
from engine.runtime.messages import Drawn, Sampled, Sampling, Step
from engine.runtime.runner import Runner
from engine.runtime.startup import start_runner
from engine.runtime.team import Team
from engine.runtime.torch_state import isolated

T = TypeVar("T")


class WorkerFault(WorkerError):
    """A worker's process has died, hung or failed. Another can take its place."""


@dataclass(slots=True)
class Answer(Generic[T]):
    value: T | None = None
    """None until it has come."""


class Worker(Protocol):
    """All the ranks of a replica. Those in other processes are never waited for, once they are ready."""

    @property
    def channels(self) -> Sequence[Channel]:
        """Answers come by passing these to `exchange`, and then calling `check`."""

    @property
    def is_failing(self) -> bool:
        """Whether `check` is only waiting to learn the cause."""

    def wait_ready(self, keeps_waiting: Callable[[], bool]) -> Plan:
        """Load, and return the plan as measured. One that loads elsewhere keeps asking whether to wait."""

    def forward(self, step: Step) -> None: ...

    def sample(self, sampling: Sampling) -> None: ...

    def collect(self) -> Answer[Sampled]:
        """The results of the last `sample`."""

    def draft(self, steps: Sequence[tuple[Step, Sampling]]) -> Answer[Drawn]:
        """The tokens that each step draws, from the draft model if there is one. None is in flight."""

    def read_counters(self) -> Answer[Mapping[str, int]]:
        """Those of the weights' stores, if there are any."""

    def check(self) -> None:
        """Fill in the answers that have come, or raise `WorkerFault`."""

    def interrupt(self) -> None:
        """From any thread: cut short a call that might not return soon. `close` must follow."""

    def close(self) -> None:
        """Give all memory back. It may be called again."""


class LocalWorker:
    runner: Runner
    channels, is_failing = (), False

    def __init__(self, blueprint: Blueprint, team: Team | None = None) -> None:
        self._blueprint, self._team = blueprint, team or Team()
        self._device = blueprint.target.device
        self._cleanup = ExitStack()

    def wait_ready(self, keeps_waiting: Callable[[], bool] | None = None) -> Plan:
        try:
            self.runner, plan = start_runner(self._blueprint, self._cleanup, self._team)
        except torch.OutOfMemoryError as error:
            traceback.clear_frames(error.__traceback__)
            raise InsufficientMemoryError(
                f"{self._device} ran out of memory during start-up ({first_line(error).split('. GPU')[0]}). "
                "Close other programs on it, or lower gpu_memory_utilization or max_num_batched_tokens."
            ) from None
        return plan

    def forward(self, step: Step) -> None:
        self.runner.forward(step)

    def sample(self, sampling: Sampling) -> None:
        self.runner.sample(sampling)

    def collect(self) -> Answer[Sampled]:
        return Answer(self.runner.collect())

    def draft(self, steps: Sequence[tuple[Step, Sampling]]) -> Answer[Drawn]:
        speculation = self._blueprint.fitter.speculation
        runner = self.runner.draft_runner if speculation and speculation.draft_model else self.runner
        return Answer(runner.run_all(steps) if runner else Drawn([], 0))

    def read_counters(self) -> Answer[Mapping[str, int]]:
        with isolated(self.runner.target):
            return Answer(dict(self.runner.store.counters()) if self.runner.store else {})

    def check(self) -> None:
        pass

    def interrupt(self) -> None:
        pass

    def close(self) -> None:
        if "_blueprint" not in vars(self):
            return
        if self._device.type == "cuda":
            with apart_from_captures():
                # After a fault, threads must still be ended and the host's memory given back.
                with suppress(RuntimeError):
                    torch.cuda.synchronize(self._device)
                self._cleanup.close()
        else:
            self._cleanup.close()
        # A kept exception's traceback can still reach these objects, so they are emptied, not only dropped.
        for blueprint in filter(None, (self._blueprint, self._blueprint.draft_model)):
            blueprint.skeleton.clear()
        if hasattr(self, "runner"):
            for runner in filter(None, (self.runner, self.runner.draft_runner)):
                vars(runner).clear()
        del self._blueprint
        gc.collect()
        if self._device.type == "cuda":
            with apart_from_captures():
                torch.cuda.empty_cache()
