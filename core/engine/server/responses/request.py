"""A request for a response, as one for a chat completion."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, Field

from engine.server.bodies import ChatBody, Generation, Objects
from engine.server.errors import ApiError
from engine.server.media import LEFT_OUT
from engine.server.refusals import COMPACTION, OF_SINGLE_REPLIES, STATELESS, Refusal, unless
from engine.server.responses.tools import Toolbox, flat_name
from engine.server.rewriting import Messages, join_first_system
from engine.server.translating import TextOrObjects, as_call, as_chat_body, as_format, refuse


class Reasoning(BaseModel):
    effort: str | None = None
    context: str | None = None
    """With "current_turn", the thinking before the user's last message is left out."""


class TextOptions(BaseModel):
    format: dict[str, Any] | None = None


class ResponsesBody(Generation):
    refusals: ClassVar[Mapping[str, Refusal]] = {
        **OF_SINGLE_REPLIES,
        **dict.fromkeys(("background", "conversation", "previous_response_id", "prompt"), Refusal(STATELESS)),
        "context_management": COMPACTION,
        "prompt_cache_options.prewarm": Refusal("a request with max_output_tokens 1 fills the cache too"),
        "reasoning.mode": unless("choose a reasoning.effort", "standard"),
    }

    input: TextOrObjects
    instructions: str | None = None
    tools: Objects | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    reasoning: Reasoning | None = None
    text: TextOptions | None = None
    truncation: Literal["auto", "disabled"] | None = None
    """With "auto", a prompt that is too long loses its beginning."""
    include: Annotated[list[str], Field(fail_fast=True)] | None = None
    metadata: dict[str, Any] | None = None


def translate(body: ResponsesBody) -> tuple[ChatBody, Toolbox]:
    if (name := "message.output_text.logprobs") in (body.include or ()):
        raise ApiError(f"Including {name} is not supported. Use /v1/chat/completions.", param="include")
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    toolbox = Toolbox(body.tools or ())
    opening = [{"role": "system", "content": body.instructions}] if body.instructions else []
    messages = join_first_system([*opening, *_read_items(items, toolbox)])
    if body.reasoning and body.reasoning.context == "current_turn":
        last_user = max((at for at, each in enumerate(messages) if each["role"] == "user"), default=0)
        for message in messages[:last_user]:
            message.pop("reasoning", None)
    chat_body = as_chat_body(
        body,
        messages=messages,
        tools=toolbox.functions,
        tool_choice=toolbox.translate_choice(body.tool_choice),
        parallel_tool_calls=body.parallel_tool_calls,
        max_completion_tokens=body.max_output_tokens,
        reasoning_effort=body.reasoning and body.reasoning.effort,
        response_format=as_format(body.text.format if body.text else None, "text.format"),
    )
    return chat_body, toolbox


def _read_items(items: Iterable[dict[str, Any]], toolbox: Toolbox) -> Messages:
    """The items of one of the model's turns make one message."""
    messages: Messages = []

    def turn(is_new: bool = False) -> dict[str, Any]:
        if is_new or not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": [], "tool_calls": []})
        return messages[-1]

    def add_call(call_id: str, name: str, arguments: object) -> None:
        turn()["tool_calls"].append(as_call(call_id, name, arguments))

    for item in items:
        match {"type": "message", **item}:
            case {"type": "message", "role": "assistant", "content": content}:
                turn()["content"].append(_read_text(content))
            case {"type": "message", "role": "user" | "system" | "developer" as role, "content": content}:
                messages.append(
                    {"role": "user" if role == "user" else "system", "content": _read_text(content)}
                )
            case {"type": "reasoning"}:
                # A summary, or what another server has encrypted, is not what this model thought.
                if thought := _read_text(item.get("content") or ""):
                    turn(is_new=True)["reasoning"] = thought
            case {"type": "function_call", "call_id": str(id_), "name": str(name), "arguments": arguments}:
                add_call(id_, flat_name(name, item.get("namespace")), arguments)
            case {"type": "custom_tool_call", "call_id": str(id_), "name": str(name), "input": str(text)}:
                add_call(id_, flat_name(name, item.get("namespace")), {"input": text})
            case {"type": "function_call_output" | "custom_tool_call_output", "call_id": str(id_)}:
                result = _read_text(item.get("output") or "", is_result=True)
                messages.append({"role": "tool", "tool_call_id": id_, "content": result})
            case {"type": "additional_tools", "tools": [*tools]}:
                toolbox.add(tools)
            case {"type": "item_reference"}:
                raise ApiError(f"An item_reference is not supported: {STATELESS}.", param="input")
            case other:
                raise refuse("An item", other, "input", "Send messages, reasoning, calls and their outputs")
    return messages


def _read_text(content: object, is_result: bool = False) -> str:
    texts = []
    for part in content if isinstance(content, list) else [content]:
        match part:
            case str(text) | {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case {"type": "input_text" | "output_text" | "reasoning_text" | "text", "text": str(text)}:
                texts.append(text)
            case {"type": "input_image" | "input_file" as kind} if is_result:
                texts.append(LEFT_OUT.format(kind=kind.removeprefix("input_")))
            case _:
                raise refuse("Content", part, "input", "This engine takes text only")
    return "\n".join(texts)
