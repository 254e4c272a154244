"""A turn, as a response and its events."""

import itertools
import uuid
from collections.abc import Iterable, Iterator, Sequence
from http import HTTPStatus
from typing import Any

from engine.api.prompts import Prompt
from engine.server.block_reply import BlockReply, Event
from engine.server.errors import ApiError
from engine.server.responses.request import ResponsesBody, translate
from engine.server.responses.tools import read_custom_input
from engine.server.service import Service
from engine.server.turn import Part

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


class ResponsesReply(BlockReply):
    id_prefix = "resp_"

    def __init__(self, service: Service, body: ResponsesBody) -> None:
        chat_body, self._toolbox = translate(body)
        super().__init__(service, chat_body)
        self._body, self._numbers = body, itertools.count()
        self._items: list[dict[str, Any]] = []
        """Those that are done."""
        self._item_id = ""

    async def make_prompts(self) -> Sequence[Prompt]:
        (prompt,) = await super().make_prompts()
        return [
            await self.service.cut_to_fit(prompt, self.params) if self._body.truncation == "auto" else prompt
        ]

    def write_events(self, events: Iterable[Event]) -> bytes:
        return super().write_events(event | {"sequence_number": next(self._numbers)} for event in events)

    def write_opening(self) -> bytes:
        return self._report("created") + self._report("in_progress")

    def write_keep_alive(self) -> bytes:
        """Codex takes a stream that has only comments for a dead one."""
        return self._report("in_progress")

    def write_ending(self) -> bytes:
        return self._report(self._status)

    def write_failure(self, error: ApiError) -> bytes:
        code = "invalid_prompt" if error.status_code == HTTPStatus.BAD_REQUEST else "server_error"
        cause = {"code": code, "message": error.detail}
        failed = self.describe() | {"status": "failed", "error": cause}
        # OpenAI's clients raise on the first, and Codex reads either.
        told = {"type": "error", **cause, "error": error.as_dict()["error"] | cause}
        return self.write_events([told, {"type": "response.failed", "response": failed}])

    def open_block(self, block: Part) -> Iterator[Event]:
        self._item_id = f"{_ID_PREFIXES[block.kind]}_{uuid.uuid4().hex}"
        item = self._make_item(block) | {"status": "in_progress"}
        empty = {name: type(item[name])() for name in item.keys() & {"content", "arguments", "input"}}
        yield {"type": "response.output_item.added", "output_index": len(self._items), "item": item | empty}
        if not block.call:
            yield self._about_item("content_part.added", content_index=0, part=item["content"][0])

    def extend_block(self, block: Part, text: str) -> Iterator[Event]:
        if block.kind == "text":
            yield self._about_item("output_text.delta", content_index=0, delta=text, logprobs=[])
        elif block.kind == "reasoning":
            yield self._about_item("reasoning_text.delta", content_index=0, delta=text)
        elif "input" in (item := self._make_item(block)):
            yield self._about_item("custom_tool_call_input.delta", delta=item["input"])
        else:
            yield self._about_item("function_call_arguments.delta", delta=text)

    def close_block(self, block: Part) -> Iterator[Event]:
        item = self._make_item(block)
        item["status"] = "incomplete" if self._status == "incomplete" else "completed"
        if block.kind == "text":
            yield self._about_item("output_text.done", content_index=0, text=block.text, logprobs=[])
        elif block.kind == "reasoning":
            yield self._about_item("reasoning_text.done", content_index=0, text=block.text)
        elif "input" in item:
            yield self._about_item("custom_tool_call_input.done", input=item["input"])
        else:
            yield self._about_item("function_call_arguments.done", name=item["name"], arguments=block.text)
        if not block.call:
            yield self._about_item("content_part.done", content_index=0, part=item["content"][0])
        yield {"type": "response.output_item.done", "output_index": len(self._items), "item": item}
        self._items.append(item)

    def describe(self) -> dict[str, Any]:
        body, status = self._body, self._status
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": self._items,
            "usage": self._count_usage() if self.finish_reason else None,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata or {},
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "store": False,
            "temperature": self.params.temperature,
            "text": {"format": (body.text and body.text.format) or {"type": "text"}},
            "tool_choice": body.tool_choice or "auto",
            "tools": body.tools or [],
            "top_p": self.params.top_p,
            "truncation": body.truncation or "disabled",
        }

    @property
    def _status(self) -> str:
        if self.finish_reason is None:
            return "in_progress"
        return "completed" if self.finish_reason in ("stop", "tool_calls") else "incomplete"

    def _report(self, kind: str) -> bytes:
        return self.write_events([{"type": f"response.{kind}", "response": self.describe()}])

    def _about_item(self, kind: str, **fields: object) -> Event:
        return {
            "type": f"response.{kind}",
            "item_id": self._item_id,
            "output_index": len(self._items),
            **fields,
        }

    def _make_item(self, block: Part) -> dict[str, Any]:
        if block.kind == "reasoning":
            content = [{"type": "reasoning_text", "text": block.text}]
            return {"type": "reasoning", "id": self._item_id, "summary": [], "content": content}
        if not block.call:
            part = {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
            return {"type": "message", "id": self._item_id, "role": "assistant", "content": [part]}
        origin = self._toolbox.origins[block.call.name]
        call = {"id": self._item_id, "call_id": block.call_id, "name": origin.name}
        call |= {"namespace": origin.namespace} if origin.namespace else {}
        if origin.is_custom:
            return {"type": "custom_tool_call", **call, "input": read_custom_input(block.call.arguments)}
        return {"type": "function_call", **call, "arguments": block.text}

    def _count_usage(self) -> dict[str, Any]:
        return {
            "input_tokens": self.num_prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.num_cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.num_output_tokens,
            "output_tokens_details": {"reasoning_tokens": self.turn.num_reasoning_tokens},
            "total_tokens": self.num_prompt_tokens + self.num_output_tokens,
        }
