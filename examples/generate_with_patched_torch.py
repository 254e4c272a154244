"""Gemma 2B in a process where another library has changed torch's defaults, which the engine leaves alone."""

import argparse

import torch

from engine import LLM, SamplingParams

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="google/gemma-2b")
arguments = parser.parse_args()

# As the other library might. On the meta device, any tensor that relied on the default would hold no data.
torch.set_default_device("cuda" if torch.cuda.is_available() else "meta")
torch.set_default_dtype(torch.float16)
torch.set_grad_enabled(False)

prompts = ["The tallest mountain is", "A good breakfast has", "In the year 2050,", "My favourite book is"]
with LLM(arguments.model, tensor_parallel_size=1, gpu_memory_utilization=0.9) as llm:
    for output in llm.generate(prompts, SamplingParams(temperature=0.8, top_p=0.95)):
        print(f"{output.prompt!r} -> {output.outputs[0].text!r}")

print("torch's defaults:", torch.get_default_device(), torch.get_default_dtype(), torch.is_grad_enabled())
