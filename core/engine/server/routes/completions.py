"""/v1/completions."""

from collections.abc import Sequence
from typing import Any

from fastapi import APIRouter, Response

from engine.api.outputs import CompletionOutput, PositionLogprobs, RequestOutput
from engine.api.prompts import Prompt
from engine.server.bodies import CompletionBody
from engine.server.choice_reply import ChoiceReply
from engine.server.errors import ApiError
from engine.server.guards import JsonRoute
from engine.server.logprobs import LogprobWriter, TextOffsets, for_prompt
from engine.server.service import Service, TheService

router = APIRouter(route_class=JsonRoute)
_USUAL_MAX_TOKENS = 16
_MOST_REPEATED = 2**18


@router.post("/v1/completions")
async def create_completion(body: CompletionBody, service: TheService) -> Response:
    return _CompletionReply(service, body)


class _CompletionReply(ChoiceReply):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, service: Service, body: CompletionBody) -> None:
        values = body.sampling_values() | {"logprobs": body.logprobs, "separate_reasoning": False}
        self._wants_prompt_logprobs = "prompt_logprobs" in values
        # That is how a prompt is scored. The engine's one token is left out.
        self._only_echoes = bool(body.echo) and values.get("max_tokens") == 0
        if self._only_echoes:
            values["max_tokens"] = 1
        if body.echo and body.logprobs is not None:
            values.setdefault("prompt_logprobs", body.logprobs)
        is_unlimited = (body.model_extra or {}).get("max_tokens", 0) is None
        params = service.make_params(values, None if is_unlimited else _USUAL_MAX_TOKENS)
        is_one = isinstance(body.prompt, str) or isinstance(body.prompt[0], int)
        self._batch: Sequence[Any] = [body.prompt] if is_one else body.prompt
        super().__init__(service, body, params, len(self._batch))
        self._body, self._codec = body, service.optional_codec
        self._logprobs = LogprobWriter(self._codec, params, bool(body.return_tokens_as_token_ids))
        self._offsets: dict[int, TextOffsets] = {}
        # They come with a request's first output, and each of its completions echoes them.
        self._prompt_scores: dict[int, list[PositionLogprobs | None]] = {}

    async def make_prompts(self) -> Sequence[Prompt]:
        batch, n, num_logprobs = self._batch, self.params.n, self.params.prompt_logprobs
        if (
            num_logprobs is not None
            and (n - 1) * sum(map(len, batch)) * (abs(num_logprobs) + 1) > _MOST_REPEATED
        ):
            message = f"Each of the {n} choices would repeat the prompt's logprobs. Score it with n=1."
            raise ApiError(message, param="n")
        return await self.service.make_prompts(
            batch, self._body, self.params, self._body.add_special_tokens is not False
        )

    def count_tokens(self, completion: CompletionOutput) -> int:
        return 0 if self._only_echoes else len(completion.token_ids)

    def write_choices(self, output: RequestOutput, completion: CompletionOutput) -> list[dict[str, Any]]:
        body, index = self._body, output.prompt_index * self.params.n + completion.index
        if self._only_echoes:
            nothing = completion.logprobs and completion.logprobs[:0]
            completion = CompletionOutput(completion.index, "", [], None, nothing, "length")
        if is_first := index not in self._offsets:
            self._offsets[index] = TextOffsets(self._codec, self.params.skip_special_tokens)
        elif not (
            completion.text or completion.finish_reason or completion.logprobs or body.return_token_ids
        ):
            return []
        echo = self._prompt_text(output) if body.echo and is_first else None
        choice: dict[str, Any] = {
            "index": index,
            "text": echo + completion.text if echo else completion.text,
            "logprobs": None
            if completion.logprobs is None
            else self._write_logprobs(index, output, completion, echo),
            "finish_reason": completion.finish_reason,
            "stop_reason": completion.stop_reason,
        }
        if body.return_token_ids:
            choice["token_ids"] = completion.token_ids
            choice["prompt_token_ids"] = output.prompt_token_ids if is_first else None
        if self._wants_prompt_logprobs and output.prompt_logprobs:
            choice["prompt_logprobs"] = for_prompt(output.prompt_logprobs)
        return [choice]

    def _prompt_text(self, output: RequestOutput) -> str:
        if output.prompt is not None or self._codec is None:
            return output.prompt or ""
        return self._codec.decode_whole(output.prompt_token_ids)

    def _write_logprobs(
        self, index: int, output: RequestOutput, completion: CompletionOutput, echo: str | None
    ) -> dict[str, Any]:
        token_ids, offsets = completion.token_ids, []
        positions: Sequence[PositionLogprobs | None] = completion.logprobs or []
        if output.prompt_logprobs:
            self._prompt_scores[output.prompt_index] = output.prompt_logprobs
        if echo is not None and (scores := self._prompt_scores.get(output.prompt_index)):
            token_ids, positions = output.prompt_token_ids + token_ids, [*scores, *positions]
            offsets = self._offsets[index].of_prompt(output.prompt_token_ids, echo)
        offsets += self._offsets[index].of_output(completion.token_ids)
        return self._logprobs.for_completion(token_ids, positions, offsets)
