"""The assistant's turn in a conversation. Every API for chats is a translation to and from this."""

import json
import uuid
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from engine.api.outputs import CompletionOutput
from engine.api.prompts import Prompt
from engine.api.text.chores import run_chore, size_of
from engine.parsers.reader import CallReader
from engine.plugin import ToolCall
from engine.server.bodies import ChatBody
from engine.server.errors import ApiError
from engine.server.service import Service
from engine.server.tool_use import ToolUse


@dataclass(slots=True)
class Part:
    kind: Literal["reasoning", "text", "call"]
    text: str
    """Of a call, its arguments in JSON."""
    call: ToolCall | None = None
    call_id: str = ""


class Turn:
    def __init__(self, service: Service, body: ChatBody) -> None:
        self._service, self._body = service, body
        values = body.sampling_values() | {"logprobs": body.top_logprobs or 0 if body.logprobs else None}
        self.params = service.make_params({"separate_reasoning": True, **values}, usual_max_tokens=None)
        self._tool_use = ToolUse(body, service.dialect)
        self._readers: dict[int, CallReader | None] = {}
        self._num_calls: Counter[int] = Counter()
        self._num_reasoning_tokens: dict[int, int] = {}

    @property
    def may_call(self) -> bool:
        return self._tool_use.may_call

    @property
    def num_reasoning_tokens(self) -> int:
        return sum(self._num_reasoning_tokens.values())

    async def make_prompts(self) -> Sequence[Prompt]:
        body, service = self._body, self._service
        if body.tools:
            size = size_of([tool.function.parameters for tool in body.tools])
            await run_chore(size, partial(self._tool_use.shape, self.params, service.codec))
        text, stage = await service.render(body)
        has_format = body.response_format and body.response_format.as_constraint()
        if has_format and body.continue_final_message and stage != "open":
            raise ApiError(
                "A format holds for the whole answer, so that cannot be begun. Send only one of them."
            )
        (prompt,) = await service.make_prompts([text], body, self.params, bool(body.add_special_tokens))
        if stage:
            prompt["thinking_stage"] = stage
        return [prompt]

    def read(self, completion: CompletionOutput) -> list[Part]:
        """What is new in a delta, or all of a whole completion. No part is empty."""
        index, parts = completion.index, []
        self._num_reasoning_tokens[index] = completion.num_reasoning_tokens
        if completion.reasoning and self._body.include_reasoning is not False:
            parts.append(Part("reasoning", completion.reasoning))
        if index not in self._readers:
            self._readers[index] = self._tool_use.make_reader()
        reader = self._readers[index]
        for piece in reader.feed(completion.text, completion.finished()) if reader else [completion.text]:
            if isinstance(piece, str):
                parts += [Part("text", piece)] if piece else []
            elif self._tool_use.is_parallel or not self._num_calls[index]:
                self._num_calls[index] += 1
                call_id = self._service.dialect.spell_id(f"call_{uuid.uuid4().hex[:24]}")
                parts.append(Part("call", json.dumps(piece.arguments, ensure_ascii=False), piece, call_id))
        return parts

    def count_calls(self, completion: CompletionOutput) -> int:
        """Those read so far."""
        return self._num_calls[completion.index]

    def explain_finish(self, completion: CompletionOutput) -> str | None:
        """As chat completions do, once the completion has been read."""
        has_called = completion.finish_reason == "stop" and self.count_calls(completion)
        return "tool_calls" if has_called else completion.finish_reason
