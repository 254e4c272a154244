"""A turn, as a message and its events."""

from collections.abc import Iterator
from typing import Any

from engine.server.block_reply import BlockReply, Event
from engine.server.errors import ApiError
from engine.server.turn import Part

_STOP_REASONS = {"stop": "end_turn", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesReply(BlockReply):
    id_prefix = "msg_"

    def write_opening(self) -> bytes:
        return self.write_events([{"type": "message_start", "message": self.describe()}])

    def write_keep_alive(self) -> bytes:
        return self.write_events([{"type": "ping"}])

    def write_ending(self) -> bytes:
        delta = {"type": "message_delta", "delta": self._explain_stop(), "usage": self._count_usage()}
        return self.write_events([delta, {"type": "message_stop"}])

    def write_failure(self, error: ApiError) -> bytes:
        return self.write_events([error.as_anthropic()])

    def open_block(self, block: Part) -> Iterator[Event]:
        empty = _describe(block)
        if block.call:
            empty["input"] = {}
        yield {"type": "content_block_start", "index": len(self.blocks) - 1, "content_block": empty}

    def extend_block(self, block: Part, text: str) -> Iterator[Event]:
        kind, field = _DELTAS[block.kind]
        yield {
            "type": "content_block_delta",
            "index": len(self.blocks) - 1,
            "delta": {"type": kind, field: text},
        }

    def close_block(self, block: Part) -> Iterator[Event]:
        yield {"type": "content_block_stop", "index": len(self.blocks) - 1}

    def describe(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": list(map(_describe, self.blocks)),
            **self._explain_stop(),
            "usage": self._count_usage(),
        }

    def _explain_stop(self) -> dict[str, str | None]:
        if self.finish_reason == "stop" and self.stop_string is not None:
            return {"stop_reason": "stop_sequence", "stop_sequence": self.stop_string}
        reason = self.finish_reason and _STOP_REASONS.get(self.finish_reason, "max_tokens")
        return {"stop_reason": reason, "stop_sequence": None}

    def _count_usage(self) -> dict[str, int]:
        return {
            # Clients add the cached ones to these.
            "input_tokens": self.num_prompt_tokens - self.num_cached_tokens,
            "cache_read_input_tokens": self.num_cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.num_output_tokens,
        }


def _describe(block: Part) -> dict[str, Any]:
    if block.call:
        return {
            "type": "tool_use",
            "id": block.call_id,
            "name": block.call.name,
            "input": block.call.arguments,
        }
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}
