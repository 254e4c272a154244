"""One conversation on each API, held as its official client's manual has it, streaming helpers included."""

import json
from dataclasses import dataclass

from tests.structured.schemas import closed

SCHEMA = closed(
    city={"type": "string", "maxLength": 12}, days={"type": "integer", "minimum": 1, "maximum": 9}
)
TOOLS = {"weather": SCHEMA, "clock": closed()}


@dataclass
class Said:
    reasoning: str
    text: str
    calls: list[tuple[str, dict]]
    is_cut_off: bool
    num_prompt_tokens: int
    num_cached_tokens: int


class Talk:
    def __init__(self, server, stream, tools=TOOLS):
        self.server, self.stream, self.tools = server, stream, tools
        self.history, self.call_ids = [], []

    def say(self, text, role="user"):
        self.history.append({"role": role, "content": text})
        return self


class ChatTalk(Talk):
    def ask(self, choice=None, schema=None, max_tokens=500, is_parallel=None, **extra):
        functions = [{"name": name, "parameters": own, "strict": True} for name, own in self.tools.items()]
        named = {"type": "function", "function": {"name": choice}}
        arguments = _given(
            model="m",
            messages=self.history,
            tools=[{"type": "function", "function": function} for function in functions] or None,
            tool_choice=named if choice in self.tools else choice,
            parallel_tool_calls=is_parallel,
            response_format=schema
            and {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
            max_completion_tokens=max_tokens,
            reasoning_effort="low",
            extra_body=extra,
        )
        completions = self.server.client.chat.completions
        if self.stream:
            with completions.stream(**arguments, stream_options={"include_usage": True}) as stream:
                self.raw = stream.get_final_completion()
        else:
            self.raw = completions.create(**arguments)
        (choice,), usage = self.raw.choices, self.raw.usage
        message, calls = choice.message, choice.message.tool_calls or []
        assert choice.finish_reason in ("length", "tool_calls" if calls else "stop")
        assert (message.content is None) == bool(calls and not message.content)
        self.history.append(message)
        self.call_ids = [call.id for call in calls]
        return Said(
            getattr(message, "reasoning", ""),
            message.content or "",
            [(call.function.name, json.loads(call.function.arguments)) for call in calls],
            choice.finish_reason == "length",
            usage.prompt_tokens,
            usage.prompt_tokens_details.cached_tokens,
        )

    def answer_calls(self, *results):
        for call_id, result in zip(self.call_ids, results, strict=True):
            self.history.append({"role": "tool", "tool_call_id": call_id, "content": result})
        return self


class ResponsesTalk(Talk):
    def ask(self, choice=None, schema=None, max_tokens=500, is_parallel=None, **extra):
        arguments = _given(
            model="m",
            input=self.history,
            tools=[
                {"type": "function", "name": name, "parameters": own, "strict": True}
                for name, own in self.tools.items()
            ],
            tool_choice={"type": "function", "name": choice} if choice in self.tools else choice,
            parallel_tool_calls=is_parallel,
            text=schema and {"format": {"type": "json_schema", "name": "a", "schema": schema}},
            max_output_tokens=max_tokens,
            reasoning={"effort": "low"},
            store=False,
            extra_body=extra,
        )
        if self.stream:
            with self.server.client.responses.stream(**arguments) as stream:
                *_, last = stream
                self.raw = stream.get_final_response() if last.type == "response.completed" else last.response
        else:
            self.raw = self.server.client.responses.create(**arguments)
        output, usage = self.raw.output, self.raw.usage
        calls = [item for item in output if item.type == "function_call"]
        self.history += output
        self.call_ids = [call.call_id for call in calls]
        return Said(
            "".join(part.text for item in output if item.type == "reasoning" for part in item.content),
            self.raw.output_text,
            [(call.name, json.loads(call.arguments)) for call in calls],
            self.raw.status == "incomplete",
            usage.input_tokens,
            usage.input_tokens_details.cached_tokens,
        )

    def answer_calls(self, *results):
        for call_id, result in zip(self.call_ids, results, strict=True):
            self.history.append({"type": "function_call_output", "call_id": call_id, "output": result})
        return self


class MessagesTalk(Talk):
    def ask(self, choice=None, schema=None, max_tokens=500, is_parallel=None, **extra):
        chosen = {"type": "tool", "name": choice} if choice in self.tools else {"type": choice or "auto"}
        chosen = {"type": "any"} if choice == "required" else chosen
        arguments = _given(
            model="m",
            messages=self.history,
            tools=[{"name": name, "input_schema": own, "strict": True} for name, own in self.tools.items()],
            tool_choice=chosen | ({"disable_parallel_tool_use": True} if is_parallel is False else {}),
            output_config=schema and {"format": {"type": "json_schema", "schema": schema}},
            max_tokens=max_tokens,
            thinking={"type": "adaptive"},
            extra_body=extra,
        )
        if self.stream:
            with self.server.anthropic.messages.stream(**arguments) as stream:
                self.raw = stream.get_final_message()
        else:
            self.raw = self.server.anthropic.messages.create(**arguments)
        blocks, usage = self.raw.content, self.raw.usage
        calls = [block for block in blocks if block.type == "tool_use"]
        assert self.raw.stop_reason in ("max_tokens", "tool_use" if calls else "end_turn")
        self.history.append({"role": "assistant", "content": blocks})
        self.call_ids = [call.id for call in calls]
        return Said(
            "".join(block.thinking for block in blocks if block.type == "thinking"),
            "".join(block.text for block in blocks if block.type == "text"),
            [(call.name, call.input) for call in calls],
            self.raw.stop_reason == "max_tokens",
            usage.input_tokens + usage.cache_read_input_tokens,
            usage.cache_read_input_tokens,
        )

    def answer_calls(self, *results):
        pairs = zip(self.call_ids, results, strict=True)
        return self.say([{"type": "tool_result", "tool_use_id": id_, "content": text} for id_, text in pairs])


def _given(**arguments):
    return {name: value for name, value in arguments.items() if value is not None}


TALKS = {"chat": ChatTalk, "responses": ResponsesTalk, "messages": MessagesTalk}
