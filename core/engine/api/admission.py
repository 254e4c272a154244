"""The one gate that every request passes. What gets through can run to its end."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import TypeAlias

from engine.api.grammar.compiler import Grammar
from engine.api.grammar.params import write_grammars
from engine.api.prompts import ParsedPrompt, check_text, parse_prompt
from engine.api.recipe import Recipe, Vocabulary
from engine.api.request import Request, Tickets
from engine.api.sampling_params import RequestOutputKind, SamplingParams
from engine.api.text.codec import Codec
from engine.api.text.reasoning import CUE_CHARACTERS, is_opened
from engine.api.ticketing import Ticketing
from engine.errors import RequestError
from engine.plugin import CoreOptions, Plan

ParamsPerPrompt: TypeAlias = SamplingParams | Sequence[SamplingParams] | None
_Grammars: TypeAlias = dict[tuple[str, ...], Grammar]
TOO_LONG = "This model's maximum context length is"
"""Clients look for these words."""


class Admission:
    def __init__(
        self,
        get_plan: Callable[[], Plan],
        options: CoreOptions,
        vocabulary: Vocabulary,
        defaults: SamplingParams,
        ticketing: Ticketing,
    ) -> None:
        """The plan changes when a new worker finds more or less memory than the last."""
        self._get_plan, self._options, self._vocabulary = get_plan, options, vocabulary
        self.defaults, self._ticketing = defaults, ticketing
        self._seeds = random.Random(options.seed)
        self._ids = itertools.count()

    @property
    def codec(self) -> Codec:
        if self._vocabulary.codec is None:
            raise RequestError(
                "skip_tokenizer_init=True left the tokenizer out. Give the prompt as a list of token ids."
            )
        return self._vocabulary.codec

    def admit(
        self,
        prompts: Sequence[object],
        params: ParamsPerPrompt,
        *,
        default_kind: RequestOutputKind | None,
        plugin_arguments: Mapping[str, object] | None = None,
    ) -> list[Request]:
        """A request for every prompt, or an error and none. With no default kind, only ends are reported."""
        recipes = self.make_recipes(params, len(prompts), default_kind)
        return self.make_requests(self.read_prompts(prompts), recipes, plugin_arguments or {})

    def make_recipes(
        self, params: ParamsPerPrompt, count: int, default_kind: RequestOutputKind | None
    ) -> list[Recipe]:
        if params is None or isinstance(params, SamplingParams):
            return [self._recipe(params, default_kind, {})] * count if count else []
        if isinstance(params, dict) or not isinstance(params, Iterable):
            raise RequestError(
                f"sampling_params should be SamplingParams or a list of them, not {params!r:.60}."
            )
        each = list(params)
        if len(each) != count:
            raise RequestError(
                f"There are {count} prompts but {len(each)} SamplingParams. Give one, or one each."
            )
        recipes: dict[int, Recipe] = {}
        grammars: _Grammars = {}
        for index, given in enumerate(each):
            if id(given) not in recipes:
                with naming_prompt(index, count):
                    recipes[id(given)] = self._recipe(given, default_kind, grammars)
        return [recipes[id(given)] for given in each]

    def read_prompts(self, prompts: Sequence[object]) -> list[ParsedPrompt]:
        """Each with its tokens, checked."""
        parsed = []
        for index, prompt in enumerate(prompts):
            with naming_prompt(index, len(prompts)):
                parsed.append(parse_prompt(prompt))
                if parsed[-1].token_ids is None:
                    self._check_text_length(parsed[-1].text or "")
        for adds in {prompt.adds_special_tokens for prompt in parsed if prompt.token_ids is None}:
            as_text = [each for each in parsed if each.token_ids is None and each.adds_special_tokens == adds]
            encoded = self.codec.encode([prompt.text or "" for prompt in as_text], add_special_tokens=adds)
            for prompt, token_ids in zip(as_text, encoded, strict=True):
                prompt.token_ids = token_ids if prompt.text else []
        for index, prompt in enumerate(parsed):
            with naming_prompt(index, len(prompts)):
                self._check_tokens(prompt.token_ids or [])
        return parsed

    def make_requests(
        self, prompts: list[ParsedPrompt], recipes: list[Recipe], plugin_arguments: Mapping[str, object]
    ) -> list[Request]:
        """The last of the steps, because a plugin may read files."""
        tickets = []
        for index, own in enumerate(self._ticketing.spread(plugin_arguments, len(prompts))):
            with naming_prompt(index, len(prompts)):
                tickets.append(self._ticketing.issue_tickets(own))
        parts = zip(prompts, recipes, tickets, strict=True)
        return [self._request(index, *each) for index, each in enumerate(parts)]

    def are_grammars_quick(self, params: Iterable[SamplingParams]) -> bool:
        """Or else `make_recipes` may spend seconds on compiling them."""
        compiler, constraints = self._vocabulary.compiler, (one.clone().structured_outputs for one in params)
        with suppress(RequestError):
            return all(compiler.is_quick(write_grammars(each)) for each in constraints if compiler and each)
        return False

    def tokenize_chat(self, text: str) -> list[int]:
        """A chat template has put in whatever special tokens belong there."""
        self._check_text_length(check_text(text, "The conversation"))
        return self.codec.encode([text], add_special_tokens=False)[0]

    def _check_text_length(self, text: str) -> None:
        """Refuse a huge text without the seconds and the memory that tokenizing all of it would take."""
        limit = self._get_plan().max_model_len
        if len(text) > 8 * limit and self.codec.is_far_longer(text, limit):
            raise self._too_long(f"{len(text):,} characters")

    def _recipe(self, given: object, default_kind: RequestOutputKind | None, grammars: _Grammars) -> Recipe:
        if not isinstance(given := self.defaults if given is None else given, SamplingParams):
            raise RequestError(f"Expected SamplingParams, not {given!r:.60}.")
        params = given.clone()
        kind = (params.output_kind or default_kind) if default_kind else RequestOutputKind.FINAL_ONLY
        grammar = None
        if params.structured_outputs and (compiler := self._vocabulary.compiler):
            if (texts := write_grammars(params.structured_outputs)) not in grammars:
                grammars[texts] = compiler.compile(texts)
            grammar = grammars[texts]
        return Recipe(params, kind, grammar, self._vocabulary, self._options)

    def _check_tokens(self, token_ids: list[int]) -> None:
        if not token_ids:
            raise RequestError("The prompt is empty. Give it at least one token.")
        if len(token_ids) >= self._get_plan().max_model_len:
            raise self._too_long(f"{len(token_ids)} tokens")
        for token_id in (min(token_ids), max(token_ids)):
            if not 0 <= token_id < self._vocabulary.size:
                raise RequestError(
                    f"The prompt has token id {token_id}, but the model's run from 0 to "
                    f"{self._vocabulary.size - 1}. Check that the tokenizer is this model's."
                )

    def _too_long(self, size: str) -> RequestError:
        plan, way_out = self._get_plan(), ""
        if plan.max_model_len < plan.model_max_len:
            limit = (
                "raise max_model_len"
                if self._options.max_model_len
                else "enlarge the KV cache, which sets the limit"
            )
            way_out = f", or {limit}"
        return RequestError(
            f"{TOO_LONG} {plan.max_model_len} tokens, the output included, "
            f"but the prompt has {size}. Shorten it{way_out}."
        )

    def _request(self, index: int, prompt: ParsedPrompt, recipe: Recipe, tickets: Tickets) -> Request:
        seed = self._seeds.getrandbits(64) if recipe.params.seed is None else recipe.params.seed
        if not (parser := self._vocabulary.reasoning):
            prompt.thinking = None
        elif recipe.heeds_thinking and prompt.thinking is None:
            ending = self.codec.decode_whole((prompt.token_ids or [])[-CUE_CHARACTERS:])
            prompt.thinking = "open" if is_opened(parser, ending) else None
        max_model_len = self._get_plan().max_model_len
        return Request(str(next(self._ids)), index, prompt, recipe, tickets, seed, max_model_len)


@contextmanager
def naming_prompt(index: int, count: int) -> Iterator[None]:
    """Adds to a `RequestError` which of a call's prompts it is about."""
    try:
        yield
    except RequestError as error:
        if count == 1:
            raise
        # At the end, because clients match the start of these messages.
        raise RequestError(f"{error} (Prompt at index {index}.)") from None
