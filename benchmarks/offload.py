"""Speed and peak memory with weights on the host, beside what the link allows.

python benchmarks/offload.py llama-3-8b --options '{"cpu_offload_gb": 9.2}'
"""

import argparse
import json
import tempfile
import threading
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import psutil
import torch
from lora import generate, write_adapter

from engine import LLM
from engine.bench.limits import measure_limits
from engine.bench.measure import hit_rate
from engine.bench.shapes import model_for
from engine.bench.workload import Workload, run_workload
from engine.loading.blueprint import Blueprint
from engine.loading.core_plugin import create_host
from engine.loading.planner import draw_up
from engine.plugin import PluginInfo, Scope, format_bytes, hookimpl

_SAMPLING_SECONDS = 0.005


class LoadingPeaks:
    """A plugin that reports how far each memory rises while weights load, mapped files included."""

    @hookimpl
    def engine_plugin_info(self) -> PluginInfo:
        return PluginInfo(api_version=1)

    @hookimpl
    def engine_handle_steps(self) -> None:
        self._host, self._device = [psutil.Process().memory_info().rss], torch.cuda.memory_reserved()
        self._is_loaded = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    @hookimpl
    def engine_wrap_forward(self, scope: Scope) -> None:
        if scope.kind == "model":
            self._is_loaded.set()
            host, device = max(self._host) - self._host[0], torch.cuda.max_memory_reserved() - self._device
            print(f"Loading took {format_bytes(host)} of the host and {format_bytes(device)} of the device")

    def _watch(self) -> None:
        while not self._is_loaded.wait(_SAMPLING_SECONDS):
            self._host.append(psutil.Process().memory_info().rss)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", help="a shape that `engine bench` knows, a folder or a hub name")
    parser.add_argument("--options", type=json.loads, default={}, help="of the engine, as JSON")
    parser.add_argument("--workload", type=json.loads, default={}, help="fields of Workload, as JSON")
    parser.add_argument("--rank", type=int, help="also measure with an adapter on every linear layer")
    return parser.parse_args()


def fill_card_down_to(nbytes: int) -> torch.Tensor:
    """What is left, the driver's share included, is all that a card of that size has."""
    torch.cuda.empty_cache()
    return torch.empty(max(torch.cuda.mem_get_info()[1] - nbytes, 0), dtype=torch.uint8, device="cuda")


def measure(llm: LLM, blueprint: Blueprint, workload: Workload, adapter: object, link_rate: float) -> None:
    assert blueprint.placement and llm.plan.host_weights, "nothing is offloaded"
    before = llm.get_counters()
    for result in run_workload(partial(generate, llm, [adapter]), blueprint.model.vocab_size, workload):
        result.expert_hit_rate = hits = hit_rate(before, before := llm.get_counters())
        num_tokens = workload.prefill_tokens if result.case == "prefill" else result.sequences
        nbytes = blueprint.placement.link_bytes(num_tokens) * (1 - (hits or 0))
        ratio = num_tokens / result.tokens_per_second / (nbytes / link_rate)
        cpu_share = llm.plan.host_weights.cpu_share(num_tokens)
        traffic = f"{nbytes / 1e9:.2f} GB a step, {cpu_share:.0%} of it on the CPU"
        print(f"{result}; {traffic}, in {ratio:.3f} times what the link alone needs", flush=True)


def main() -> None:
    arguments = parse_arguments()
    with ExitStack() as stack:
        model, scratch = map(stack.enter_context, (model_for(arguments.model), tempfile.TemporaryDirectory()))
        options = {"model": model, "load_format": "dummy", "skip_tokenizer_init": True, **arguments.options}
        if arguments.rank:
            options |= {"enable_lora": True, "max_lora_rank": arguments.rank}
        blueprint = draw_up(create_host(), options)
        link_rate = measure_limits(blueprint.target).link_bytes_per_second
        print(f"The link carries {link_rate / 1e9:.1f} GB/s. Planned:\n{blueprint.plan}")

        ballast = fill_card_down_to(blueprint.fitter.hardware.memory_bytes)
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        llm = stack.enter_context(LLM(**options, plugins=[LoadingPeaks()]))
        print(f"Ready in {time.perf_counter() - start:.0f} s:\n{llm.plan}")

        adapters = (
            [write_adapter(Path(scratch, "lora"), blueprint.outline, arguments.rank)]
            if arguments.rank
            else []
        )
        for adapter in [None, *adapters]:
            print("With an adapter:" if adapter else "The base model:")
            measure(llm, blueprint, Workload(**arguments.workload), adapter, link_rate)
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        peak, in_use = (
            torch.cuda.max_memory_reserved() - len(ballast),
            total_bytes - free_bytes - len(ballast),
        )
        print(f"torch's peak was {format_bytes(peak)}; with the driver's, {format_bytes(in_use)} is in use")


if __name__ == "__main__":
    main()
