"""/v1/chat/completions."""

from collections.abc import Sequence
from typing import Any

from fastapi import APIRouter, Response

from engine.api.outputs import CompletionOutput, RequestOutput
from engine.api.prompts import Prompt
from engine.server.bodies import ChatBody
from engine.server.choice_reply import ChoiceReply
from engine.server.errors import ApiError
from engine.server.guards import JsonRoute
from engine.server.logprobs import LogprobWriter, for_prompt
from engine.server.service import Service, TheService
from engine.server.translating import as_call
from engine.server.turn import Turn

router = APIRouter(route_class=JsonRoute)


@router.post("/v1/chat/completions")
async def create_chat_completion(body: ChatBody, service: TheService) -> Response:
    if body.top_logprobs and not body.logprobs:
        raise ApiError("top_logprobs needs logprobs to be true.", param="top_logprobs")
    return _ChatReply(service, body)


class _ChatReply(ChoiceReply):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, body: ChatBody) -> None:
        self._body, self._turn = body, Turn(service, body)
        super().__init__(service, body, self._turn.params, num_prompts=1)
        if body.stream and self.params.prompt_logprobs is not None:
            raise ApiError("A streamed chat has no place for prompt_logprobs.", param="prompt_logprobs")
        self._logprobs = LogprobWriter(service.codec, self.params, bool(body.return_tokens_as_token_ids))
        self._opened: set[int] = set()

    async def make_prompts(self) -> Sequence[Prompt]:
        return await self._turn.make_prompts()

    def write_choices(self, output: RequestOutput, completion: CompletionOutput) -> list[dict[str, Any]]:
        index, logprobs, fields = completion.index, completion.logprobs, self._read(completion)
        choice: dict[str, Any] = {
            "index": index,
            "logprobs": None if logprobs is None else self._logprobs.for_chat(completion.token_ids, logprobs),
            "finish_reason": self._turn.explain_finish(completion),
            "stop_reason": completion.stop_reason,
        }
        if self._body.return_token_ids:
            choice["token_ids"] = completion.token_ids
        if not self.is_streamed:
            no_content = None if "tool_calls" in fields else ""
            return [choice | {"message": {"role": "assistant", "content": no_content, **fields}}]
        # A reply of calls alone has no content, so that stays open for as long as it may become one.
        choices = [] if index in self._opened else [_opening(index, None if self._turn.may_call else "")]
        self._opened.add(index)
        if self._turn.may_call and completion.finished() and not self._turn.count_calls(completion):
            fields.setdefault("content", "")
        if fields or completion.finish_reason or logprobs or self._body.return_token_ids:
            choice["delta"] = fields
            choices.append(choice)
        return choices

    def write_extras(self, output: RequestOutput) -> dict[str, Any]:
        extras: dict[str, Any] = {}
        if self._body.return_token_ids:
            extras["prompt_token_ids"] = output.prompt_token_ids
        if output.prompt_logprobs:
            extras["prompt_logprobs"] = for_prompt(output.prompt_logprobs)
        return extras

    def write_usage(self) -> dict[str, Any]:
        details = {"reasoning_tokens": self._turn.num_reasoning_tokens}
        return super().write_usage() | {"completion_tokens_details": details}

    def _read(self, completion: CompletionOutput) -> dict[str, Any]:
        """The fields of a message, or of a delta."""
        fields: dict[str, Any] = {}
        num_earlier = self._turn.count_calls(completion)
        for part in self._turn.read(completion):
            if part.call:
                calls = fields.setdefault("tool_calls", [])
                place = {"index": num_earlier + len(calls)} if self.is_streamed else {}
                calls.append(place | as_call(part.call_id, part.call.name, part.text))
            else:
                name = "content" if part.kind == "text" else "reasoning"
                fields[name] = fields.get(name, "") + part.text
        return fields


def _opening(index: int, content: str | None) -> dict[str, Any]:
    return {
        "index": index,
        "delta": {"role": "assistant", "content": content},
        "logprobs": None,
        "finish_reason": None,
    }
