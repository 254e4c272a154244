"""Qwen2 72B in GPTQ-Int4 on an 80 GB card: 25 prompts of 2,000 tokens, with no limit but the context's."""

import argparse

from engine import LLM, SamplingParams

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="Qwen/Qwen2-72B-Instruct-GPTQ-Int4")
arguments = parser.parse_args()

with LLM(
    arguments.model,
    max_model_len=8192,
    enforce_eager=True,
    trust_remote_code=True,
    gpu_memory_utilization=0.8,
) as llm:
    tokenizer = llm.get_tokenizer()
    # Stand-ins for your documents. No two start alike, so the prefix cache saves nothing.
    diaries = [
        " ".join(f"In {year}, {day * year % 89} ships came on day {day}." for day in range(1, 200))
        for year in range(1800, 1825)
    ]
    prompts = [{"prompt_token_ids": tokenizer.encode(diary)[:2000]} for diary in diaries]
    # A max_tokens that does not fit is no error: the answer then ends with the context.
    params = SamplingParams(max_tokens=8192, stop_token_ids=[tokenizer.eos_token_id])
    for output in llm.generate(prompts, params):
        (answer,) = output.outputs
        print(f"{len(answer.token_ids):5} tokens, {answer.finish_reason}: {answer.text[:60]!r}")
