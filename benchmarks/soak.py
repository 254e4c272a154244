"""Loads a server with long prompts, adapters, offload, disconnects and preemption, and kills its workers.

python -m benchmarks.soak

It exits with an error unless every request is answered in full, those that lived through a fault match
transformers, memory stays flat and every block comes back.
"""

import argparse
import asyncio
import json
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp
import psutil
import torch

from engine.testing import random_model
from engine.testing.adapters import write_adapter
from engine.testing.samples import load_reference
from tests.formats.samples import gptq_sample
from tests.support.reference import FLOAT32_TOLERANCE
from tests.support.server import Server, wait_until
from tests.support.tokenizers import byte_level_tokenizer

VOCAB_SIZE, NUM_STEMS, MOST_OUTPUT_TOKENS = 331, 2, 100
# In each of these, all clients ask for long outputs at once, which the KV cache cannot hold.
NUM_SURGES = 4
MODELS = "base", "first", "second", "third"
SIZES = {"hidden_size": 256, "intermediate_size": 640, "num_attention_heads": 4, "num_hidden_layers": 3}
# Of the mean error of a request's logprobs. A token lost or repeated makes it about 1.
TOLERANCES = {"float32": FLOAT32_TOLERANCE, "float16": 0.03}
DISCONNECT_SHARE = 0.05
# Faults fall into the first half, so that the last worker's memory can be watched through the second.
FAULTS_END, WATCHED_SHARES = 0.5, (0.6, 0.95)
MOST_GROWTH_BYTES = 32 * 2**20


@dataclass
class Call:
    body: dict[str, Any]
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish_reasons: list[str] = field(default_factory=list)
    counted_tokens: int = 0

    def take(self, chunk: dict[str, Any]) -> None:
        if "error" in chunk:
            raise ValueError(chunk["error"]["message"])
        self.counted_tokens += (chunk.get("usage") or {}).get("completion_tokens", 0)
        for choice in chunk["choices"]:
            self.token_ids += choice["token_ids"]
            self.logprobs += choice["logprobs"]["token_logprobs"]
            self.finish_reasons += filter(None, [choice["finish_reason"]])

    def check_whole(self) -> None:
        lengths = {len(self.token_ids), len(self.logprobs), self.counted_tokens, self.body["max_tokens"]}
        if len(lengths) > 1 or self.finish_reasons != ["length"]:
            raise ValueError(f"an answer of {lengths} tokens ended with {self.finish_reasons}")


class Soak:
    def __init__(self, server: Server, arguments: argparse.Namespace) -> None:
        self.server, self.arguments, self.rng = server, arguments, random.Random(0)
        self.stems = [self.rng.choices(range(VOCAB_SIZE), k=arguments.longest) for _ in range(NUM_STEMS)]
        self.outcomes: Counter[str] = Counter()
        self.survivors: list[Call] = []
        self.memory: list[dict[str, int]] = []
        self._num_started = self._num_faults = 0

    async def run(self) -> None:
        async with aiohttp.ClientSession(self.server.url, connector=aiohttp.TCPConnector(limit=0)) as session:
            clients = [self._keep_calling(session) for _ in range(self.arguments.clients)]
            await asyncio.gather(
                *clients, self._inflict_faults(), self._watch_memory(), self._show_progress()
            )

    async def _reach(self, share: float) -> None:
        while self.outcomes.total() < share * self.arguments.calls:
            await asyncio.sleep(0.01)

    async def _show_progress(self) -> None:
        start = time.perf_counter()
        for tenth in range(1, 11):
            await self._reach(tenth / 10)
            print(f"{time.perf_counter() - start:4.0f} s: {dict(self.outcomes)}", flush=True)

    async def _inflict_faults(self) -> None:
        server, faults = self.server, self.arguments.faults
        for number, fault in enumerate(faults, start=1):
            await self._reach(FAULTS_END * number / len(faults))
            self._num_faults += 1
            if fault in ("kill", "suspend"):
                getattr(server.worker(), fault)()
            else:
                server.order("once", fault)
            start = time.perf_counter()
            while (health := await asyncio.to_thread(server.health))["restarts"] < number or health[
                "status"
            ] != "ready":
                await asyncio.sleep(0.05)
            seconds = time.perf_counter() - start
            print(
                f"{fault}: serving again after {seconds:.0f} s. {health['last_fault']['cause']}", flush=True
            )

    async def _watch_memory(self) -> None:
        server = self.server
        for share in WATCHED_SHARES:
            await self._reach(share)
            server.order("weigh")
            await asyncio.to_thread(wait_until, (weight := server.orders / "weight").exists)
            processes = {"front": psutil.Process(server.process.pid), "worker": server.worker()}
            sizes = {name: process.memory_info().rss for name, process in processes.items()}
            self.memory.append(sizes | {"device": int(weight.read_text())})
            weight.unlink()

    async def _keep_calling(self, session: aiohttp.ClientSession) -> None:
        while self._num_started < self.arguments.calls:
            self._num_started += 1
            call, num_faults = self._make_call(), self._num_faults
            patience = self.rng.expovariate(5) if self.rng.random() < DISCONNECT_SHARE else None
            try:
                async with asyncio.timeout(patience):
                    await self._send(session, call)
                call.check_whole()
            except (aiohttp.ClientError, TimeoutError, ValueError) as error:
                has_left = patience is not None and isinstance(error, TimeoutError)
                self.outcomes["disconnected" if has_left else f"FAILED: {error!r}"] += 1
            else:
                self.outcomes["answered"] += 1
                self.survivors += [call] * (self._num_faults > num_faults)

    def _make_call(self) -> Call:
        rng, arguments = self.rng, self.arguments
        is_surge = self._num_started % (arguments.calls // NUM_SURGES) < arguments.clients
        length = rng.randint(arguments.shortest, arguments.longest)
        own = rng.choices(range(VOCAB_SIZE), k=rng.randint(1, length // 8))
        return Call(
            {
                "model": rng.choice(MODELS),
                "prompt": rng.choice(self.stems)[: length - len(own)] + own,
                "max_tokens": surge_tokens(arguments) if is_surge else rng.randint(1, MOST_OUTPUT_TOKENS),
                "stream": rng.random() < 0.5,
                "stream_options": {"include_usage": True},
                "ignore_eos": True,
                "return_token_ids": True,
                "logprobs": 0,
            }
        )

    async def _send(self, session: aiohttp.ClientSession, call: Call) -> None:
        async with session.post("/v1/completions", json=call.body) as response:
            text = await response.text()
        lines = [line.removeprefix("data: ") for line in text.split("\n\n")]
        for line in lines:
            if line.startswith("{"):
                call.take(json.loads(line))


def surge_tokens(arguments: argparse.Namespace) -> int:
    return max(arguments.kv_tokens // 100, MOST_OUTPUT_TOKENS)


def largest_error(calls: list[Call], references: dict[str, Any], device: str, lost: int = 0) -> float:
    """With `lost`, as if the model had not seen the prompt's last tokens, which must show."""
    errors = []
    for call in calls:
        prompt, output = call.body["prompt"], torch.tensor(call.token_ids, device=device)
        tokens = torch.tensor([prompt[: len(prompt) - lost] + call.token_ids], device=device)
        model, cache, pieces = references[call.body["model"]].to(device), None, []
        # In chunks, or its attention would take gigabytes.
        for chunk in tokens.split(2048, dim=1):
            with torch.no_grad():
                result = model(chunk, past_key_values=cache, use_cache=True)
            cache, pieces = result.past_key_values, [*pieces, result.logits[0]]
        logits = torch.cat(pieces)[-len(output) - 1 : -1]
        expected = logits.log_softmax(1).gather(1, output[:, None])[:, 0].cpu()
        errors.append((expected - torch.tensor(call.logprobs)).abs().mean().item())
    return max(errors)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--dtype", default="float16", choices=TOLERANCES)
    parser.add_argument("--calls", type=int, default=20_000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--shortest", type=int, default=1000, help="prompt, in tokens")
    parser.add_argument("--longest", type=int, default=15_000)
    parser.add_argument("--kv-tokens", type=int, default=100_000, help="few enough to cause preemption")
    faults = "kill", "stray", "suspend", "raise", "hang"
    parser.add_argument("--faults", nargs="+", choices=faults, default=faults[:4])
    return parser.parse_args()


def start_server(folder: Path, arguments: argparse.Namespace) -> tuple[Server, dict[str, Any]]:
    """It, and by name the models that it should match."""
    context = arguments.longest + surge_tokens(arguments)
    model = random_model("qwen2", **SIZES, vocab_size=VOCAB_SIZE, max_position_embeddings=context)
    sample = gptq_sample(folder, model, group_size=128, sym=True)
    byte_level_tokenizer().save_pretrained(folder / "tokenizer")
    references = {"base": (base := load_reference(sample.reference))}
    references |= {name: write_adapter(folder / name, base, seed) for seed, name in enumerate(MODELS[1:])}
    options = {
        "tokenizer": folder / "tokenizer",
        "served_model_name": "base",
        "device": arguments.device,
        "dtype": arguments.dtype,
        "lora_modules": [f"{name}={folder / name}" for name in MODELS[1:]],
        "max_loras": 2,
        "cpu_offload_gb": 0.001,
        "num_gpu_blocks_override": arguments.kv_tokens // 16,
        "max_num_seqs": arguments.clients,
        "worker_timeout": 10,
    }
    return Server(sample.model, folder, **options), references


def main() -> None:
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory() as scratch:
        server, references = start_server(Path(scratch), arguments)
        with server:
            soak = Soak(server.wait_ready(), arguments)
            asyncio.run(soak.run())
            with suppress(AssertionError):
                server.wait_for_load(running=0)
            metrics, health = server.metrics(), server.health()
            server.process.terminate()
            status = server.process.wait()

    for name in ("prompt_tokens", "prefix_cache_hits", "generation_tokens", "num_preemptions"):
        print(f"{name}: {metrics[f'vllm:{name}_total']:,.0f}")
    before, after = soak.memory
    print(
        *(f"{name}: {before[name] / 2**20:,.0f} -> {after[name] / 2**20:,.0f} MiB" for name in before),
        sep=", ",
    )
    error = largest_error(soak.survivors, references, arguments.device)
    control = largest_error(soak.survivors[:8], references, arguments.device, lost=1)
    print(
        f"{len(soak.survivors)} requests met a fault; error {error:.2g}, or {control:.2g} with a token lost"
    )
    tolerance = TOLERANCES[arguments.dtype]
    gauges = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"
    checks = {
        "no request fails": soak.outcomes.keys() == {"answered", "disconnected"},
        "no token is lost or repeated": error < tolerance < control,
        "each fault takes one restart": health["restarts"] == len(arguments.faults),
        "memory stays flat": all(after[name] - before[name] < MOST_GROWTH_BYTES for name in before),
        "every block comes back": not any(metrics[f"vllm:{name}"] for name in gauges),
        "prefixes are shared": metrics["vllm:prefix_cache_hits_total"] > 0,
        "requests are preempted": metrics["vllm:num_preemptions_total"] > 0,
        "weights are streamed": metrics["engine:streamed_bytes_total"] > 0,
        "it stops cleanly": status == 0,
    }
    if broken := [name for name, holds in checks.items() if not holds]:
        sys.exit(f"Not so: {'; '.join(broken)}.")
    print("All checks hold.")


if __name__ == "__main__":
    main()
