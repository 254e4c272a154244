"""What can be measured of parallelism without several GPUs: each rank's bytes, and scaling on a CPU.

python benchmarks/parallel.py bytes
python benchmarks/parallel.py cpu
"""

import argparse
import random
import statistics
import time
from contextlib import ExitStack

import torch

from engine import LLM
from engine.bench.measure import generate_exactly
from engine.bench.shapes import model_for
from engine.loading.core_plugin import create_host
from engine.loading.planner import draw_up_ranks

ACT_ORDER = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": True}
# The shape, the format, and the sizes of the tensor group and of the pipeline.
SPLITS = [
    ("smollm2-135m", None, 2, 1),
    ("llama-3-8b", None, 3, 1),
    ("llama-3-8b", None, 1, 4),
    ("llama-3-70b", "aqlm", 2, 1),
    ("llama-3-70b", "gguf", 2, 1),
    ("llama-3-70b", "gguf", 8, 1),
    ("llama-3-70b", "gguf", 1, 3),
    ("qwen2-72b", "gptq", 4, 1),
    ("qwen2-72b", ACT_ORDER, 2, 1),
    ("qwen2-72b", ACT_ORDER, 4, 1),
    ("mixtral-8x7b", "awq", 2, 2),
    ("qwen3-30b-a3b", "awq", 4, 1),
]
SEQUENCES, PROMPT_TOKENS, OUTPUT_TOKENS, ROUNDS = 16, 128, 128, 5


def weigh_ranks(shape: str, quantization: object, tp: int, pp: int) -> list[int]:
    config = {"quant_method": quantization} if isinstance(quantization, str) else quantization
    with model_for(shape) as model:
        values = {"model": model, "load_format": "dummy", "gpu_memory": "200GiB", "max_model_len": 64}
        values |= {"hf_overrides": config and {"quantization_config": config}}
        values |= {"tensor_parallel_size": tp, "pipeline_parallel_size": pp}
        return [rank.plan.weight_bytes for rank in draw_up_ranks(create_host(), values, may_imagine=True)]


def report_bytes() -> None:
    for shape, quantization, tp, pp in SPLITS:
        (alone,), ranks = weigh_ranks(shape, quantization, 1, 1), weigh_ranks(shape, quantization, tp, pp)
        name = "act-order gptq" if quantization is ACT_ORDER else quantization or "dense"
        print(
            f"{shape}, {name}, -tp {tp} -pp {pp}: the fullest rank has {max(ranks) / 2**30:.2f} GiB, "
            f"{max(ranks) / statistics.mean(ranks) - 1:.1%} over the mean. "
            f"Together they hold {sum(ranks) / alone - 1:.1%} more than one."
        )


def report_cpu() -> None:
    """Each rank has one thread and as many sequences. The layouts take turns, because speed drifts."""
    torch.set_num_threads(1)
    layouts = {
        "one rank": {},
        **{f"{way} 2": {f"{way}_parallel_size": 2} for way in ("data", "pipeline", "tensor")},
    }
    rates, rng = {name: [] for name in layouts}, random.Random(0)
    options = {"load_format": "dummy", "skip_tokenizer_init": True, "device": "cpu", "max_model_len": 512}
    with model_for("smollm2-135m") as model, ExitStack() as stack:
        engines = {
            name: stack.enter_context(LLM(model, **options, **sizes)) for name, sizes in layouts.items()
        }
        for _ in range(ROUNDS):
            for name, llm in engines.items():
                count = SEQUENCES * llm.plan.parallelism.num_ranks
                prompts = [rng.choices(range(2**15), k=PROMPT_TOKENS) for _ in range(count)]
                start = time.perf_counter()
                generate_exactly(llm, prompts, OUTPUT_TOKENS)
                rates[name].append(count * OUTPUT_TOKENS / (time.perf_counter() - start))
    for name, own in rates.items():
        ratios = sorted(rate / alone for rate, alone in zip(own, rates["one rank"], strict=True))
        spread = f"{statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        print(f"{name}: {statistics.median(own):.0f} tokens/s, {spread}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("what", choices=["bytes", "cpu"])
    report_bytes() if parser.parse_args().what == "bytes" else report_cpu()
