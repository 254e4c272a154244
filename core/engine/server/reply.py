"""One generation, from its admission to its last byte, whole or as server-sent events."""

import asyncio
import logging
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from http import HTTPStatus
from math import inf
from typing import Any, ClassVar

from fastapi import Response
from pydantic_core import to_json
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from engine.api.output_stream import OutputStream
from engine.api.outputs import CompletionOutput, RequestOutput
from engine.api.prompts import Prompt
from engine.api.request import is_callers_fault
from engine.api.sampling_params import RequestOutputKind, SamplingParams
from engine.api.text.chores import run_chore
from engine.errors import EngineError
from engine.server.bodies import Generation
from engine.server.errors import ApiError, translate
from engine.server.service import Service

logger = logging.getLogger(__name__)
KEEP_ALIVE_SECONDS = 5
# Writing one logprob takes as long as tokenizing this many characters.
_LOGPROB_SIZE = 4
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    # Or nginx holds events back.
    (b"x-accel-buffering", b"no"),
]


class Reply(Response, ABC):
    """Nothing is sent until the engine has admitted the prompts. A client that leaves aborts them.

    Each API says only how to write what comes.
    """

    id_prefix: ClassVar[str]
    id: str

    def __init__(self, service: Service, body: Generation, params: SamplingParams, num_prompts: int) -> None:
        super().__init__()
        self._num_completions = num_prompts * params.n
        self.service, self.params, self.is_streamed = service, params, bool(body.stream)
        params.output_kind = RequestOutputKind.DELTA if body.stream else RequestOutputKind.FINAL_ONLY
        self._chosen_id, self._plugin_arguments = body.request_id, service.catalog.find(body.model)
        self.model, self.created = body.model or service.catalog.base_names[0], int(time.time())
        self.num_prompt_tokens = self.num_output_tokens = 0
        self._cached_tokens: dict[int, int] = {}
        # Infinite before the headers, and while a slow client holds up a write.
        self._quiet_since = inf

    @property
    def num_cached_tokens(self) -> int:
        return sum(self._cached_tokens.values())

    @abstractmethod
    async def make_prompts(self) -> Sequence[Prompt]: ...

    @abstractmethod
    def write_whole(self, outputs: list[RequestOutput]) -> bytes: ...

    def write_opening(self) -> bytes:
        return b""

    @abstractmethod
    def write_delta(self, output: RequestOutput) -> bytes: ...

    def write_keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    @abstractmethod
    def write_ending(self) -> bytes: ...

    @abstractmethod
    def write_failure(self, error: ApiError) -> bytes:
        """In place of a stream's ending."""

    def count_tokens(self, completion: CompletionOutput) -> int:
        return len(completion.token_ids)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        tasks = answering, _ = [
            asyncio.create_task(self._answer(scope, receive, send)),
            asyncio.create_task(_wait_for_disconnect(receive)),
        ]
        try:
            while not any(task.done() for task in tasks):
                if time.monotonic() - self._quiet_since > KEEP_ALIVE_SECONDS / 2:
                    await self._write(send, self.write_keep_alive())
                await asyncio.wait(tasks, timeout=KEEP_ALIVE_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            for task in tasks:
                task.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        chosen_id = self._chosen_id or Headers(scope=scope).get("x-request-id", "")[:256]
        self.id = self.id_prefix + (chosen_id or uuid.uuid4().hex)
        with self.service.holding_places(self._num_completions):
            prompts = await self.make_prompts()
            if self.service.options.enable_log_requests:
                shown = self.params.model_dump(exclude_unset=True, exclude={"output_kind"})
                logger.info("Request %r for %r: %r, %r", self.id, self.model, shown, prompts)
            outputs = await self.service.llm.submit(prompts, self.params, **self._plugin_arguments)
        with outputs:
            self.num_prompt_tokens = sum(map(len, outputs.prompt_token_ids))
            if self.is_streamed:
                return await self._stream(outputs, send)
            finished = [self._count(output) async for output in outputs]
        finished.sort(key=lambda output: output.prompt_index)
        whole = await run_chore(sum(map(self._size_of, finished)), partial(self.write_whole, finished))
        return await Response(whole, media_type="application/json")(scope, receive, send)

    def _size_of(self, output: RequestOutput) -> int:
        """What writing it costs, in a chore's units."""
        if self.params.logprobs is None and not output.prompt_logprobs:
            return len(output.outputs)
        lists = [output.prompt_logprobs, *(completion.logprobs for completion in output.outputs)]
        return sum(_LOGPROB_SIZE * len(each) * len(each[-1] or ()) for each in lists if each)

    async def _stream(self, outputs: OutputStream, send: Send) -> None:
        await send({"type": "http.response.start", "status": HTTPStatus.OK, "headers": _EVENT_HEADERS})
        await self._write(send, self.write_opening())
        try:
            async for output in outputs:
                size = self._size_of(self._count(output))
                if events := await run_chore(size, partial(self.write_delta, output)):
                    await self._write(send, events)
            ending = self.write_ending()
        except (ApiError, EngineError) as error:
            outputs.abort()
            ending = self.write_failure(translate(error))
        self._quiet_since = inf
        await send({"type": "http.response.body", "body": ending})

    async def _write(self, send: Send, data: bytes) -> None:
        self._quiet_since = inf
        await send({"type": "http.response.body", "body": data, "more_body": True})
        self._quiet_since = time.monotonic()

    def _count(self, output: RequestOutput) -> RequestOutput:
        self._cached_tokens[output.prompt_index] = output.num_cached_tokens
        for completion in output.outputs:
            if completion.finish_reason == "error":
                is_own_fault = is_callers_fault(completion.stop_reason)
                status = HTTPStatus.BAD_REQUEST if is_own_fault else HTTPStatus.INTERNAL_SERVER_ERROR
                raise ApiError(str(completion.stop_reason), status)
            self.num_output_tokens += self.count_tokens(completion)
        return output


def write_event(content: dict[str, Any]) -> bytes:
    # In ASCII, because some clients also break lines at Unicode's separators.
    return b"data: %b\n\n" % to_json(content, ensure_ascii=True, inf_nan_mode="null")


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
