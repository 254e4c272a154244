"""The speed under a JSON schema, as a share of the same engine's without one.

python -m benchmarks.structured llama-3-8b --tokenizer .llama.cpp/source/models/ggml-vocab-llama-bpe.gguf
"""

import argparse
import asyncio
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from engine import LLM, SamplingParams
from engine.bench.measure import generate_exactly
from engine.bench.serving import drive
from engine.bench.shapes import model_for
from engine.bench.traffic import Traffic
from engine.bench.workload import Workload, run_workload
from engine_gguf.tokenizer import load_tokenizer
from tests.gguf_files.tokenizer_oracle import read_metadata
from tests.structured.schemas import closed
from tests.support.server import Server

_RECORD = closed(
    name={"type": "string", "maxLength": 40},
    age={"type": "integer", "minimum": 0, "maximum": 120},
    email={"type": "string", "pattern": r"^[a-z]{1,12}@[a-z]{1,12}\.com$"},
    role={"enum": ["admin", "user", "guest"]},
    tags={"type": "array", "items": {"type": "string", "maxLength": 16}, "maxItems": 3},
    is_active={"type": "boolean"},
)
# Neither can end within the workload. A random model leaves a string only where a bound makes it.
CASES = {
    "free": None,
    "records": {"json": {"type": "array", "items": _RECORD, "minItems": 100}},
    "strings": {"json": {"type": "array", "items": closed(text={"type": "string"}), "minItems": 100}},
}


def compare(label: str, measure: Callable[[Any], float], turns: int) -> None:
    """In turns, for a machine whose speed drifts."""
    rates = [[measure(constraint) for constraint in CASES.values()] for _ in range(turns)]
    for place, name in enumerate(CASES):
        rate = statistics.median(row[place] for row in rates)
        share = statistics.median(row[place] / row[0] for row in rates)
        print(f"{label}, {name:8}{rate:10,.0f} tokens/s {share:7.1%}", flush=True)


def decode_rate(llm: LLM, batch_size: int, constraint: Any) -> float:
    generate = partial(generate_exactly, llm, structured_outputs=constraint)
    workload = Workload(batch_sizes=[batch_size], prefill_tokens=0, repeats=1)
    (result,) = run_workload(generate, len(llm.get_tokenizer()), workload)
    return result.tokens_per_second


def served_rate(url: str, batch_size: int, constraint: Any) -> float:
    sizes = {"max_concurrency": batch_size, "num_prompts": 2 * batch_size}
    report = asyncio.run(drive(Traffic(base_url=url, **sizes, extra_body={"structured_outputs": constraint})))
    assert not report["errors"], report["errors"]
    return float(report["output_tokens_per_second"])


def time_first_tokens(llm: LLM) -> None:
    for label, schema in (
        ("the first schema", closed(a=_RECORD)),
        ("a new one", _RECORD),
        ("it again", _RECORD),
    ):
        start = time.perf_counter()
        llm.generate("a", SamplingParams(max_tokens=1, structured_outputs={"json": schema}), use_tqdm=False)
        print(f"To the first token, with {label}: {1000 * (time.perf_counter() - start):,.0f} ms")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", help="a shape that `engine bench` knows")
    parser.add_argument("--tokenizer", type=Path, required=True, help="a GGUF file with a real vocabulary")
    parser.add_argument("--options", type=json.loads, default={}, help="of the engine, as JSON")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[64])
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--served", action="store_true", help="stream from a server, prefill included")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    with model_for(arguments.model) as model, tempfile.TemporaryDirectory() as scratch:
        load_tokenizer(read_metadata(arguments.tokenizer), arguments.tokenizer.name).save_pretrained(scratch)
        options = {"load_format": "dummy", "tokenizer": scratch, **arguments.options}
        if arguments.served:
            with Server(model, scratch, with_hazards=False, **options) as server:
                for size in arguments.batch_sizes:
                    compare(
                        f"{size} clients",
                        partial(served_rate, server.wait_ready().url, size),
                        arguments.turns,
                    )
            return
        with LLM(model, **options) as llm:
            time_first_tokens(llm)
            for size in arguments.batch_sizes:
                compare(f"batch {size}", partial(decode_rate, llm, size), arguments.turns)


if __name__ == "__main__":
    main()
