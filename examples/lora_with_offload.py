"""Gemma 2 9B with a LoRA adapter on a 16 GB card, keeping 8 GiB of its weights in host memory."""

import argparse

from engine import LLM, LoRARequest, SamplingParams

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="google/gemma-2-9b-it")
parser.add_argument("--adapter", required=True, help="A PEFT folder or a hub name, of rank 64 at most.")
parser.add_argument("--nf4", action="store_true", help="Round the model to 4 bits, for a QLoRA adapter.")
arguments = parser.parse_args()

with LLM(
    arguments.model,
    tensor_parallel_size=1,
    dtype="bfloat16",
    enforce_eager=True,
    max_model_len=3201,
    enable_prefix_caching=True,
    gpu_memory_utilization=0.9,
    cpu_offload_gb=8,
    swap_space=0,  # Accepted for vLLM's sake, and without effect.
    enable_lora=True,
    max_lora_rank=64,
    **({"quantization": "bitsandbytes", "load_format": "bitsandbytes"} if arguments.nf4 else {}),
) as llm:
    print(llm.plan)
    question = [{"role": "user", "content": "Explain in two sentences why the sky is blue."}]
    tuned, base = llm.chat(
        [question, question],
        SamplingParams(temperature=0, max_tokens=48),
        lora_request=[LoRARequest("tuned", 1, arguments.adapter), None],
    )

print("With the adapter:", tuned.outputs[0].text)
print("Without it:", base.outputs[0].text)
