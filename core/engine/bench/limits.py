"""How fast this machine can read and multiply, and so how fast a model could possibly run on it."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from engine.bench.workload import Result, Workload
from engine.loading.planner import Blueprint
from engine.plugin import Target

_TRIES = 10


@dataclass(frozen=True)
class Limits:
    read_bytes_per_second: float
    flops_per_second: float


def measure_limits(target: Target) -> Limits:
    """The best of a few large reads, by torch and by our own kernel, and of square products in torch."""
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
    return Limits(
        read_bytes_per_second=large.nbytes / min(by_kernel, best_seconds(large.sum)),
        flops_per_second=2 * side**3 / best_seconds(lambda: matrix @ matrix.T),
    )


class Roofline:
    """A step takes at least as long as reading its weights and cache, and as long as its matrix products."""

    def __init__(self, blueprint: Blueprint, limits: Limits) -> None:
        skeleton, plan = blueprint.skeleton, blueprint.plan
        self._limits = limits
        nbytes = {
            module.name: spec.nbytes(module.whole, blueprint.target)
            for module, spec in skeleton.specs.items()
        }
        used = [
            (site, module) for site in skeleton.sites for module in site.modules if module.kind != "embedding"
        ]
        self._weight_bytes = sum(nbytes[site.tied_to or module.name] for site, module in used)
        self._flops_per_token = sum(2 * m.rows * m.columns for _, m in used if m.kind == "linear")
        self._flops_per_sample = sum(2 * m.rows * m.columns for _, m in used if m.kind == "head")
        self._kv_bytes_per_token = plan.block_bytes / plan.block_size

    def tokens_per_second(self, result: Result, workload: Workload) -> float:
        if result.case == "prefill":
            return workload.prefill_tokens / self._step_seconds(1, workload.prefill_tokens, 0)
        count, prompt, output = result.sequences, workload.prompt_tokens, workload.output_tokens
        decode = self._step_seconds(count, 1, prompt + output / 2)
        if result.case == "decode":
            return count / decode
        return count * output / (self._step_seconds(count, prompt, 0) + (output - 1) * decode)

    def _step_seconds(self, num_sequences: int, tokens_each: int, context: float) -> float:
        flops = num_sequences * (tokens_each * self._flops_per_token + self._flops_per_sample)
        nbytes = self._weight_bytes + num_sequences * context * self._kv_bytes_per_token
        return max(flops / self._limits.flops_per_second, nbytes / self._limits.read_bytes_per_second)
