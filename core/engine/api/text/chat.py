"""Turns conversations into prompt text, with the tokenizer's chat template."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

from transformers import PreTrainedTokenizerBase

from engine.api.prompts import ThinkingStage
from engine.api.text.reasoning import find_stage
from engine.api.text.time_limit import call_within
from engine.errors import OptionError, RequestError, first_line
from engine.plugin import ReasoningParser
from engine.plugin.options import user_path

Message: TypeAlias = Mapping[str, Any]
Conversation: TypeAlias = Sequence[Message]
_TEXT_PARTS = None, "text", "input_text", "output_text"
# A template is a program. Gemma 4's takes time with the square of the number of messages.
_MAX_SECONDS = 30


def read_template(template: str) -> str:
    """A template given as text, or as the path of a file."""
    if os.path.isfile(path := user_path(template)):
        try:
            return path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise OptionError(f"The chat template {path} cannot be read as UTF-8: {error}.") from error
    if "{" not in template:
        raise OptionError(
            f"chat_template {template!r} is neither a file nor a Jinja template. Check the path."
        )
    return template


def as_conversations(messages: Any) -> list[Any]:
    if isinstance(messages, str | Mapping) or not isinstance(messages, Iterable):
        raise RequestError(
            "messages should be a list of {'role': ..., 'content': ...}, or a list of such lists."
        )
    items = list(messages)
    return [items] if not items or isinstance(items[0], str | Mapping) else items


def render_turn(
    tokenizer: PreTrainedTokenizerBase,
    reasoning: ReasoningParser | None,
    conversation: Conversation,
    **arguments: Any,
) -> tuple[str, ThinkingStage | None]:
    """The prompt, and where it leaves the reply's thinking."""
    conversation = list(conversation) if isinstance(conversation, Iterable) else conversation
    text = render(tokenizer, conversation, **arguments)
    begun = normalize(conversation[-1])["content"] if arguments.get("continue_final_message") else ""
    return text, find_stage(reasoning, text, begun) if reasoning else None


def render(
    tokenizer: PreTrainedTokenizerBase,
    conversation: Conversation,
    *,
    chat_template: str | None = None,
    add_generation_prompt: bool | None = None,
    continue_final_message: bool = False,
    tools: Sequence[Any] | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> str:
    if chat_template is None and tokenizer.chat_template is None:
        raise RequestError("This model has no chat template. Pass chat_template=, or use plain prompts.")
    if not isinstance(conversation, Iterable) or not (messages := list(map(normalize, conversation))):
        raise RequestError("A conversation should be a list of at least one message.")
    if not isinstance(chat_template_kwargs or {}, Mapping):
        raise RequestError(f"chat_template_kwargs should be a dict, not {chat_template_kwargs!r:.60}.")
    template = _find_template(tokenizer, chat_template) if chat_template else None
    # OpenAI's newer name for the system's messages. A template that has not heard of it would drop them.
    if "developer" not in str(template or tokenizer.chat_template):
        messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
    arguments: dict[str, Any] = {
        "tools": tools,
        "chat_template": template,
        "add_generation_prompt": (
            not continue_final_message if add_generation_prompt is None else add_generation_prompt
        ),
        "continue_final_message": continue_final_message,
        **(chat_template_kwargs or {}),
        "tokenize": False,
    }
    try:
        return str(call_within(_MAX_SECONDS, partial(tokenizer.apply_chat_template, messages, **arguments)))
    except TimeoutError:
        raise RequestError(
            f"The chat template took more than {_MAX_SECONDS} seconds. Send fewer messages, or use another."
        ) from None
    except Exception as error:
        # Templates reject conversations with errors of any type.
        raise RequestError(f"The chat template rejected the conversation: {first_line(error)}") from error


def _find_template(tokenizer: PreTrainedTokenizerBase, given: str) -> str:
    """A call may also name one of the tokenizer's own, such as "tool_use"."""
    if isinstance(own := tokenizer.chat_template, dict) and given in own:
        return str(own[given])
    try:
        return read_template(str(given))
    except OptionError as error:
        raise RequestError(str(error)) from error.__cause__


def normalize(message: object) -> dict[str, Any]:
    """A message as text models' templates expect it: content as a string, and arguments as objects."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"A message should be a dict with a 'role' and a 'content', not {message!r:.60}.")
    if "content" not in message and "tool_calls" not in message:
        raise RequestError(f"The {message['role']!r} message has no 'content'.")
    if message.get("images"):
        raise RequestError("A message's images are not supported: this engine takes text only.")
    content = message.get("content")
    parts = content if isinstance(content, list | tuple) else ["" if content is None else content]
    normal = {**message, "content": "\n".join(map(_text_of, parts))}
    # Some templates take any message that has this key for a call.
    if calls := normal.pop("tool_calls", None):
        normal["tool_calls"] = list(
            map(_normalize_call, calls if isinstance(calls, list | tuple) else [calls])
        )
    if isinstance(reasoning := message.get("reasoning"), str) and not message.get("reasoning_content"):
        normal["reasoning_content"] = reasoning
    return normal


def _normalize_call(call: Any) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError(f"A tool call should have a 'function' with a 'name', not {call!r:.60}.")
    arguments = function.get("arguments") or {}
    with suppress(ValueError, RecursionError):
        arguments = json.loads(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
    if not isinstance(arguments, Mapping):
        raise RequestError(
            f"The arguments of a call of {function['name']!r:.60} should be a JSON object, "
            f"not {function['arguments']!r:.60}."
        )
    # Some templates print all of this, so it has only what the model wrote, in that order.
    return {"type": "function", **call, "function": {"name": function["name"], "arguments": arguments}}


def _text_of(part: object) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
    if isinstance(part, Mapping) and kind in _TEXT_PARTS and isinstance(text := part.get("text"), str):
        return text
    if isinstance(part, Mapping) and kind == "refusal" and isinstance(text := part.get("refusal"), str):
        return text
    raise RequestError(f"Message content of type {kind!r} is not supported: this engine takes text only.")
