"""A request for a message, as one for a chat completion."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, Field

from engine.server.bodies import ChatBody, Generation, Objects
from engine.server.errors import ApiError
from engine.server.media import LEFT_OUT
from engine.server.messages.signatures import read_signature
from engine.server.refusals import COMPACTION, OF_SINGLE_REPLIES, STATELESS, Refusal
from engine.server.rewriting import Messages, join_first_system
from engine.server.translating import TextOrObjects, as_call, as_chat_body, as_format, as_function, refuse

# Claude Code puts this first, and changes it: the prefix cache would miss from the first token on.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


class Message(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: TextOrObjects
    clear_at: Literal["next_user_message", "never"] | None = None


class ToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(BaseModel):
    type: str
    """Any but "disabled" turns it on, if the template has a switch. A budget is not enforced."""
    display: str | None = None
    """With "omitted", thinking blocks have only a signature."""


class ContextManagement(BaseModel):
    edits: Objects | None = None


class OutputConfig(BaseModel):
    effort: str | None = None
    format: dict[str, Any] | None = None


class MessagesBody(Generation):
    refusals: ClassVar[Mapping[str, Refusal]] = {
        **OF_SINGLE_REPLIES,
        "compaction": COMPACTION,
        "container": Refusal("this server runs no tools itself"),
        "mcp_servers": Refusal("connect to them in the client, and send their tools"),
        "thread.previous_message_id": Refusal(STATELESS),
    }

    messages: Annotated[list[Message], Field(fail_fast=True)]
    system: TextOrObjects | None = None
    stop_sequences: Annotated[list[str], Field(fail_fast=True)] | None = None
    tools: Objects | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: dict[str, Any] | None = None
    """The older place of `output_config.format`."""
    context_management: ContextManagement | None = None
    chat_template_kwargs: dict[str, Any] | None = None


def translate(body: MessagesBody, default_variables: Mapping[str, Any]) -> ChatBody:
    for edit in (body.context_management and body.context_management.edits) or ():
        # Claude Code always sends this one. How much earlier thinking is shown is the template's choice.
        if not str(edit.get("type")).startswith("clear_thinking"):
            raise refuse("An edit", edit, "context_management", "Shorten the conversation in the client")
    system = _read_text(body.system or "", is_system=True)
    messages: Messages = [{"role": "system", "content": system}] if system else []
    messages += [each for message in _drop_cleared(body.messages) for each in _read_message(message)]
    # Here thinking is off unless it is asked for, by the client or by the server's operator.
    thinks = body.thinking.type != "disabled" if body.thinking else default_variables.get("enable_thinking")
    output, choice = body.output_config or OutputConfig(), body.tool_choice
    form = as_format(output.format, "output_config.format")
    # The reply goes on from a last message of its own, unless there is nothing in that.
    is_begun = bool(messages) and messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls")
    if is_begun and not messages[-1]["content"]:
        is_begun, messages = False, messages[:-1]
    return as_chat_body(
        body,
        messages=join_first_system(messages),
        continue_final_message=is_begun,
        stop=body.stop_sequences,
        tools=list(map(_read_tool, body.tools or ())),
        tool_choice=choice and _read_choice(choice),
        parallel_tool_calls=not (choice and choice.disable_parallel_tool_use),
        response_format=form or as_format(body.output_format, "output_format"),
        # "high" is this API's default, which Claude Code spells out and some templates refuse.
        reasoning_effort=output.effort if thinks and output.effort != "high" else None,
        chat_template_kwargs={"enable_thinking": bool(thinks), **(body.chat_template_kwargs or {})},
    )


def _drop_cleared(messages: list[Message]) -> list[Message]:
    last_user = max((at for at, each in enumerate(messages) if each.role == "user"), default=0)
    earlier = (each for each in messages[:last_user] if each.clear_at != "next_user_message")
    return [*earlier, *messages[last_user:]]


def _read_message(message: Message) -> Iterator[dict[str, Any]]:
    """Results of tools are messages of their own, and come before the rest."""
    others: list[object] = []
    thoughts, calls, has_results = [], [], False
    for block in [message.content] if isinstance(message.content, str) else message.content:
        match message.role, block:
            case "user", {"type": "tool_result", "tool_use_id": str(id_), **rest}:
                result, has_results = _read_text(rest.get("content") or "", is_result=True), True
                if rest.get("is_error") or rest.get("status") == "failed":
                    result = f"Error: {result}"
                yield {"role": "tool", "tool_call_id": id_, "content": result}
            case "assistant", {"type": "tool_use", "id": str(id_), "name": str(name), "input": arguments}:
                calls.append(as_call(id_, name, arguments))
            case "assistant", {"type": "thinking", "thinking": str(thought), **rest}:
                thoughts.append(thought or read_signature(rest.get("signature")))
            case "assistant", {"type": "redacted_thinking"}:
                pass
            case _:
                others.append(block)
    if others or not has_results:
        own = {"reasoning": "\n".join(thoughts)} if any(thoughts) else {}
        yield {"role": message.role, "content": _read_text(others), "tool_calls": calls, **own}


def _read_text(content: object, is_system: bool = False, is_result: bool = False) -> str:
    texts = []
    for block in content if isinstance(content, list) else [content]:
        match block:
            case str(text) | {"type": "text", "text": str(text)}:
                texts.append(_BILLING_LINE.sub("", text) if is_system else text)
            case {"type": "tool_reference", "tool_name": str(name)}:
                texts.append(f"The tool {name} can now be called.")
            case (
                {"type": "search_result", "content": inner, **rest}
                | {"type": "document", "source": {"type": "text", "data": inner}, **rest}
                | {"type": "document", "source": {"type": "content", "content": inner}, **rest}
            ):
                headings = map(rest.get, ("title", "source", "context"))
                texts += [heading for heading in headings if isinstance(heading, str)]
                texts.append(_read_text(inner, is_result=is_result))
            case {"type": "image" | "document" as kind} if is_result:
                texts.append(LEFT_OUT.format(kind=kind))
            case _:
                raise refuse("A block", block, "messages", "This engine takes text only")
    return "\n".join(filter(None, texts))


def _read_tool(tool: dict[str, Any]) -> dict[str, Any]:
    if tool.get("type") not in (None, "custom") or "name" not in tool:
        raise refuse("A tool", tool, "tools", "This server runs none itself: give each a name and a schema")
    description = tool.get("description")
    if examples := tool.get("input_examples"):
        listed = json.dumps(examples, ensure_ascii=False)
        description = f"{description or ''}\n\nExamples of its input: {listed}".lstrip()
    about = description, tool.get("input_schema"), tool.get("strict")
    return as_function(tool["name"], *about, schema_key="input_schema")


def _read_choice(choice: ToolChoice) -> object:
    if choice.type != "tool":
        return "required" if choice.type == "any" else choice.type
    if choice.name is None:
        raise ApiError("A tool_choice of type 'tool' needs the tool's name.", param="tool_choice")
    return {"type": "function", "function": {"name": choice.name}}
