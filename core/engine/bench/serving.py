"""Drives an OpenAI server with streaming clients, and sums up what they saw."""

import asyncio
import random
import time
from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import aiohttp
import numpy as np
from pydantic_core import from_json

from engine.bench.traffic import Traffic
from engine.errors import EngineError, first_line

PERCENTILES = 50, 90, 99
_FAILURES = aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError, AttributeError


@dataclass
class Call:
    sent_at: float
    chunk_times: list[float] = field(default_factory=list)
    """Of the chunks that brought output."""
    usage: dict[str, Any] | None = None
    is_finished: bool = False
    error: str | None = None

    @property
    def output_tokens(self) -> int:
        return int(self.usage["completion_tokens"]) if self.usage else len(self.chunk_times)

    def take(self, chunk: dict[str, Any], now: float) -> None:
        if "error" in chunk:
            raise ValueError(chunk["error"])
        self.usage = chunk.get("usage") or self.usage
        for choice in chunk.get("choices") or ():
            delta = choice.get("delta") or {}
            has_ended = bool(choice.get("finish_reason"))
            has_text = choice.get("text") or any(text for name, text in delta.items() if name != "role")
            if has_text or (has_ended and not self.chunk_times):
                self.chunk_times.append(now)
            self.is_finished |= has_ended


async def drive(traffic: Traffic) -> dict[str, Any]:
    rng = random.Random(traffic.seed)
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_connect=traffic.timeout, sock_read=traffic.timeout),
        headers={"Authorization": f"Bearer {traffic.api_key}"} if traffic.api_key else None,
    ) as session:
        client = _Client(session, traffic)
        model = traffic.model or await client.find_model()
        warm_up = await client.send_all(
            model, [traffic.make_prompt(rng) for _ in range(traffic.num_warmups)], rng
        )
        if warm_up and all(call.error for call in warm_up):
            raise EngineError(f"{client.base_url} did not serve a request: {warm_up[0].error}")
        prompts = [traffic.make_prompt(rng) for _ in range(traffic.num_prompts)]
        start = time.perf_counter()
        calls = await client.send_all(model, prompts, rng)
        seconds = time.perf_counter() - start
    return {"traffic": traffic.model_dump() | {"model": model}, **summarize(calls, seconds)}


class _Client:
    def __init__(self, session: aiohttp.ClientSession, traffic: Traffic) -> None:
        self._session, self._traffic = session, traffic
        self.base_url = traffic.base_url.rstrip("/").removesuffix("/v1")

    async def find_model(self) -> str:
        try:
            async with self._session.get(f"{self.base_url}/v1/models") as response:
                await _check_status(response)
                return str(from_json(await response.read())["data"][0]["id"])
        except _FAILURES as error:
            raise EngineError(
                f"{self.base_url} lists no models ({first_line(error)}). Check --base-url, or give --model."
            ) from None

    async def send_all(self, model: str, prompts: list[str], rng: random.Random) -> list[Call]:
        rate, room = self._traffic.request_rate, asyncio.Semaphore(self._traffic.max_concurrency)

        async def send(prompt: str, delay: float) -> Call:
            await asyncio.sleep(delay)
            async with room:
                call = Call(time.perf_counter())
                try:
                    await self._stream(model, prompt, call)
                except _FAILURES as error:
                    call.error = first_line(error)[:300]
                return call

        delays = accumulate((rng.expovariate(rate) for _ in prompts), initial=0.0)
        return await asyncio.gather(*map(send, prompts, delays))

    async def _stream(self, model: str, prompt: str, call: Call) -> None:
        traffic = self._traffic
        body: dict[str, Any] = {"model": model, "max_tokens": traffic.random_output_len, "temperature": 1}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        body |= {"ignore_eos": True} if traffic.ignore_eos else {}
        is_chat = "chat" in traffic.endpoint
        body |= {"messages": [{"role": "user", "content": prompt}]} if is_chat else {"prompt": prompt}
        async with self._session.post(
            self.base_url + traffic.endpoint, json=body | traffic.extra_body
        ) as response:
            await _check_status(response)
            rest = b""
            async for data in response.content.iter_any():
                *lines, rest = (rest + data).split(b"\n")
                now = time.perf_counter()
                for line in lines:
                    if line.startswith(b"data:") and (payload := line[5:].strip()) != b"[DONE]":
                        call.take(from_json(payload), now)
        if not call.is_finished:
            raise ValueError("The stream ended without a finish_reason.")


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if not response.ok:
        raise ValueError(f"Status {response.status}: {(await response.content.read(300))!r}")


def summarize(calls: list[Call], seconds: float) -> dict[str, Any]:
    """Failed requests count only as errors."""
    done = [call for call in calls if not call.error]
    output_tokens = sum(call.output_tokens for call in done)
    prompt_tokens = sum(call.usage.get("prompt_tokens", 0) for call in done if call.usage)
    latencies: dict[str, list[float]] = {
        "first_token": [call.chunk_times[0] - call.sent_at for call in done],
        "inter_token": [gap for call in done for gap in np.diff(call.chunk_times)],
        # A chunk may hold several tokens, which only this allows for.
        "per_output_token": [
            (call.chunk_times[-1] - call.chunk_times[0]) / (call.output_tokens - 1)
            for call in done
            if call.output_tokens > 1
        ],
        "request": [call.chunk_times[-1] - call.sent_at for call in done],
    }
    return {
        "seconds": seconds,
        "completed": len(done),
        "errors": dict(Counter(call.error for call in calls if call.error)),
        "prompt_tokens": prompt_tokens,
        "output_tokens": output_tokens,
        "output_chunks": sum(len(call.chunk_times) for call in done),
        "requests_per_second": len(done) / seconds,
        "output_tokens_per_second": output_tokens / seconds,
        "latency_ms": {name: _describe(values) for name, values in latencies.items() if values},
    }


def _describe(seconds: list[float]) -> dict[str, float]:
    values = np.array(seconds) * 1000
    return {"mean": float(values.mean())} | {
        f"p{each}": float(np.percentile(values, each)) for each in PERCENTILES
    }
