"""The engine beside llama.cpp, on one GGUF file and as many threads. The two take turns, case by case.

python benchmarks/versus_llama_cpp.py llama-3-8b --llama-bench PATH --batch-sizes 1 16 --prefill-tokens 256

Batches need `llama-batched-bench` in the same folder. Neither of llama.cpp's programs samples.
"""

import argparse
import json
import resource
import statistics
import subprocess
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from random_gguf import write_random_gguf

from engine import LLM
from engine.bench.measure import generate_exactly
from engine.bench.workload import Workload, run_workload


def measure_peer(llama_bench: Path, model: Path, case: Workload) -> float:
    """Tokens per second, with llama.cpp's defaults."""

    def run(program: Path, *options: object) -> dict[str, float]:
        command = program, "-m", model, "-t", torch.get_num_threads(), *options
        done = subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True)
        return json.loads(next(line for line in done.stdout.splitlines() if line.startswith("{")))

    if case.prefill_tokens:
        return run(llama_bench, "-p", case.prefill_tokens, "-n", 0, "-r", 1, "-o", "jsonl")["avg_ts"]
    (size,), prompt, output = case.batch_sizes, case.prompt_tokens, case.output_tokens
    if size == 1:
        return run(llama_bench, "-p", 0, "-d", prompt, "-n", output, "-r", 1, "-o", "jsonl")["avg_ts"]
    lengths = "-npp", prompt, "-ntg", output, "-npl", size, "-c", size * (prompt + output)
    return run(llama_bench.with_name("llama-batched-bench"), *lengths, "--output-format", "jsonl")["speed_tg"]


def compare(model: Path, llama_bench: Path, workload: Workload) -> None:
    once = replace(workload, batch_sizes=(), prefill_tokens=0, repeats=1)
    cases = {f"batch {size}": replace(once, batch_sizes=[size]) for size in workload.batch_sizes}
    if workload.prefill_tokens:
        cases["prefill"] = replace(once, prefill_tokens=workload.prefill_tokens)
    start = time.perf_counter()
    # Each turn draws the same prompts.
    with LLM(model, skip_tokenizer_init=True, enable_prefix_caching=False) as llm:
        print(f"Loaded on {llm.plan.device} in {time.perf_counter() - start:.1f} s", flush=True)
        generate = partial(generate_exactly, llm)
        for name, case in cases.items():
            turns = [
                (
                    next(run_workload(generate, 1000, case)).tokens_per_second,
                    measure_peer(llama_bench, model, case),
                )
                for _ in range(workload.repeats)
            ]
            ours, peer = map(statistics.median, zip(*turns, strict=True))
            ratios = ", ".join(f"{own / other:.2f}" for own, other in turns)
            print(f"{name}: {ours:,.1f} tokens/s, llama.cpp {peer:,.1f}; ratios by turn {ratios}", flush=True)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"Peak host memory {peak / 1e9:.2f} GB, for a file of {model.stat().st_size / 1e9:.2f} GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", help="a GGUF file, or a shape for random_gguf.py")
    parser.add_argument("--llama-bench", type=Path, required=True, help="built from source, for this machine")
    parser.add_argument("--file-type", default="Q4_K_M", help="for a shape")
    parser.add_argument("--batch-sizes", type=int, nargs="*", default=[1, 16])
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--output-tokens", type=int, default=128)
    parser.add_argument("--prefill-tokens", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = vars(parser.parse_args())
    name, llama_bench, file_type = map(arguments.pop, ("model", "llama_bench", "file_type"))
    with tempfile.TemporaryDirectory() as folder:
        if not (model := Path(name)).is_file():
            write_random_gguf(name, model := Path(folder, "random.gguf"), file_type)
        compare(model, llama_bench, Workload(**arguments))


if __name__ == "__main__":
    main()
