"""The engine beside transformers' `generate`: one workload, one run, random weights.

python benchmarks/versus_transformers.py smollm2-135m --batch-sizes 1 16 --prefill-tokens 256
"""

import argparse
import json
from dataclasses import asdict
from functools import partial

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from engine.bench.measure import benchmark
from engine.bench.shapes import model_for
from engine.bench.workload import Result, Workload, run_workload
from engine.loading.dummy import embedding_gain


def generate(model: torch.nn.Module, prompts: list[list[int]], num_tokens: int) -> None:
    ids = torch.tensor(prompts, device=model.device)
    lengths = {"min_new_tokens": num_tokens, "max_new_tokens": num_tokens}
    model.generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=True, top_k=0, pad_token_id=0, **lengths
    ).cpu()


def measure_peer(name: str, device: str, dtype: str, workload: Workload) -> list[Result]:
    with model_for(name) as folder, torch.device(device):
        config = AutoConfig.from_pretrained(folder)
        model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).eval()
    model.get_input_embeddings().weight.data *= embedding_gain(config)
    return list(run_workload(partial(generate, model), config.vocab_size, workload, is_peer=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", help="a shape that `engine bench` knows, a folder or a hub name")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 64])
    parser.add_argument("--output-tokens", type=int, default=128)
    parser.add_argument("--prefill-tokens", type=int, default=2048)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peer-dtypes", nargs="+", help="the best counts; by default all three on a CPU")
    arguments = vars(parser.parse_args())
    name, dtypes = arguments.pop("model"), arguments.pop("peer_dtypes")
    workload = Workload(**arguments)

    ours, report = benchmark({"model": name}, [], workload)
    device = report["plan"]["device"]
    dtypes = dtypes or (["float32", "bfloat16", "float16"] if device == "cpu" else ["bfloat16"])
    peers = {dtype: measure_peer(name, device, dtype, workload) for dtype in dtypes}
    report["transformers"] = {
        dtype: [asdict(result) for result in results] for dtype, results in peers.items()
    }
    print(json.dumps(report, indent=2))
    for index, result in enumerate(ours):
        rate, dtype = max((results[index].tokens_per_second, dtype) for dtype, results in peers.items())
        print(f"{result}; transformers in {dtype} {rate:,.1f}; ratio {result.tokens_per_second / rate:.2f}")


if __name__ == "__main__":
    main()
