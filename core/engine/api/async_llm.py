"""The engine, for asyncio programs. A thread of its own does the stepping."""

import asyncio
import os
import weakref
from collections.abc import AsyncGenerator, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

from engine.api.admission import ParamsPerPrompt
from engine.api.base import AdapterPerPrompt, BaseLLM
from engine.api.front import Front
from engine.api.output_stream import OutputStream
from engine.api.outputs import RequestOutput
from engine.api.prompts import Prompt, Prompts, as_batch
from engine.api.request import Request
from engine.api.sampling_params import RequestOutputKind, SamplingParams
from engine.api.stepper import Stepper
from engine.api.text.chores import run_chore, size_of
from engine.errors import RequestError
from engine.plugin import LoRARequest

# It takes this many slow grammars at once to delay a new one. Known ones do not wait here.
_GRAMMAR_THREADS = 16


class AsyncLLM(BaseLLM):
    """Takes the options of `LLM`, and by default keeps its worker in a separate process.

    `expected_arguments` are plugins' keywords that requests will bring, each with the values known so far.
    That enables their plugins, and checks the values before any weight is read.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        plugins: Sequence[object] | None = None,
        expected_arguments: Mapping[str, Iterable[object]] | None = None,
        **options: Any,
    ) -> None:
        self._front = Front(
            {"model": model, **options}, plugins, "mp", expected_arguments, prepares_grammars=True
        )
        self._stepper = Stepper(self._front)
        self._close = weakref.finalize(self, self._stepper.close)
        self._calls: weakref.WeakSet[_Call] = weakref.WeakSet()
        # Requests that wait for one download could otherwise take all of asyncio's own.
        self._plugin_threads = ThreadPoolExecutor(thread_name_prefix="engine-admission")
        self._grammar_threads = ThreadPoolExecutor(_GRAMMAR_THREADS, thread_name_prefix="engine-grammar")

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        **plugin_arguments: object,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Outputs as they come. Closing the generator, or cancelling its task, aborts the request."""
        if len(batch := as_batch(prompt)) != 1:
            raise RequestError("AsyncLLM.generate takes one prompt. Call it for each, or use submit.")
        call = _Call(request_id)
        self._calls.add(call)
        arguments = {"lora_request": lora_request, **plugin_arguments}
        (request,) = call.requests = await self._admit(batch, sampling_params, arguments)
        call.request_id = request.request_id = request.request_id if request_id is None else request_id
        with self._start(call.requests) as stream:
            if call.is_aborted:
                stream.abort()
            async for output in stream:
                yield output

    async def submit(
        self,
        prompts: Prompts,
        sampling_params: ParamsPerPrompt = None,
        *,
        lora_request: AdapterPerPrompt = None,
        **plugin_arguments: object,
    ) -> OutputStream:
        """Start all the prompts, or raise `RequestError` and start none."""
        arguments = {"lora_request": lora_request, **plugin_arguments}
        return self._start(await self._admit(as_batch(prompts), sampling_params, arguments))

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End the calls of `generate` with these ids. Their last outputs have `finish_reason="abort"`."""
        is_one = isinstance(request_id, str) or not isinstance(request_id, Iterable)
        ids = {request_id} if is_one else set(request_id)
        for call in [call for call in list(self._calls) if call.request_id in ids]:
            call.is_aborted = True
            self._stepper.abort(call.requests)

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        """Read an adapter ahead of its first request. A bad one raises `RequestError`."""
        check = partial(self._front.ticketing.check, {"lora_request": lora_request})
        await asyncio.get_running_loop().run_in_executor(self._plugin_threads, check)
        return True

    async def reset_prefix_cache(self) -> bool:
        self._front.loop.reset_prefix_cache()
        return True

    def close(self) -> None:
        """Free the device. Unfinished requests raise `EngineError`."""
        self._close()

    def shutdown(self) -> None:
        """vLLM's name for `close`."""
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)

    async def _admit(
        self, batch: list[object], params: ParamsPerPrompt, arguments: dict[str, object]
    ) -> list[Request]:
        params = list(params) if isinstance(params, Iterator) else params
        admission, kind = self._front.admission, RequestOutputKind.CUMULATIVE
        each = params if isinstance(params, Collection) else [params]
        constrained = [one for one in each if isinstance(one, SamplingParams) and one.structured_outputs]
        if constrained and not await asyncio.to_thread(admission.are_grammars_quick, constrained):
            threads = self._grammar_threads
        elif self._front.ticketing.may_block(arguments):
            threads = self._plugin_threads
        elif constrained:
            threads = None
        else:
            size = size_of(batch) * (params.n if isinstance(params, SamplingParams) else 1)
            admit = partial(admission.admit, batch, params, default_kind=kind, plugin_arguments=arguments)
            return await run_chore(size + size_of(getattr(params, "bad_words", None)), admit)
        # Step by step, so that a large prompt takes its turn with the others.
        loop = asyncio.get_running_loop()
        recipes = await loop.run_in_executor(threads, admission.make_recipes, params, len(batch), kind)
        prompts = await run_chore(size_of(batch), partial(admission.read_prompts, batch))
        return await loop.run_in_executor(threads, admission.make_requests, prompts, recipes, arguments)

    def _start(self, requests: list[Request]) -> OutputStream:
        stream = OutputStream(requests, self._stepper.abort)
        self._stepper.submit(requests)
        return stream


AsyncLLMEngine = AsyncLLM


@dataclass(eq=False)
class _Call:
    """A call of `generate`, which can be aborted even before its request exists."""

    request_id: str | None
    requests: list[Request] = field(default_factory=list)
    is_aborted: bool = False
