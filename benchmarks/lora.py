"""The speed with adapters on every linear layer, as a share of the same model's without LoRA.

python benchmarks/lora.py llama-3-8b --options '{"quantization": "awq", "dtype": "float16"}'
"""

import argparse
import itertools
import json
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

from engine import LLM, LoRARequest
from engine.bench.measure import generate_exactly
from engine.bench.shapes import model_for
from engine.bench.workload import Generate, Workload, run_workload
from engine.loading.core_plugin import create_host
from engine.loading.planner import draw_up
from engine.plugin import Outline

# Two engines share the device, and every turn has the same prompts.
OPTIONS = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "kv_cache_memory_bytes": 4 << 30,
    "enable_prefix_caching": False,
}


def write_adapter(folder: Path, outline: Outline, rank: int) -> LoRARequest:
    """Weak enough to leave the routing of experts as even as it was."""
    tensors = {}
    for module in (module for site in outline.sites for module in site.modules if module.kind == "linear"):
        for name, shape in ("lora_A", (rank, module.columns)), ("lora_B", (module.rows, rank)):
            values = torch.randn(shape, dtype=torch.bfloat16) / 512
            tensors[f"base_model.model.{module.name}.{name}.weight"] = values
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": rank}))
    return LoRARequest("random", 1, folder)


def generate(llm: LLM, adapters: Sequence[LoRARequest | None], prompts: list[list[int]], count: int) -> None:
    in_turn = list(itertools.islice(itertools.cycle(adapters), len(prompts)))
    generate_exactly(llm, prompts, count, lora_request=in_turn)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", help="a shape that `engine bench` knows, a folder or a hub name")
    parser.add_argument("--options", type=json.loads, default={}, help="of the engine, as JSON")
    parser.add_argument("--workload", type=json.loads, default={}, help="fields of Workload, as JSON")
    parser.add_argument("--ranks", type=int, nargs="+", default=[16], help="max_lora_rank is the highest")
    parser.add_argument("--adapters", type=int, default=8, help="which a batch's prompts take in turn")
    parser.add_argument("--turns", type=int, default=1, help="of all cases, for a machine whose speed drifts")
    return parser.parse_args()


def main() -> None:
    arguments, host = parse_arguments(), create_host(())
    workload = Workload(**arguments.workload)
    with ExitStack() as stack:
        model, scratch = map(stack.enter_context, (model_for(arguments.model), tempfile.TemporaryDirectory()))
        options: dict[str, Any] = {"model": model, **OPTIONS, **arguments.options}
        blueprint = draw_up(host, options)
        limits = {"max_loras": arguments.adapters, "max_lora_rank": max(arguments.ranks)}
        plain = stack.enter_context(LLM(**options))
        llm = stack.enter_context(LLM(**options, **limits, enable_lora=True))

        cases = {"LoRA off": partial(generate, plain, [None]), "no adapter": partial(generate, llm, [None])}
        for rank in arguments.ranks:
            folders = [Path(scratch, f"{rank}-{number}") for number in range(arguments.adapters)]
            adapters = [write_adapter(folder, blueprint.outline, rank) for folder in folders]
            cases[f"rank {rank}"], start = partial(generate, llm, adapters), time.perf_counter()
            generate(llm, adapters[:1], [[0]], 1)
            print(f"The first token of a new adapter of rank {rank}: {time.perf_counter() - start:.2f} s")

        def measure(case: Generate) -> list[float]:
            return [
                each.tokens_per_second for each in run_workload(case, blueprint.model.vocab_size, workload)
            ]

        rates = np.array([list(map(measure, cases.values())) for _ in range(arguments.turns)])
    print("tokens/s at batch", *workload.batch_sizes, "and in prefill")
    for label, *columns in zip(cases, np.median(rates, 0), np.median(rates / rates[:, :1], 0), strict=True):
        print(f"{label:12}", *(f"{rate:10,.1f} {share:6.1%}" for rate, share in zip(*columns, strict=True)))


if __name__ == "__main__":
    main()
