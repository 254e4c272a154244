"""Carries outputs from the thread that steps to a reader on an event loop."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Self, cast

from engine.api.front import deliver_directly
from engine.api.outputs import RequestOutput
from engine.api.request import News, Request
from engine.api.sampling_params import RequestOutputKind
from engine.api.stepping.ledger import Deliveries
from engine.errors import EngineError

_LONGEST_HOLD_SECONDS = 0.1


class OutputStream:
    """The outputs of one call's prompts, as they come. `with` aborts whatever is unfinished at its end.

    A slow reader holds nothing up: it gets a prompt's unread deltas joined, or its latest cumulative output.

    Internal, and free to change: `__init__`.
    """

    def __init__(self, requests: Sequence[Request], abort: Callable[[Sequence[Request]], None]) -> None:
        self.prompt_token_ids = [request.prompt_token_ids for request in requests]
        """Of each prompt. They are known before any output."""
        self._requests, self._abort, self._num_open = requests, abort, len(requests)
        self._mailbox = _Mailbox([request.recipe.kind == RequestOutputKind.DELTA for request in requests])
        for request in requests:
            request.sink = self._mailbox

    def abort(self) -> None:
        """The last outputs have `finish_reason="abort"`."""
        if self._num_open:
            self._abort(self._requests)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> RequestOutput:
        mailbox = self._mailbox
        while not mailbox.unread:
            if not self._num_open:
                raise StopAsyncIteration
            if mailbox.error:
                # One error goes to all readers, and would gather all their frames.
                raise mailbox.error.with_traceback(None)
            mailbox.has_news.clear()
            await mailbox.has_news.wait()
        output = mailbox.unread.pop(next(iter(mailbox.unread)))
        self._num_open -= output.finished
        return output

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.abort()


class _Mailbox:
    """Lives on its reader's event loop."""

    def __init__(self, are_deltas: list[bool]) -> None:
        self.event_loop, self._are_deltas = asyncio.get_running_loop(), are_deltas
        self.unread: dict[int, RequestOutput] = {}
        self.error: EngineError | None = None
        self.has_news = asyncio.Event()

    def __call__(self, news: News) -> None:
        if isinstance(news, EngineError):
            self.error = news
        elif (earlier := self.unread.get(news.prompt_index)) and self._are_deltas[news.prompt_index]:
            _join(earlier, news)
        else:
            self.unread[news.prompt_index] = news
        self.has_news.set()


class Courier:
    """Brings outputs to the event loops, at a pace that leaves the thread that steps its share of the GIL.

    After a round of outputs, the readers rest for as long as they worked. With hundreds of streams on a slow
    host, an output then holds several tokens, and the device never waits for the front.
    """

    def __init__(self) -> None:
        self._resting_until, self._is_full_round = 0.0, False

    def are_readers_free(self) -> bool:
        self._is_full_round = time.monotonic() >= self._resting_until
        return self._is_full_round

    def deliver(self, deliveries: Deliveries) -> None:
        """Wake each event loop once, however many of its requests have news."""
        by_event_loop: defaultdict[asyncio.AbstractEventLoop, Deliveries] = defaultdict(list)
        for delivery in deliveries:
            by_event_loop[cast(_Mailbox, delivery[0].sink).event_loop].append(delivery)
        if is_timed := self._is_full_round and bool(deliveries):
            self._resting_until = time.monotonic() + _LONGEST_HOLD_SECONDS
        for event_loop, its_deliveries in by_event_loop.items():
            # A closed event loop has no readers left.
            with suppress(RuntimeError):
                event_loop.call_soon_threadsafe(self._hand_out, its_deliveries, is_timed)

    def _hand_out(self, deliveries: Deliveries, is_timed: bool) -> None:
        event_loop, started_at = asyncio.get_running_loop(), time.monotonic()
        deliver_directly(deliveries)
        if is_timed:
            # One turn of the loop for the readers, and one for what they have written.
            event_loop.call_soon(event_loop.call_soon, self._rest, started_at)

    def _rest(self, started_at: float) -> None:
        self._resting_until = min(2 * time.monotonic() - started_at, self._resting_until)


def _join(output: RequestOutput, later: RequestOutput) -> None:
    output.finished, output.num_cached_tokens = later.finished, later.num_cached_tokens
    output.num_accepted_draft_tokens = later.num_accepted_draft_tokens
    output.prompt_logprobs = output.prompt_logprobs or later.prompt_logprobs
    by_index = {completion.index: completion for completion in output.outputs}
    for delta in later.outputs:
        if (completion := by_index.get(delta.index)) is None:
            output.outputs.append(delta)
            continue
        completion.text += delta.text
        completion.reasoning += delta.reasoning
        completion.num_reasoning_tokens = delta.num_reasoning_tokens
        completion.token_ids += delta.token_ids
        if completion.logprobs is not None:
            completion.logprobs += delta.logprobs or ()
        completion.cumulative_logprob = delta.cumulative_logprob
        completion.finish_reason, completion.stop_reason = delta.finish_reason, delta.stop_reason
