"""How fast this machine can read and multiply, and so how fast a model could possibly run on it."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from engine.bench.workload import Result, Workload
from engine.loading.blueprint import Blueprint
from engine.plugin import Plan, Target
from engine.plugin.sites import SiteKind

_TRIES = 10


@dataclass(frozen=True)
class Limits:
    read_bytes_per_second: float
    flops_per_second: float
    link_bytes_per_second: float


def measure_limits(target: Target) -> Limits:
    """The best of a few large reads, by torch and by our own kernel; of square products; and of copies."""
    on_gpu = target.device.type == "cuda"
    side, num_rows = (8192, 2**17) if on_gpu else (2048, 2**16)
    generator = torch.Generator(target.device).manual_seed(0)
    matrix = torch.randn(side, side, dtype=target.compute_dtype, device=target.device, generator=generator)
    large = target.kernels.store_weight(matrix.repeat(num_rows // side, 1))

    def best_seconds(operation: Callable[[], object]) -> float:
        best, calls = math.inf, 10 if on_gpu else 1
        for _ in range(_TRIES):
            start = time.perf_counter()
            for _ in range(calls):
                operation()
            if on_gpu:
                torch.cuda.synchronize(target.device)
            best = min(best, (time.perf_counter() - start) / calls)
        return best

    by_kernel = best_seconds(lambda: target.kernels.linear(matrix[:1], large, target.exact))
    on_host = torch.ones_like(matrix, device="cpu", pin_memory=on_gpu)
    place = torch.empty_like(matrix)
    return Limits(
        link_bytes_per_second=on_host.nbytes / best_seconds(lambda: place.copy_(on_host, non_blocking=True)),
        read_bytes_per_second=large.nbytes / min(by_kernel, best_seconds(large.sum)),
        flops_per_second=2 * side**3 / best_seconds(lambda: matrix @ matrix.T),
    )


class _Cost(NamedTuple):
    """Of one site, with all its experts."""

    kind: SiteKind
    nbytes: int
    flops: int
    share: float
    """Of the site that one token uses."""


class Roofline:
    """A step takes at least as long as reading its weights and cache, as its products, and as its copies.

    Tokens are taken to choose their experts evenly and independently.
    """

    def __init__(self, blueprint: Blueprint, plan: Plan, limits: Limits) -> None:
        """The plan is the running engine's, which knows what the CPU spares the link."""
        self._plan, self._placement, self._limits = plan, blueprint.placement, limits
        nbytes = {site.name: site.nbytes for site in blueprint.outline.sites}
        self._costs = [
            _Cost(
                site.kind,
                nbytes[site.tied_to or site.name],
                sum(2 * module.rows * module.columns for module in site.modules),
                site.experts_per_token / site.num_experts,
            )
            for site in blueprint.outline.sites
            if site.kind != "embedding"
        ]

    def tokens_per_second(self, result: Result, workload: Workload) -> float:
        if result.case == "prefill":
            return workload.prefill_tokens / self._step_seconds(1, workload.prefill_tokens, 0)
        count, prompt, output = result.sequences, workload.prompt_tokens, workload.output_tokens
        decode = self._step_seconds(count, 1, prompt + output / 2)
        if result.case == "decode":
            return count / decode
        return count * output / (self._step_seconds(count, prompt, 0) + (output - 1) * decode)

    def _step_seconds(self, num_sequences: int, tokens_each: int, context: float) -> float:
        plan, num_tokens = self._plan, num_sequences * tokens_each
        flops = sum(
            c.flops * c.share * (num_sequences if c.kind == "head" else num_tokens) for c in self._costs
        )
        nbytes = sum(cost.nbytes * (1 - (1 - cost.share) ** num_tokens) for cost in self._costs)
        slots = sum(
            min(context, group.window or context) * group.pages_per_block for group in plan.cache_groups
        )
        nbytes += num_sequences * slots * plan.block_bytes / (plan.block_size * plan.pages_per_block)
        # A state is read, and written again.
        nbytes += num_sequences * 2 * plan.state_bytes
        limits, link_bytes = self._limits, self._placement.link_bytes(num_tokens) if self._placement else 0
        cpu_share = plan.host_weights.cpu_share(num_tokens) if plan.host_weights else 0
        return max(
            flops / limits.flops_per_second,
            nbytes / limits.read_bytes_per_second,
            link_bytes * (1 - cpu_share) / limits.link_bytes_per_second,
        )
