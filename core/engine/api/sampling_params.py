"""How to generate. Names, defaults and meanings are vLLM's."""

import logging
from collections.abc import Mapping
from enum import Enum
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    ValidationError,
    field_validator,
    model_validator,
)

from engine.api.grammar.params import StructuredOutputsParams, refuse_unknown_keys
from engine.errors import RequestError, suggest
from engine.plugin.options import FromJson, explain

logger = logging.getLogger(__name__)
GREEDY_BELOW = 1e-5
REFUSED_PARAMETERS = {
    "best_of": "n draws several completions",
    "guided_decoding": "structured_outputs has taken its place",
    "logits_processors": "use logprob_token_ids to score tokens, or allowed_token_ids to limit the choice",
    "thinking_token_budget": "max_tokens limits thinking and answer together",
    "use_beam_search": "n draws several completions",
}
"""Each with its advice."""
# Accepted so that vLLM's scripts run. Text is always the tokenizer's decoding, and parameters are copied.
_IGNORED_PARAMETERS = "spaces_between_special_tokens", "skip_clone"


class RequestOutputKind(Enum):
    CUMULATIVE = 0
    """Each output holds everything so far."""
    DELTA = 1
    """Each output holds what is new."""
    FINAL_ONLY = 2
    """There is one output, at the end."""


def is_idle_best_of(name: str, values: Mapping[str, Any]) -> bool:
    """Clients spell out that no more are drawn than are returned."""
    return name == "best_of" and values[name] in (1, values.get("n"))


@cache
def _say_ignored(name: str) -> None:
    logger.warning("Accepted, but without effect here: %s.", name)


def _as_list(value: object) -> object:
    return [] if value is None else [value] if isinstance(value, str | int) else value


_Phrases = Annotated[
    list[Annotated[str, Field(min_length=1)]], Field(fail_fast=True), BeforeValidator(_as_list)
]
_TokenIds = Annotated[list[NonNegativeInt], Field(fail_fast=True)]
_Constraint = Annotated[StructuredOutputsParams | None, BeforeValidator(refuse_unknown_keys), FromJson]


class SamplingParams(BaseModel):
    """A bad value raises `RequestError`: here, or if it was assigned later, when the request is made."""

    model_config = ConfigDict(allow_inf_nan=False, use_attribute_docstrings=True)

    n: int = Field(default=1, ge=1, le=16384)
    """Completions per prompt."""
    temperature: float = Field(default=1.0, ge=0)
    """0 is greedy."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Draw from the fewest tokens that hold this much probability."""
    top_k: int = Field(default=0, ge=-1)
    """Draw from this many tokens. 0 and -1 mean all."""
    min_p: float = Field(default=0.0, ge=0, le=1)
    """Drop tokens less likely than this share of the best one."""
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    """Subtracted from the logit of each token already generated."""
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    """Subtracted from a token's logit for each time it was generated."""
    repetition_penalty: float = Field(default=1.0, gt=0)
    """Scales down the logits of tokens in the prompt or the output."""
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    """Makes this request repeatable, whatever runs beside it."""
    stop: _Phrases = Field(default_factory=list)
    """Strings that end the output."""
    stop_token_ids: Annotated[_TokenIds, BeforeValidator(_as_list)] = Field(default_factory=list)
    """Tokens that end the output."""
    ignore_eos: bool = False
    """Go on past the model's end-of-sequence tokens."""
    max_tokens: int | None = Field(default=16, ge=1)
    """The most tokens to generate. The context's end always ends the output."""
    min_tokens: NonNegativeInt = 0
    """Nothing stops the output before this many tokens."""
    logprobs: int | None = Field(default=None, ge=-1)
    """Report each token's logprob, with this many best alternatives. -1 means all."""
    prompt_logprobs: int | None = Field(default=None, ge=-1)
    """The same, for the prompt's tokens."""
    logprob_token_ids: Annotated[_TokenIds, Field(max_length=256)] | None = None
    """Also report these tokens' logprobs at each generated position."""
    detokenize: bool = True
    """Make text, as well as token ids."""
    skip_special_tokens: bool = True
    """Leave special tokens out of the text."""
    keep_special_tokens: _Phrases = Field(default_factory=list)
    """Markers of tool calls, or others, that stay in the text all the same. A call may then end thinking."""
    separate_reasoning: bool | None = None
    """Give the thinking as `reasoning`, and only the answer as `text`. Unset, with structured_outputs."""
    include_stop_str_in_output: bool = False
    """Keep the stop string or token in the text."""
    logit_bias: Annotated[dict[NonNegativeInt, float], FromJson] | None = None
    """Added to the logits of these token ids."""
    allowed_token_ids: Annotated[_TokenIds, Field(min_length=1)] | None = None
    """Draw only these tokens."""
    bad_words: _Phrases = Field(default_factory=list)
    """Words whose tokens are never completed."""
    structured_outputs: _Constraint = None
    """What the answer must fit, such as {"choice": ["yes", "no"]}; or json, json_object, regex or grammar."""
    output_kind: RequestOutputKind | None = None
    """What a stream yields. Unset, `LLM.stream` yields deltas and `AsyncLLM` cumulative outputs."""

    if not TYPE_CHECKING:

        def __init__(self, **values: Any) -> None:
            for name, value in values.items():
                if name in REFUSED_PARAMETERS and value and not is_idle_best_of(name, values):
                    raise RequestError(f"{name} is not supported: {REFUSED_PARAMETERS[name]}.")
                if name in _IGNORED_PARAMETERS:
                    _say_ignored(name)
                elif name not in REFUSED_PARAMETERS and name not in SamplingParams.model_fields:
                    hint = suggest(name, SamplingParams.model_fields)
                    raise RequestError(f"Unknown sampling parameter {name!r}.{hint}")
            try:
                super().__init__(**values)
            except ValidationError as error:
                # The other fields' parts have no names, only indices and token ids.
                is_nested = {each["loc"][:1] for each in error.errors()} == {("structured_outputs",)}
                raise RequestError(explain(error, depth=2 if is_nested else 1)) from None

    def clone(self) -> Self:
        """A copy, checked anew. It shares only the inner parts of a JSON schema with this one."""
        return type(self)(**vars(self))

    @field_validator("seed")
    @classmethod
    def _minus_one_is_no_seed(cls, seed: int | None) -> int | None:
        return None if seed == -1 else seed

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens={self.min_tokens} is above max_tokens={self.max_tokens}")
        if self.n > 1 and self.temperature < GREEDY_BELOW:
            raise ValueError(f"n={self.n} would give equal completions; use n=1 or a temperature above 0")
        if self.stop and not self.detokenize:
            raise ValueError("stop strings need text; set detokenize=True or use stop_token_ids")
        return self


def with_defaults(defaults: SamplingParams, values: dict[str, Any], max_tokens: int | None) -> SamplingParams:
    """Given values, over the model's defaults, over a length that suits the command or the route."""
    return SamplingParams(**{"max_tokens": max_tokens, **defaults.model_dump(exclude_unset=True), **values})
