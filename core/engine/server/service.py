"""The loaded engine, with all that the routes need to turn a body into its requests."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from http import HTTPStatus
from typing import Annotated

from fastapi import Depends, Request

from engine.api.async_llm import AsyncLLM
from engine.api.base import front_of
from engine.api.prompts import Prompt, TextPrompt, ThinkingStage, TokensPrompt, parse_prompt
from engine.api.sampling_params import SamplingParams, with_defaults
from engine.api.text import chat
from engine.api.text.chores import run_chore, size_of
from engine.api.text.codec import Codec
from engine.errors import RequestError
from engine.plugin import ToolParser
from engine.server.bodies import MAX_N, Conversation, Generation
from engine.server.catalog import Catalog
from engine.server.dialect import Dialect
from engine.server.errors import ApiError
from engine.server.options import ServerOptions

MAX_COMPLETIONS = 8192
"""Of one request: its prompts, times `n`."""
MAX_COPIED_LENGTH = 2**26
"""Each completion has its own copy of the prompt. This counts characters, or token ids."""
MAX_TOKENIZED_CHARACTERS = 2**20


class Service:
    def __init__(
        self,
        llm: AsyncLLM,
        catalog: Catalog,
        options: ServerOptions,
        tool_parsers: Sequence[type[ToolParser]],
        max_output_tokens: int | None,
    ) -> None:
        self.llm, self.catalog, self.options, self._tool_parsers = llm, catalog, options, tool_parsers
        self._defaults = llm.get_default_sampling_params()
        self._max_output_tokens = max_output_tokens
        self._num_admitting = 0

    @property
    def codec(self) -> Codec:
        return front_of(self.llm).admission.codec

    @cached_property
    def optional_codec(self) -> Codec | None:
        with suppress(RequestError):
            return self.codec
        return None

    @cached_property
    def dialect(self) -> Dialect:
        return Dialect(self.codec.tokenizer, self._tool_parsers, self.options)

    def make_params(self, values: dict[str, object], usual_max_tokens: int | None) -> SamplingParams:
        params = with_defaults(self._defaults, values, usual_max_tokens)
        if params.n > MAX_N:
            raise ApiError(f"n: should be at most {MAX_N} (got {params.n}).", param="n")
        if limit := self._max_output_tokens:
            params.max_tokens = min(params.max_tokens or limit, limit)
            params.min_tokens = min(params.min_tokens, limit)
        return params

    async def render(self, body: Conversation) -> tuple[str, ThinkingStage | None]:
        variables = self.options.default_chat_template_kwargs | body.template_variables()
        given_tools, dialect = [tool.for_template() for tool in body.tools or ()], self.dialect

        def render() -> tuple[str, ThinkingStage | None]:
            messages, tools = dialect.adapt(body.messages, given_tools)
            return chat.render_turn(
                self.codec.tokenizer,
                front_of(self.llm).reasoning,
                messages,
                add_generation_prompt=body.add_generation_prompt,
                continue_final_message=bool(body.continue_final_message),
                tools=tools or None,
                chat_template_kwargs=variables,
            )

        return await run_chore(size_of([body.messages, given_tools, variables]), render)

    async def tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        """For texts that need not fit the context."""
        if len(text) > (limit := max(MAX_TOKENIZED_CHARACTERS, 8 * self.llm.plan.max_model_len)):
            raise ApiError(f"The text has {len(text):,} characters, and the limit is {limit:,}. Send less.")
        encode = partial(self.codec.encode, [text], add_special_tokens=add_special_tokens)
        return (await run_chore(len(text), encode))[0]

    async def tokenize_chat(self, body: Conversation) -> list[int]:
        text, _ = await self.render(body)
        return await self.tokenize(text, bool(body.add_special_tokens))

    @contextmanager
    def holding_places(self, num_completions: int) -> Iterator[None]:
        """In the queue, for completions that the engine does not count yet."""
        limit = self.options.max_num_queued_reqs
        if num_completions > (most := min(limit, MAX_COMPLETIONS)):
            raise ApiError(
                f"The request asks for {num_completions:,} completions, and the limit is {most:,}. Split it."
            )
        stats = self.llm.get_stats()
        if stats.num_running + stats.num_waiting + self._num_admitting + num_completions > limit:
            message = f"The queue is full, at --max-num-queued-reqs {limit}. Try again later."
            raise ApiError(message, HTTPStatus.TOO_MANY_REQUESTS)
        self._num_admitting += num_completions
        try:
            yield
        finally:
            self._num_admitting -= num_completions

    async def make_prompts(
        self,
        batch: Sequence[str | list[int]],
        body: Generation,
        params: SamplingParams,
        add_special_tokens: bool,
    ) -> list[TextPrompt | TokensPrompt]:
        if params.n * sum(map(len, batch)) > MAX_COPIED_LENGTH:
            raise ApiError(f"n times the prompts' length is above {MAX_COPIED_LENGTH:,}. Lower n.", param="n")
        if (length := body.truncate_prompt_tokens) == -1:
            context = self.llm.plan.max_model_len
            length = max(context - min(params.max_tokens or 1, context // 2), 1)
        prompts: list[TextPrompt | TokensPrompt] = []
        salt = body.cache_salt or ""
        truncate = partial(_truncate, length=length, side=body.truncation_side)
        for given in batch:
            if not isinstance(given, str):
                prompts.append(truncate({"prompt_token_ids": given, "cache_salt": salt}))
            # An empty text stays text, for the engine to refuse: as tokens, it could pass on its BOS.
            elif given and length:
                token_ids = await self.tokenize(given, add_special_tokens)
                prompts.append(truncate({"prompt": given, "prompt_token_ids": token_ids, "cache_salt": salt}))
            else:
                prompts.append(
                    {"prompt": given, "cache_salt": salt, "add_special_tokens": add_special_tokens}
                )
        return prompts

    async def cut_to_fit(self, prompt: Prompt, params: SamplingParams) -> TokensPrompt:
        """One that is too long loses enough of its beginning to leave room for a real answer."""
        parsed, context = parse_prompt(prompt), self.llm.plan.max_model_len
        token_ids = parsed.token_ids or await self.tokenize(parsed.text or "", parsed.adds_special_tokens)
        if len(token_ids) >= context:
            room = min(params.max_tokens or context // 4, context // 2)
            token_ids = token_ids[-(context - max(room, 1)) :]
        fitted: TokensPrompt = {"prompt_token_ids": token_ids, "cache_salt": parsed.salt.decode()}
        if parsed.thinking:
            fitted["thinking_stage"] = parsed.thinking
        return fitted


def _truncate(prompt: TokensPrompt, length: int | None, side: str | None) -> TokensPrompt:
    """One that is cut loses its text, which no longer matches."""
    token_ids = prompt["prompt_token_ids"]
    if not length or len(token_ids) <= length:
        return prompt
    kept = token_ids[:length] if side == "right" else token_ids[-length:]
    return {"prompt_token_ids": kept, "cache_salt": prompt["cache_salt"]}


async def _get_service(request: Request) -> Service:
    service: Service = request.app.state.status.service
    return service


TheService = Annotated[Service, Depends(_get_service)]
