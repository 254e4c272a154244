"""/v1/chat/completions."""

from collections.abc import Sequence
from typing import Any

from fastapi import APIRouter, Response

from engine.api.outputs import CompletionOutput, RequestOutput
from engine.api.prompts import Prompt
from engine.server.bodies import ChatBody
from engine.server.errors import ApiError
from engine.server.guards import JsonRoute
from engine.server.logprobs import LogprobWriter, for_prompt
from engine.server.reasoning import ReasoningSplitter
from engine.server.reply import Reply
from engine.server.service import Service, TheService

router = APIRouter(route_class=JsonRoute)


@router.post("/v1/chat/completions")
async def create_chat_completion(body: ChatBody, service: TheService) -> Response:
    if body.tool_choice != "none" and (body.tools or body.tool_choice not in (None, "auto")):
        raise ApiError('This server does not call tools. Send none, or tool_choice "none".', param="tools")
    if body.top_logprobs and not body.logprobs:
        raise ApiError("top_logprobs needs logprobs to be true.", param="top_logprobs")
    return _ChatReply(service, body)


class _ChatReply(Reply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, body: ChatBody) -> None:
        values = body.sampling_values() | {"logprobs": body.top_logprobs or 0 if body.logprobs else None}
        if body.stream and "prompt_logprobs" in values:
            raise ApiError("A streamed chat has no place for prompt_logprobs.", param="prompt_logprobs")
        params = service.make_params(values, usual_max_tokens=None)
        super().__init__(service, body, params, num_prompts=1)
        self._body, self._parser = body, service.reasoning_parser
        self._hides_special_tokens = params.skip_special_tokens
        params.skip_special_tokens &= not (self._parser and self._parser.hidden)
        self._logprobs = LogprobWriter(service.codec, params, bool(body.return_tokens_as_token_ids))
        self._splitters: dict[int, ReasoningSplitter | None] = {}
        self._is_thinking = False

    async def make_prompts(self) -> Sequence[Prompt]:
        body, parser = self._body, self._parser
        text = await self.service.render(body)
        # Only the reply's own beginning counts, for anyone may write a marker earlier on.
        begun = str(body.messages[-1].get("content")) if body.continue_final_message else ""
        self._is_thinking = bool(
            parser and (text[-100:].rstrip().endswith(parser.opener) or parser.leaves_open(begun))
        )
        return await self.service.make_prompts([text], body, self.params, bool(body.add_special_tokens))

    def write_choices(self, output: RequestOutput, completion: CompletionOutput) -> list[dict[str, Any]]:
        index, logprobs = completion.index, completion.logprobs
        if is_first := index not in self._splitters:
            self._splitters[index] = self._make_splitter()
        parts = self._split(completion)
        choice: dict[str, Any] = {
            "index": index,
            "logprobs": None if logprobs is None else self._logprobs.for_chat(completion.token_ids, logprobs),
            "finish_reason": completion.finish_reason,
            "stop_reason": completion.stop_reason,
        }
        if self._body.return_token_ids:
            choice["token_ids"] = completion.token_ids
        if not self.is_streamed:
            return [choice | {"message": {"role": "assistant", "content": "", **parts}}]
        choices = [_opening(index)] if is_first else []
        if parts or completion.finish_reason or logprobs or self._body.return_token_ids:
            choice["delta"] = parts
            choices.append(choice)
        return choices

    def write_extras(self, output: RequestOutput) -> dict[str, Any]:
        extras: dict[str, Any] = {}
        if self._body.return_token_ids:
            extras["prompt_token_ids"] = output.prompt_token_ids
        if output.prompt_logprobs:
            extras["prompt_logprobs"] = for_prompt(output.prompt_logprobs)
        return extras

    def _make_splitter(self) -> ReasoningSplitter | None:
        parser = self._parser
        return ReasoningSplitter(parser, self._is_thinking, self._hides_special_tokens) if parser else None

    def _split(self, completion: CompletionOutput) -> dict[str, str]:
        if (splitter := self._splitters[completion.index]) is None:
            return {"content": completion.text} if completion.text else {}
        parts = splitter.feed(completion.text, is_last=completion.finished())
        if self._body.include_reasoning is False:
            del parts["reasoning"]
        return {name: text for name, text in parts.items() if text}


def _opening(index: int) -> dict[str, Any]:
    return {
        "index": index,
        "delta": {"role": "assistant", "content": ""},
        "logprobs": None,
        "finish_reason": None,
    }
