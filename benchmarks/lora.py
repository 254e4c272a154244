"""The speed with adapters on every linear layer, as a share of the same model's without LoRA.

python benchmarks/lora.py llama-3-8b --options '{"quantization": "awq", "dtype": "float16"}'
"""

import argparse
import itertools
import json
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from engine import LLM, LoRARequest
from engine.bench.measure import generate_exactly
from engine.bench.shapes import model_for
from engine.bench.workload import Workload, run_workload
from engine.loading.core_plugin import create_host
from engine.loading.planner import draw_up
from engine.plugin import Outline, Settings


def write_adapter(folder: Path, outline: Outline, rank: int) -> None:
    """Weak enough to leave the routing of experts as even as it was."""
    tensors = {}
    for module in (module for site in outline.sites for module in site.modules if module.kind == "linear"):
        for name, shape in ("lora_A", (rank, module.columns)), ("lora_B", (module.rows, rank)):
            values = torch.randn(shape, dtype=torch.bfloat16) / 512
            tensors[f"base_model.model.{module.name}.{name}.weight"] = values
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": rank}))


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
    return parser.parse_args()


def main() -> None:
    arguments, host = parse_arguments(), create_host(())
    workload = Workload(**arguments.workload)
    with model_for(arguments.model) as model, tempfile.TemporaryDirectory() as scratch:
        options: dict[str, Any] = {"model": model, "load_format": "dummy", "skip_tokenizer_init": True}
        options |= arguments.options
        blueprint = draw_up(host, Settings(options, host.options))

        def measure(llm: LLM, adapters: Sequence[LoRARequest | None]) -> list[float]:
            results = run_workload(partial(generate, llm, adapters), blueprint.model.vocab_size, workload)
            return [result.tokens_per_second for result in results]

        def report(label: str, rates: list[float]) -> None:
            cells = (f"{rate:10,.1f} {rate / base:6.1%}" for rate, base in zip(rates, bases, strict=True))
            print(f"{label:12}", *cells, flush=True)

        print("tokens/s at batch", *workload.batch_sizes, "and in prefill")
        with LLM(**options) as llm:
            report("LoRA off", bases := measure(llm, [None]))
        limits = {"max_loras": arguments.adapters, "max_lora_rank": max(arguments.ranks)}
        with LLM(**options, **limits, enable_lora=True) as llm:
            report("no adapter", measure(llm, [None]))
            for rank in arguments.ranks:
                folders = [Path(scratch, f"{rank}-{number}") for number in range(arguments.adapters)]
                for folder in folders:
                    write_adapter(folder, blueprint.outline, rank)
                adapters, start = (
                    [LoRARequest("random", 1, folder) for folder in folders],
                    time.perf_counter(),
                )
                generate(llm, adapters[:1], [[0]], 1)
                print(f"{'':12} the first token of a new adapter: {time.perf_counter() - start:.2f} s")
                report(f"rank {rank}", measure(llm, adapters))


if __name__ == "__main__":
    main()
