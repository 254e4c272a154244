"""The loaded engine, with all that the routes need to turn a body into its requests."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from http import HTTPStatus
from typing import Annotated, Any, cast

from fastapi import Depends, Request

from engine.api.async_llm import AsyncLLM
from engine.api.codec import Codec
from engine.api.output_stream import OutputStream
from engine.api.prompts import Prompt, TokensPrompt
from engine.api.sampling_params import SamplingParams
from engine.errors import RequestError
from engine.plugin import LoRARequest
from engine.server.bodies import MAX_N, Conversation, Generation
from engine.server.catalog import Catalog
from engine.server.errors import ApiError
from engine.server.options import ServerOptions
from engine.server.reasoning import ReasoningParser, choose_parser

logger = logging.getLogger(__name__)
MAX_COMPLETIONS = 8192
"""Of one request: its prompts, times `n`."""
# Rendering less than this takes less time than handing it to a thread.
_QUICK_CHARACTERS, _QUICK_MESSAGES = 2000, 16


class Service:
    def __init__(
        self, llm: AsyncLLM, catalog: Catalog, options: ServerOptions, max_output_tokens: int | None
    ) -> None:
        self.llm, self.catalog, self._options = llm, catalog, options
        self._defaults = llm.get_default_sampling_params().model_dump(exclude_unset=True)
        self._max_output_tokens = max_output_tokens
        self._num_admitting = 0

    @property
    def codec(self) -> Codec:
        return self.llm.codec

    @cached_property
    def optional_codec(self) -> Codec | None:
        with suppress(RequestError):
            return self.codec
        return None

    @cached_property
    def reasoning_parser(self) -> ReasoningParser | None:
        return choose_parser(self._options.reasoning_parser, self.codec.tokenizer)

    def make_params(self, values: dict[str, object], usual_max_tokens: int | None) -> SamplingParams:
        """A request's values, over the model's defaults, over the route's length."""
        params = SamplingParams(**{"max_tokens": usual_max_tokens, **self._defaults, **values})
        if params.n > MAX_N:
            raise ApiError(f"n: should be at most {MAX_N} (got {params.n}).", param="n")
        if limit := self._max_output_tokens:
            params.max_tokens = min(params.max_tokens or limit, limit)
            params.min_tokens = min(params.min_tokens, limit)
        return params

    async def render(self, body: Conversation) -> TokensPrompt:
        def render() -> TokensPrompt:
            prompt = self.llm.render_chat(
                body.messages,
                add_generation_prompt=body.add_generation_prompt,
                continue_final_message=bool(body.continue_final_message),
                tools=body.tools or None,
                chat_template_kwargs=self._options.default_chat_template_kwargs | body.template_variables(),
            )
            if body.add_special_tokens:
                prompt["prompt_token_ids"] = self.codec.encode([prompt["prompt"]], add_special_tokens=True)[0]
            return prompt

        is_quick = len(body.messages) <= _QUICK_MESSAGES and body.is_plain_text_within(_QUICK_CHARACTERS)
        return render() if is_quick else await asyncio.to_thread(render)

    def check_room(self, num_completions: int) -> None:
        limit = self._options.max_num_queued_reqs
        if num_completions > (most := min(limit, MAX_COMPLETIONS)):
            raise ApiError(
                f"The request asks for {num_completions:,} completions, and the limit is {most:,}. Split it."
            )
        stats = self.llm.get_stats()
        if stats.num_running + stats.num_waiting + self._num_admitting + num_completions > limit:
            message = f"The queue is full, at --max-num-queued-reqs {limit}. Try again later."
            raise ApiError(message, HTTPStatus.TOO_MANY_REQUESTS)

    async def submit(
        self, name: str, prompts: Sequence[Prompt], params: SamplingParams, adapter: LoRARequest | None
    ) -> OutputStream:
        self.check_room(num_completions := len(prompts) * params.n)
        if self._options.enable_log_requests:
            shown = params.model_dump(exclude_unset=True, exclude={"output_kind"})
            model = adapter.lora_name if adapter else self.catalog.base_names[0]
            logger.info("Request %r for %r: %r, %r", name, model, shown, prompts)
        self._num_admitting += num_completions
        try:
            return await self.llm.submit(prompts, params, lora_request=adapter)
        finally:
            self._num_admitting -= num_completions

    async def adjust(
        self,
        prompts: list[dict[str, Any]],
        body: Generation,
        params: SamplingParams,
        add_special_tokens: bool = True,
    ) -> list[Prompt]:
        """Apply what the body says about its prompts. Tokenizing is left to the engine where it can be."""
        length = body.truncate_prompt_tokens
        if length == -1:
            context = self.llm.plan.max_model_len
            length = max(context - min(params.max_tokens or 1, context // 2), 1)

        def tokenize() -> None:
            for prompt in prompts:
                if (token_ids := prompt.get("prompt_token_ids")) is None:
                    (token_ids,) = self.codec.encode(
                        [prompt["prompt"]], add_special_tokens=add_special_tokens
                    )
                if length and len(token_ids) > length:
                    token_ids = token_ids[:length] if body.truncation_side == "right" else token_ids[-length:]
                    prompt.pop("prompt", None)
                prompt["prompt_token_ids"] = token_ids

        if length or not add_special_tokens:
            await asyncio.to_thread(tokenize)
        return [cast(Prompt, prompt | {"cache_salt": body.cache_salt}) for prompt in prompts]


async def _get_service(request: Request) -> Service:
    service: Service = request.app.state.status.service
    return service


TheService = Annotated[Service, Depends(_get_service)]
