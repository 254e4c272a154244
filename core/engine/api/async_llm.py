"""The engine, for asyncio programs. A thread of its own does the stepping."""

import asyncio
import os
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, cast

from engine.api.base import BaseLLM
from engine.api.front import CLOSED, Front, deliver_directly
from engine.api.loop import Deliveries
from engine.api.outputs import RequestOutput
from engine.api.prompts import Prompt, as_batch
from engine.api.request import News, Request
from engine.api.sampling_params import RequestOutputKind, SamplingParams
from engine.errors import EngineError, RequestError
from engine.plugin import LoRARequest

_LONG_TEXT_CHARACTERS = 2000


class AsyncLLM(BaseLLM):
    """Takes the options of `LLM`, and by default keeps its worker in a separate process."""

    def __init__(
        self, model: str | os.PathLike[str], *, plugins: Sequence[object] | None = None, **options: Any
    ) -> None:
        self._front = Front({"model": model, **options}, plugins, default_backend="mp")
        self._stepper = _Stepper(self._front)
        self._close = weakref.finalize(self, self._stepper.close)
        self._calls: set[_Call] = set()
        # Requests that wait for one download could otherwise take all of asyncio's own.
        self._plugin_threads = ThreadPoolExecutor(thread_name_prefix="engine-admission")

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
        call = _Call(request_id)
        self._calls.add(call)
        is_finished = False
        try:
            arguments = {"lora_request": lora_request, **plugin_arguments}
            call.request = request = await self._admit(prompt, sampling_params, arguments)
            call.request_id = request.request_id = request.request_id if request_id is None else request_id
            request.sink = mailbox = _Mailbox(keeps_all=request.recipe.kind == RequestOutputKind.DELTA)
            self._stepper.submit(request)
            if call.is_aborted:
                self._stepper.abort([request])
            while not is_finished:
                output = await mailbox.next_output()
                is_finished = output.finished
                yield output
        finally:
            self._calls.discard(call)
            if call.request and not is_finished:
                self._stepper.abort([call.request])

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End the running requests with these ids. Their last outputs have `finish_reason="abort"`."""
        is_one = isinstance(request_id, str) or not isinstance(request_id, Iterable)
        ids = {request_id} if is_one else set(request_id)
        calls = [call for call in list(self._calls) if call.request_id in ids]
        for call in calls:
            call.is_aborted = True
        self._stepper.abort([call.request for call in calls if call.request])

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
        self, prompt: object, params: SamplingParams | None, arguments: dict[str, object]
    ) -> Request:
        if len(batch := as_batch(prompt)) != 1:
            raise RequestError(
                "AsyncLLM.generate takes one prompt. Call it for each, and gather the results."
            )
        admit = partial(
            self._front.admission.admit,
            batch,
            params,
            default_kind=RequestOutputKind.CUMULATIVE,
            plugin_arguments=arguments,
        )
        if self._front.admission.may_block(arguments):
            return (await asyncio.get_running_loop().run_in_executor(self._plugin_threads, admit))[0]
        # Tokenizing a long text takes time. The other streams go on meanwhile.
        text = batch[0].get("prompt") if isinstance(batch[0], dict) else batch[0]
        is_long = isinstance(text, str) and len(text) >= _LONG_TEXT_CHARACTERS
        return (await asyncio.to_thread(admit) if is_long else admit())[0]


@dataclass(eq=False)
class _Call:
    """A call of `generate`, which can be aborted even before its request exists."""

    request_id: str | None
    request: Request | None = None
    is_aborted: bool = False


class _Mailbox:
    """Lives on its reader's event loop. A slow reader of cumulative outputs gets just the latest."""

    def __init__(self, keeps_all: bool) -> None:
        self.event_loop = asyncio.get_running_loop()
        self._unread: deque[News] = deque(maxlen=None if keeps_all else 1)
        self._has_mail = asyncio.Event()

    def __call__(self, news: News) -> None:
        self._unread.append(news)
        self._has_mail.set()

    async def next_output(self) -> RequestOutput:
        while not self._unread:
            self._has_mail.clear()
            await self._has_mail.wait()
        if isinstance(news := self._unread.popleft(), EngineError):
            raise news
        return news


class _Stepper:
    def __init__(self, front: Front) -> None:
        self._front = front
        self._wake = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="engine-steps", daemon=True)
        self._is_closing = False
        self._thread.start()

    def submit(self, request: Request) -> None:
        with self._wake:
            if self._is_closing:
                raise EngineError(CLOSED)
            self._front.loop.submit([request])
            self._wake.notify()

    def abort(self, requests: list[Request]) -> None:
        with self._wake:
            self._front.loop.abort(requests)
            self._wake.notify()

    def close(self) -> None:
        with self._wake:
            self._is_closing = True
            self._wake.notify()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        while not self._is_closing:
            self._front.step(_deliver)
            with self._wake:
                self._wake.wait_for(lambda: self._is_closing or self._front.loop.has_work)
        self._front.close()
        # A step on a closed engine fails whatever is left.
        self._front.step(_deliver)


def _deliver(deliveries: Deliveries) -> None:
    """Wake each event loop once, however many of its requests have news."""
    by_event_loop: defaultdict[asyncio.AbstractEventLoop, Deliveries] = defaultdict(list)
    for request, news in deliveries:
        by_event_loop[cast(_Mailbox, request.sink).event_loop].append((request, news))
    for event_loop, its_deliveries in by_event_loop.items():
        # A closed event loop has no readers left.
        with suppress(RuntimeError):
            event_loop.call_soon_threadsafe(deliver_directly, its_deliveries)
