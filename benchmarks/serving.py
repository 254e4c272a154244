"""The server's throughput with streaming clients, as a share of `LLM.generate`'s on the same kind of prompts.

python -m benchmarks.serving llama-3-8b
"""

import argparse
import asyncio
import gc
import json
import random
import statistics
import string
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast

from engine import LLM, SamplingParams
from engine.bench.serving import drive
from engine.bench.shapes import model_for
from engine.bench.traffic import WORDS, Traffic
from engine.cli.bench_serve import tabulate
from tests.support.server import Server


def write_tokenizer(folder: Path, vocab_size: int) -> None:
    """Byte-level and of the model's size, so that each token costs what a real one does to turn into text."""
    rng = random.Random(0)
    pieces = dict.fromkeys([*pre_tokenizers.ByteLevel.alphabet(), *WORDS, *(f"Ġ{word}" for word in WORDS)])
    while len(pieces) < vocab_size:
        pieces["Ġ" + "".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 8)))] = None
    tokenizer = Tokenizer(
        models.BPE({piece: id_ for id_, piece in enumerate(pieces)}, [], ignore_merges=True)
    )
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template).save_pretrained(folder)


def measure_offline(model: str, options: dict[str, Any], traffic: Traffic, repeats: int) -> dict[str, float]:
    params = SamplingParams(max_tokens=traffic.random_output_len, ignore_eos=True)
    rng, rates = random.Random(0), {}
    with LLM(model, **options) as llm:
        for size in (traffic.max_concurrency, traffic.num_prompts):
            times = []
            for _ in range(repeats):
                prompts = [traffic.make_prompt(rng) for _ in range(size)]
                gc.collect()
                start = time.perf_counter()
                llm.generate(prompts, params, use_tqdm=False)
                times.append(time.perf_counter() - start)
            rates[f"{size} at once"] = size * traffic.random_output_len / statistics.median(times)
    return rates


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", help="a shape that `engine bench` knows")
    parser.add_argument("--options", type=json.loads, default={}, help="of the engine, as JSON")
    parser.add_argument(
        "--traffic", type=json.loads, nargs="+", default=[{}], help="fields of Traffic, as JSON"
    )
    parser.add_argument("--repeats", type=int, default=3, help="the run with the median throughput is shown")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    with model_for(arguments.model) as model, tempfile.TemporaryDirectory() as scratch:
        write_tokenizer(Path(scratch), AutoConfig.from_pretrained(model).vocab_size)
        options = {"load_format": "dummy", "tokenizer": scratch, **arguments.options}
        offline = measure_offline(model, options, Traffic(**arguments.traffic[0]), arguments.repeats)
        for case, rate in offline.items():
            print(f"Offline, {case}: {rate:,.0f} output tokens/s", flush=True)
        with Server(model, scratch, with_hazards=False, **options) as server:
            front = psutil.Process(server.wait_ready().process.pid)
            for fields in arguments.traffic:
                traffic = Traffic(base_url=server.url, **fields)
                front.cpu_percent()
                reports = [asyncio.run(drive(traffic)) for _ in range(arguments.repeats)]
                reports.sort(key=lambda report: report["output_tokens_per_second"])
                rate = (report := reports[len(reports) // 2])["output_tokens_per_second"]
                print(f"\nServed, {fields}:", *tabulate(report), sep="\n")
                print(*(f"{rate / each:.1%} of {case}," for case, each in offline.items()), end=" ")
                print(f"{report['output_tokens'] / report['output_chunks']:.2f} tokens a chunk,", end=" ")
                print(f"the front at {front.cpu_percent():.0f}% of a core", flush=True)


if __name__ == "__main__":
    main()
