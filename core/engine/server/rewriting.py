"""Ways to say the same conversation to a template that takes less. All take normalized messages.

Each leaves a conversation's beginning alone as it grows, or its next turn would miss the prefix cache.
"""

import json
from collections.abc import Callable
from itertools import groupby, takewhile
from typing import Any, TypeAlias

Messages: TypeAlias = list[dict[str, Any]]
SYSTEM_ROLES = "system", "developer"
_TOOL_INSTRUCTIONS = """You can call these tools, each given with the JSON schema of its arguments:
{tools}

To call one, write the following, and end your turn. Its result will come between <tool_response> tags.
<tool_call>
{{"name": "the tool's name", "arguments": {{"an argument": "its value"}}}}
</tool_call>"""


def link_results(messages: Messages, spell_id: Callable[[str], str]) -> Messages:
    """Ids in the template's form, and on each result the name of its tool, which some templates print."""
    linked: Messages = []
    names: dict[str, str] = {}
    for message in map(dict, messages):
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [call | {"id": spell_id(str(call.get("id")))} for call in calls]
            names |= {call["id"]: call["function"]["name"] for call in message["tool_calls"]}
        if message["role"] == "tool":
            message["tool_call_id"] = call_id = spell_id(str(message.get("tool_call_id")))
            if call_id in names and not message.get("name"):
                message["name"] = names[call_id]
        linked.append(message)
    return linked


def join_first_system(messages: Messages) -> Messages:
    first = list(takewhile(lambda message: message["role"] in SYSTEM_ROLES, messages))
    return [_join(first), *messages[len(first) :]] if first else messages


def fold_late_system(messages: Messages) -> Messages:
    """Into the message before, unless that is the model's: one from the user would end a loop of calls."""
    groups: list[Messages] = []
    for message in join_first_system(messages):
        if message["role"] not in SYSTEM_ROLES or not groups:
            groups.append([message])
        elif groups[-1][0]["role"] == "assistant":
            groups.append([message | {"role": "user"}])
        else:
            groups[-1].append(message)
    return list(map(_join, groups))


def system_as_user(messages: Messages) -> Messages:
    return [each | {"role": "user"} if each["role"] in SYSTEM_ROLES else each for each in messages]


def join_repeated_roles(messages: Messages) -> Messages:
    def kind_of(message: dict[str, Any]) -> object:
        return id(message) if message["role"] == "tool" or "tool_calls" in message else message["role"]

    return [_join(list(run)) for _, run in groupby(messages, kind_of)]


def separate_calls(messages: Messages) -> Messages:
    """Each call in a message of its own, with its result after it."""
    separated: Messages = []
    waiting: dict[str, dict[str, Any]] = {}
    for message in messages:
        if call := waiting.pop(message.get("tool_call_id", ""), None) if message["role"] == "tool" else None:
            separated.append({"role": "assistant", "content": "", "tool_calls": [call]})
        elif message["role"] != "tool":
            first, *others = message.get("tool_calls") or [None]
            waiting = {call["id"]: call for call in others}
            message = message | {"tool_calls": [first]} if others else message
        separated.append(message)
    return separated


def write_tools_as_text(messages: Messages, tools: list[dict[str, Any]]) -> Messages:
    """In Hermes' form, which most models have met somewhere."""
    written: Messages = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            texts = (f"<tool_response>\n{result['content']}\n</tool_response>" for result in run)
            written.append({"role": "user", "content": "\n".join(texts)})
        else:
            written += map(_with_calls_as_text, run)
    if not tools:
        return written
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    return join_first_system(
        [{"role": "system", "content": _TOOL_INSTRUCTIONS.format(tools=listed)}, *written]
    )


def _with_calls_as_text(message: dict[str, Any]) -> dict[str, Any]:
    message = dict(message)
    functions = (call["function"] for call in message.pop("tool_calls", ()))
    calls = ({"name": function["name"], "arguments": function["arguments"]} for function in functions)
    texts = (f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>" for call in calls)
    return message | {"content": "\n".join(filter(None, [message["content"], *texts]))}


def _join(messages: Messages) -> dict[str, Any]:
    return messages[0] | {"content": "\n\n".join(message["content"] for message in messages)}
