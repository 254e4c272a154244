"""Serves large models with random weights on ranks that share one GPU, and reports what each rank holds.

That shows that they fit and agree with one rank. It says nothing of speed: such ranks wait for each other.

python -m benchmarks.split_models [CASE ...]
"""

import argparse
import random
import subprocess
import tempfile
import time

import torch

from engine import LLM, SamplingParams
from engine.bench.shapes import model_for
from tests.support.server import Server

_70B = "--max-model-len 8192 -tp 2 --disable-custom-all-reduce --cpu-offload-gb 10"
# The shape, the format, the flags, the number of ranks and the memory of each.
CASES = {
    "aqlm": ("llama-3-70b", "aqlm", _70B, 2, "16GiB"),
    "gguf": ("llama-3-70b", "gguf", _70B, 2, "16GiB"),
    "mixtral": ("mixtral-8x7b", "awq", "--tensor-parallel-size 2 --pipeline-parallel-size 2", 4, "24GiB"),
    "two-mixtrals": ("mixtral-8x7b", "awq", "-tp 2 -dp 2", 4, "24GiB"),
}
RANDOM_WEIGHTS = {"load_format": "dummy", "skip_tokenizer_init": True}
DTYPES = "bfloat16", "float16"
PROMPT = random.Random(0).choices(range(32000), k=300)


def read_card(query: str) -> list[float]:
    """In GiB."""
    command = ["nvidia-smi", f"--query-{query}", "--format=csv,noheader,nounits"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    return [round(int(line) / 2**10, 2) for line in lines if line.isdigit()]


def serve(model: str, quantization: str, flags: str, num_ranks: int, memory: str) -> list[float]:
    options = {
        "quantization": quantization,
        "gpu_memory": memory,
        "device": "cuda:" + ",".join("0" * num_ranks),
    }
    (idle,), start = read_card("gpu=memory.used"), time.perf_counter()
    with (
        tempfile.TemporaryDirectory() as scratch,
        Server(model, scratch, *flags.split(), with_hazards=False, **RANDOM_WEIGHTS, **options) as server,
    ):
        print(f"{server.wait_ready().log}Ready in {time.perf_counter() - start:.0f} s", flush=True)
        request = {"prompt": [PROMPT, PROMPT[::-1] * 9, PROMPT[:5]], "max_tokens": 8, "ignore_eos": True}
        answer = server.call("/v1/completions", request | {"prompt_logprobs": 0}).json
        assert answer["usage"]["completion_tokens"] == 24 and server.health()["restarts"] == 0, answer
        (used,) = read_card("gpu=memory.used")
        print(
            f"{(used - idle) / num_ranks:.2f} GiB a rank; by process: {read_card('compute-apps=used_memory')}"
        )
        server.process.terminate()
        server.process.wait()
    scored = zip(PROMPT[1:], answer["choices"][0]["prompt_logprobs"][1:], strict=True)
    return [entries[str(token)]["logprob"] for token, entries in scored]


def score_on_one_rank(model: str, quantization: str, dtype: str) -> list[float]:
    small = {"enforce_eager": True, "max_model_len": 512, "max_num_seqs": 1, "max_num_batched_tokens": 512}
    with LLM(
        model, quantization=quantization, dtype=dtype, **RANDOM_WEIGHTS, **small, num_gpu_blocks_override=40
    ) as llm:
        (output,) = llm.generate(PROMPT, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    return [
        entries[token].logprob for token, entries in zip(PROMPT[1:], output.prompt_logprobs[1:], strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"any of {', '.join(CASES)}")
    for shape, quantization, *others in map(CASES.get, parser.parse_args().cases):
        with model_for(shape) as model:
            found = torch.tensor(serve(model, quantization, *others))
            alone, finer = (torch.tensor(score_on_one_rank(model, quantization, each)) for each in DTYPES)
        # Deep random models magnify rounding, so the yardstick is what it does to one rank.
        errors = [(each - finer).abs().mean() for each in (found, alone)]
        print(
            f"Logprobs spread by {finer.std():.2f}. From one rank's in float16, the ranks' are "
            f"{errors[0]:.3f} away on average, and one rank's in bfloat16 {errors[1]:.3f}.",
            flush=True,
        )


if __name__ == "__main__":
    main()
