"""A reply as a row of blocks, each of one kind: the shape of Responses and of Messages."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from pydantic_core import to_json

from engine.api.outputs import RequestOutput
from engine.api.prompts import Prompt
from engine.server.bodies import ChatBody
from engine.server.reply import Reply, write_event
from engine.server.service import Service
from engine.server.turn import Part, Turn

Event: TypeAlias = dict[str, Any]


class BlockReply(Reply):
    """A whole reply goes through the same events as a stream, so the two cannot differ."""

    def __init__(self, service: Service, body: ChatBody) -> None:
        self.turn = Turn(service, body)
        super().__init__(service, body, self.turn.params, num_prompts=1)
        self.blocks: list[Part] = []
        self.finish_reason: str | None = None
        self.stop_string: str | None = None
        self._is_open = False

    @abstractmethod
    def open_block(self, block: Part) -> Iterable[Event]:
        """The last of `blocks`, still without text."""

    @abstractmethod
    def extend_block(self, block: Part, text: str) -> Iterable[Event]: ...

    @abstractmethod
    def close_block(self, block: Part) -> Iterable[Event]: ...

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """The reply as it stands."""

    async def make_prompts(self) -> Sequence[Prompt]:
        return await self.turn.make_prompts()

    def write_events(self, events: Iterable[Event]) -> bytes:
        return b"".join([b"event: %b\n%b" % (event["type"].encode(), write_event(event)) for event in events])

    def write_delta(self, output: RequestOutput) -> bytes:
        return self.write_events(self._take(output))

    def write_whole(self, outputs: list[RequestOutput]) -> bytes:
        for _ in self._take(outputs[0]):
            pass
        return to_json(self.describe(), inf_nan_mode="null")

    def _take(self, output: RequestOutput) -> Iterator[Event]:
        (completion,) = output.outputs
        for part in self.turn.read(completion):
            if not self._is_open or self.blocks[-1].kind != part.kind:
                yield from self._close()
                self.blocks.append(replace(part, text=""))
                self._is_open = True
                yield from self.open_block(self.blocks[-1])
            self.blocks[-1].text += part.text
            yield from self.extend_block(self.blocks[-1], part.text)
            if part.call:
                yield from self._close()
        if completion.finished():
            self.finish_reason = self.turn.explain_finish(completion)
            self.stop_string = completion.stop_reason if isinstance(completion.stop_reason, str) else None
            yield from self._close()

    def _close(self) -> Iterable[Event]:
        was_open, self._is_open = self._is_open, False
        return self.close_block(self.blocks[-1]) if was_open else ()
