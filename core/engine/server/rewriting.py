"""Ways to say the same conversation to a template that takes less. All take normalized messages.

Each leaves a conversation's beginning alone as it grows, or its next turn would miss the prefix cache.
"""

import json
from collections import defaultdict, deque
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


def fold_user_into_results(messages: Messages) -> Messages:
    """What the user says straight after a result becomes the end of that result."""
    groups: list[Messages] = []
    for message in messages:
        if message["role"] == "user" and groups and groups[-1][0]["role"] == "tool":
            groups[-1].append(message)
        else:
            groups.append([message])
    return list(map(_join, groups))


def drop_empty_replies(messages: Messages) -> Messages:
    """A last one stays, or it would be the user's message that is continued."""
    kept = (m for m in messages[:-1] if m["role"] != "assistant" or m["content"] or "tool_calls" in m)
    return [*kept, *messages[-1:]]


def open_with_user(messages: Messages) -> Messages:
    at = next((at for at, message in enumerate(messages) if message["role"] not in SYSTEM_ROLES), None)
    if at is None or messages[at]["role"] != "assistant":
        return messages
    return [*messages[:at], {"role": "user", "content": ""}, *messages[at:]]


def text_before_calls_as_thinking(messages: Messages) -> Messages:
    def move(message: dict[str, Any]) -> dict[str, Any]:
        thought = f"{message.get('reasoning_content') or ''}\n{message['content']}".lstrip()
        return message | {"content": "", "reasoning": thought, "reasoning_content": thought}

    return [move(each) if each["content"] and "tool_calls" in each else each for each in messages]


def separate_calls(messages: Messages) -> Messages:
    """Each call in a message of its own, with its result after it."""
    groups: list[Messages] = []
    for message in messages:
        if message["role"] == "tool" and groups:
            groups[-1].append(message)
        else:
            groups.append([message])
    return [each for message, *results in groups for each in _pair_calls(message, results)]


def _pair_calls(message: dict[str, Any], results: Messages) -> Messages:
    """Calls that share an id take its results in turn. Results of no call come last."""
    waiting: defaultdict[str, deque[dict[str, Any]]] = defaultdict(deque)
    for result in results:
        waiting[result["tool_call_id"]].append(result)
    paired: Messages = []
    for call in message.get("tool_calls", ()):
        paired.append(({"role": "assistant", "content": ""} if paired else message) | {"tool_calls": [call]})
        if own := waiting[call["id"]]:
            paired.append(own.popleft())
    return [*(paired or [message]), *(result for left in waiting.values() for result in left)]


def type_lists_as_any_of(tool: dict[str, Any]) -> dict[str, Any]:
    function = tool["function"]
    return tool | {"function": function | {"parameters": _with_any_of(function["parameters"])}}


def _with_any_of(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    schema = dict(schema)
    if isinstance(properties := schema.get("properties"), dict):
        schema["properties"] = {key: _with_any_of(each) for key, each in properties.items()}
    if "additionalProperties" in schema:
        schema["additionalProperties"] = _with_any_of(schema["additionalProperties"])
    if isinstance(schema.get("type"), list):
        schema.setdefault("anyOf", [{"type": each} for each in schema.pop("type")])
    return schema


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
