"""One generation, from its admission to its last byte, whole or as server-sent events."""

import asyncio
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

from engine.api.chores import run_chore
from engine.api.output_stream import OutputStream
from engine.api.outputs import CompletionOutput, RequestOutput
from engine.api.prompts import Prompt
from engine.api.request import ALL_BANNED
from engine.api.sampling_params import RequestOutputKind, SamplingParams
from engine.errors import EngineError
from engine.server.bodies import Generation, StreamOptions
from engine.server.errors import ApiError, translate
from engine.server.service import Service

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
    """Nothing is sent until the engine has admitted the prompts. A client that leaves aborts them."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, service: Service, body: Generation, params: SamplingParams, num_prompts: int) -> None:
        super().__init__()
        self._num_completions = num_prompts * params.n
        self.service, self.params, self.is_streamed = service, params, bool(body.stream)
        params.output_kind = RequestOutputKind.DELTA if body.stream else RequestOutputKind.FINAL_ONLY
        self._request, self._adapter = body, service.catalog.find(body.model)
        self._cached_tokens: dict[int, int] = {}
        self._num_prompt_tokens = self._num_output_tokens = 0
        # Infinite before the headers, and while a slow client holds up a write.
        self._quiet_since = inf

    @abstractmethod
    async def make_prompts(self) -> Sequence[Prompt]: ...

    @abstractmethod
    def write_choices(self, output: RequestOutput, completion: CompletionOutput) -> list[dict[str, Any]]:
        """One for a whole completion. For a delta, one for each chunk that it makes."""

    def write_extras(self, output: RequestOutput) -> dict[str, Any]:
        """What goes beside the choices of a whole reply, or of a stream's first chunk."""
        return {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        tasks = answering, _ = [
            asyncio.create_task(self._answer(scope, receive, send)),
            asyncio.create_task(_wait_for_disconnect(receive)),
        ]
        try:
            while not any(task.done() for task in tasks):
                if time.monotonic() - self._quiet_since > KEEP_ALIVE_SECONDS / 2:
                    await self._write(send, b": keep-alive\n\n")
                await asyncio.wait(tasks, timeout=KEEP_ALIVE_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            for task in tasks:
                task.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = self._request
        chosen_id = body.request_id or Headers(scope=scope).get("x-request-id", "")[:256]
        head = {
            "id": (reply_id := f"{self.id_prefix}-{chosen_id or uuid.uuid4().hex}"),
            "object": self.chunk_object if self.is_streamed else self.whole_object,
            "created": int(time.time()),
            "model": body.model or self.service.catalog.base_names[0],
        }
        with self.service.holding_places(self._num_completions):
            prompts = await self.make_prompts()
            outputs = await self.service.submit(reply_id, prompts, self.params, self._adapter)
        with outputs:
            self._num_prompt_tokens = sum(map(len, outputs.prompt_token_ids))
            if self.is_streamed:
                return await self._stream(head, outputs, send)
            finished = [self._count(output) async for output in outputs]
        whole = await run_chore(sum(map(self._size_of, finished)), partial(self._write_whole, head, finished))
        return await Response(whole, media_type="application/json")(scope, receive, send)

    def _size_of(self, output: RequestOutput) -> int:
        """What writing it costs, in a chore's units."""
        if self.params.logprobs is None and not output.prompt_logprobs:
            return len(output.outputs)
        lists = [output.prompt_logprobs, *(completion.logprobs for completion in output.outputs)]
        return sum(_LOGPROB_SIZE * len(each) * len(each[-1] or ()) for each in lists if each)

    def _write_whole(self, head: dict[str, Any], outputs: list[RequestOutput]) -> bytes:
        outputs.sort(key=lambda output: output.prompt_index)
        # One by one, because the serializer holds the GIL.
        choices = [
            to_json(choice)
            for output in outputs
            for completion in output.outputs
            for choice in self.write_choices(output, completion)
        ]
        rest = to_json({**head, "usage": self._usage(), **self.write_extras(outputs[0])})
        return b'%b,"choices":[%b]}' % (rest.removesuffix(b"}"), b",".join(choices))

    async def _stream(self, head: dict[str, Any], outputs: OutputStream, send: Send) -> None:
        options = self._request.stream_options or StreamOptions()
        counts_along, is_first = options.include_usage and options.continuous_usage_stats, True

        def write_events(output: RequestOutput) -> bytes:
            shared = head | self.write_extras(output) if is_first else head
            events = []
            for completion in output.outputs:
                for choice in self.write_choices(output, completion):
                    chunk, shared = {**shared, "choices": [choice]}, head
                    events.append(_event(chunk | {"usage": self._usage()} if counts_along else chunk))
            return b"".join(events)

        await send({"type": "http.response.start", "status": HTTPStatus.OK, "headers": _EVENT_HEADERS})
        self._quiet_since = time.monotonic()
        try:
            async for output in outputs:
                if events := await run_chore(
                    self._size_of(self._count(output)), partial(write_events, output)
                ):
                    is_first = False
                    await self._write(send, events)
            ending = _event({**head, "choices": [], "usage": self._usage()}) if options.include_usage else b""
        except (ApiError, EngineError) as error:
            outputs.abort()
            ending = _event(translate(error).as_dict())
        self._quiet_since = inf
        await send({"type": "http.response.body", "body": ending + b"data: [DONE]\n\n"})

    async def _write(self, send: Send, data: bytes) -> None:
        self._quiet_since = inf
        await send({"type": "http.response.body", "body": data, "more_body": True})
        self._quiet_since = time.monotonic()

    def count_tokens(self, completion: CompletionOutput) -> int:
        return len(completion.token_ids)

    def _count(self, output: RequestOutput) -> RequestOutput:
        self._cached_tokens[output.prompt_index] = output.num_cached_tokens
        for completion in output.outputs:
            if completion.finish_reason == "error":
                is_own_fault = completion.stop_reason == ALL_BANNED
                status = HTTPStatus.BAD_REQUEST if is_own_fault else HTTPStatus.INTERNAL_SERVER_ERROR
                raise ApiError(str(completion.stop_reason), status)
            self._num_output_tokens += self.count_tokens(completion)
        return output

    def _usage(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self._num_prompt_tokens,
            "completion_tokens": self._num_output_tokens,
            "total_tokens": self._num_prompt_tokens + self._num_output_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached_tokens.values())},
        }


def _event(content: dict[str, Any]) -> bytes:
    # In ASCII, because some clients also break lines at Unicode's separators.
    return b"data: %b\n\n" % to_json(content, ensure_ascii=True)


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
