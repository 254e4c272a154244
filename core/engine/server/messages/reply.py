"""A turn, as a message and its events."""

from collections.abc import Iterator
from typing import Any

from engine.server.block_reply import BlockReply, Event
from engine.server.errors import ApiError
from engine.server.messages.request import MessagesBody, translate
from engine.server.messages.signatures import write_signature
from engine.server.service import Service
from engine.server.turn import Part

_STOP_REASONS = {"stop": "end_turn", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesReply(BlockReply):
    id_prefix = "msg_"

    def __init__(self, service: Service, body: MessagesBody) -> None:
        super().__init__(service, translate(body, service.options.default_chat_template_kwargs))
        self._omits_thinking = body.thinking is not None and body.thinking.display == "omitted"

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
        empty = self._describe_block(block)
        if block.call:
            empty["input"] = {}
        yield self._about_block("start", content_block=empty)

    def extend_block(self, block: Part, text: str) -> Iterator[Event]:
        if not self._is_omitted(block):
            kind, field = _DELTAS[block.kind]
            yield self._about_block("delta", delta={"type": kind, field: text})

    def close_block(self, block: Part) -> Iterator[Event]:
        if self._is_omitted(block):
            signed = {"type": "signature_delta", "signature": write_signature(block.text)}
            yield self._about_block("delta", delta=signed)
        yield self._about_block("stop")

    def describe(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": list(map(self._describe_block, self.blocks)),
            **self._explain_stop(),
            "usage": self._count_usage(),
        }

    def _is_omitted(self, block: Part) -> bool:
        return self._omits_thinking and block.kind == "reasoning"

    def _about_block(self, kind: str, **fields: object) -> Event:
        return {"type": f"content_block_{kind}", "index": len(self.blocks) - 1, **fields}

    def _describe_block(self, block: Part) -> dict[str, Any]:
        if call := block.call:
            return {"type": "tool_use", "id": block.call_id, "name": call.name, "input": call.arguments}
        if self._is_omitted(block):
            return {
                "type": "thinking",
                "thinking": "",
                "signature": block.text and write_signature(block.text),
            }
        if block.kind == "reasoning":
            return {"type": "thinking", "thinking": block.text, "signature": ""}
        return {"type": "text", "text": block.text}

    def _explain_stop(self) -> dict[str, str | None]:
        if self.finish_reason == "stop" and self.stop_string is not None:
            return {"stop_reason": "stop_sequence", "stop_sequence": self.stop_string}
        is_at_limit = self.num_output_tokens == self.params.max_tokens
        cut_off = "max_tokens" if is_at_limit else "model_context_window_exceeded"
        reason = self.finish_reason and _STOP_REASONS.get(self.finish_reason, cut_off)
        return {"stop_reason": reason, "stop_sequence": None}

    def _count_usage(self) -> dict[str, Any]:
        return {
            # Clients add the cached ones to these.
            "input_tokens": self.num_prompt_tokens - self.num_cached_tokens,
            "cache_read_input_tokens": self.num_cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.num_output_tokens,
            "output_tokens_details": {"thinking_tokens": self.turn.num_reasoning_tokens},
        }
