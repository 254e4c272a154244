"""A long batch on a large model: Qwen2 72B in 4-bit GPTQ, on 25 prompts of 2,000 tokens, without graphs.

python benchmarks/long_batch.py
"""

import argparse
import random
import time
from collections import Counter

from engine import LLM, SamplingParams
from engine.bench.shapes import model_for

CONTEXT, NUM_PROMPTS, PROMPT_TOKENS, VOCAB_SIZE = 8192, 25, 2000, 152064
# Random weights draw tokens about evenly, so a few outputs pass all of these and reach the context's end.
NUM_STOP_TOKENS = 64


def main() -> None:
    argparse.ArgumentParser(description=__doc__.partition("\n")[0]).parse_args()
    rng, start = random.Random(0), time.perf_counter()
    prompts = [rng.choices(range(VOCAB_SIZE), k=PROMPT_TOKENS) for _ in range(NUM_PROMPTS)]
    stop_ids = rng.sample(range(VOCAB_SIZE), NUM_STOP_TOKENS)
    random_weights = {"load_format": "dummy", "quantization": "gptq", "skip_tokenizer_init": True}
    options = {"max_model_len": CONTEXT, "enforce_eager": True, "trust_remote_code": True}
    with (
        model_for("qwen2-72b") as model,
        LLM(model, **random_weights, **options, gpu_memory_utilization=0.8) as llm,
    ):
        print(f"Ready in {time.perf_counter() - start:.0f} s:\n{llm.plan}", flush=True)
        start = time.perf_counter()
        outputs = llm.generate(
            prompts, SamplingParams(max_tokens=CONTEXT, stop_token_ids=stop_ids), use_tqdm=False
        )
        seconds, stats = time.perf_counter() - start, llm.get_stats()
    completions = [output.outputs[0] for output in outputs]
    for each in completions:
        is_full = len(each.token_ids) == CONTEXT - PROMPT_TOKENS
        assert each.finish_reason == ("stop" if each.token_ids[-1] in stop_ids else is_full and "length"), (
            each
        )
    print(f"{stats.generated_tokens:,} tokens in {seconds:.0f} s and {stats.num_steps:,} steps")
    print(f"{dict(Counter(each.finish_reason for each in completions))}, {stats.num_preemptions} preemptions")


if __name__ == "__main__":
    main()
