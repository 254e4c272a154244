"""The forms that prompts come in."""

import numbers
import operator
from collections.abc import Iterable, Mapping
from collections.abc import Set as AbstractSet
from dataclasses import dataclass
from typing import Any, Literal, NotRequired, TypeAlias, TypedDict, get_args

from engine.errors import RequestError, suggest

ThinkingStage: TypeAlias = Literal["open", "possible"]
"""The reply goes on with thinking that the prompt has begun, or it may begin some of its own."""


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]
    """Only prompts with the same salt share cached prefixes."""
    add_special_tokens: NotRequired[bool]
    """False for a text that has all it needs, as from a chat template."""
    thinking_stage: NotRequired[ThinkingStage]
    """`render_chat` sets it. Unset, only a prompt that ends with the opening marker leads to thinking."""


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]
    """Passed through to the output."""
    cache_salt: NotRequired[str]
    thinking_stage: NotRequired[ThinkingStage]


Prompt: TypeAlias = str | TextPrompt | TokensPrompt | list[int]
PromptType: TypeAlias = Prompt
"""vLLM's name for it."""
Prompts: TypeAlias = Prompt | Iterable[Prompt]
PROMPT_KEYS = ("prompt", "prompt_token_ids", "cache_salt", "add_special_tokens", "thinking_stage")


@dataclass(slots=True)
class ParsedPrompt:
    text: str | None = None
    token_ids: list[int] | None = None
    salt: bytes = b""
    adds_special_tokens: bool = True
    thinking: ThinkingStage | None = None


def as_batch(prompts: object) -> list[object]:
    """One prompt or any sequence of them, as a list."""
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    if isinstance(prompts, AbstractSet) or hasattr(prompts, "columns"):
        raise RequestError(f"Prompts cannot be a {type(prompts).__name__}. Pass a list, or one column.")
    batch = _as_list(prompts)
    return [batch] if batch and isinstance(batch[0], numbers.Integral) else batch


def parse_prompt(prompt: object) -> ParsedPrompt:
    if isinstance(prompt, str):
        return ParsedPrompt(text=check_text(prompt, "The prompt"))
    if isinstance(prompt, Iterable) and not isinstance(prompt, Mapping | bytes):
        return ParsedPrompt(token_ids=_check_token_ids(prompt))
    if not isinstance(prompt, Mapping):
        raise RequestError(
            f"A prompt should be a string or a dict with 'prompt' or 'prompt_token_ids', not {prompt!r:.60}."
        )
    for key in prompt:
        if key == "multi_modal_data":
            if prompt[key] is None:
                continue
            raise RequestError(
                "multi_modal_data is not supported: this engine takes text, not images or audio."
            )
        if key in ("role", "messages"):
            raise RequestError("Messages are not prompts. Pass them to chat() or render_chat().")
        if key not in PROMPT_KEYS:
            raise RequestError(f"Unknown key {key!r} in a prompt.{suggest(str(key), PROMPT_KEYS)}")
    text, token_ids, salt, adds_special_tokens, thinking = (prompt.get(key) for key in PROMPT_KEYS)
    if text is None and token_ids is None:
        raise RequestError("A prompt's dict needs 'prompt' or 'prompt_token_ids'.")
    if thinking not in (None, *get_args(ThinkingStage)):
        raise RequestError(f"thinking_stage should be 'open' or 'possible', not {thinking!r:.60}.")
    return ParsedPrompt(
        None if text is None else check_text(text, "The prompt"),
        None if token_ids is None else _check_token_ids(token_ids),
        b"" if salt is None else check_text(salt, "cache_salt").encode(),
        adds_special_tokens is None or bool(adds_special_tokens),
        thinking,
    )


def _as_list(values: Any) -> list[Any]:
    return list(values.tolist() if hasattr(values, "tolist") else values)


def check_text(text: object, what: str) -> str:
    if not isinstance(text, str):
        raise RequestError(f"{what} should be a string, not {text!r:.60}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"{what} is not valid Unicode at character {error.start}. Check the encoding of its source."
        ) from None
    return str(text)


def _check_token_ids(token_ids: object) -> list[int]:
    try:
        return list(map(operator.index, _as_list(token_ids)))
    except TypeError:
        raise RequestError("Token ids should be a flat list of integers. For messages, use chat().") from None
