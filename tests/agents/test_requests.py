"""What agents really send, and what each API refuses."""

import json

import anthropic
import openai
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from engine.server import reply
from tests.agents.families import FAMILIES
from tests.agents.stage import CONTEXT, PATHS
from tests.agents.talks import SCHEMA

OWN, HELLO = FAMILIES["own"], [{"role": "user", "content": "Hi"}]
FUNCTION = {"name": "weather", "description": "Tells it.", "parameters": SCHEMA}
TOOLS = {
    "chat": [{"type": "function", "function": FUNCTION}],
    "responses": [{"type": "function", **FUNCTION}],
    "messages": [{"name": "weather", "description": "Tells it.", "input_schema": SCHEMA}],
}


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def test_one_conversation_makes_one_prompt_on_every_api(stage):
    arguments = {"city": "Bern", "days": 1}
    made = {"id": "c", "function": {"arguments": json.dumps(arguments), "name": "weather"}}
    chat = [
        {"role": "system", "content": "A\n\nB"},
        {"role": "user", "content": "Hi\nthere"},
        {"role": "system", "content": "Late"},
        {"role": "assistant", "content": "So", "reasoning": "hm", "tool_calls": [made]},
        {"role": "tool", "tool_call_id": "c", "content": "wet"},
        {"role": "user", "content": "More"},
    ]
    responses = [
        {"type": "message", "id": "1", "role": "developer", "content": [{"type": "input_text", "text": "B"}]},
        {"role": "user", "content": [{"type": "input_text", "text": text} for text in ("Hi", "there")]},
        {"role": "developer", "content": "Late"},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "hm"}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "So"}]},
        {"type": "function_call", "call_id": "c", "name": "weather", "arguments": json.dumps(arguments)},
        {"type": "function_call_output", "call_id": "c", "output": [{"type": "input_text", "text": "wet"}]},
        {"role": "user", "content": "More"},
    ]
    said = [
        {"type": "thinking", "thinking": "hm", "signature": ""},
        {"type": "text", "text": "So"},
        {"type": "tool_use", "id": "c", "name": "weather", "input": arguments},
    ]
    result = {
        "type": "tool_result",
        "tool_use_id": "c",
        "content": "wet",
        "cache_control": {"type": "ephemeral"},
    }
    messages = [
        {"role": "user", "content": [{"type": "text", "text": text} for text in ("Hi", "there")]},
        {"role": "system", "content": [{"type": "text", "text": "Late"}]},
        {"role": "assistant", "content": said},
        {"role": "user", "content": [result, {"type": "text", "text": "More"}]},
    ]
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1a;", "A\n\nB")]
    thinking = {"system": system, "thinking": {"type": "adaptive"}}

    stage.ask("chat", messages=chat, tools=TOOLS["chat"])
    stage.ask("responses", input=responses, instructions="A", tools=TOOLS["responses"])
    answer = stage.ask("messages", messages=messages, tools=TOOLS["messages"], **thinking)
    assert stage.prompts[-3:] == [stage.prompts[-1]] * 3
    assert stage.prompts[-1].endswith(
        f"system:A\n\nB<|end|>user:Hi\nthere\n\nLate<|end|>assistant:<think>\nhm</think>\n\nSo\n"
        f"{call('weather', **arguments)}<|end|>tool:wet<|end|>user:More<|end|>assistant:"
    )
    counted = stage.anthropic.messages.count_tokens(
        model="m", messages=messages, tools=TOOLS["messages"], **thinking
    )
    assert (
        counted.input_tokens == answer["usage"]["input_tokens"] + answer["usage"]["cache_read_input_tokens"]
    )


def test_namespaces_and_custom_tools_come_back_as_they_were_sent(stage):
    patch = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "X"},
    }
    tools = [{"type": "namespace", "name": "mcp", "description": "", "tools": TOOLS["responses"]}, patch]
    tools.append({"type": "web_search", "external_web_access": False})
    stage.dictate(OWN.thinking + "So" + call("mcp__weather", days=1) + call("patch", input="a\nb"))
    events = list(stage.client.responses.create(model="m", input="Hi", tools=tools, stream=True))
    for event in events:
        TypeAdapter(ResponseStreamEvent).validate_python(event.to_dict())
    *_, function, custom = output = events[-1].response.output
    assert (function.namespace, function.name, function.arguments) == ("mcp", "weather", '{"days": 1}')
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", "a\nb")
    assert "lark grammar:\\nX" in stage.prompts[-1]
    assert "web_search" not in stage.prompts[-1]

    image = [{"type": "input_image", "image_url": "data:,"}]
    results = [
        {"type": "function_call_output", "call_id": function.call_id, "output": image},
        {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "done"},
    ]
    stage.ask("responses", input=[*HELLO, *(item.to_dict() for item in output), *results], tools=tools)
    for text in (
        call("mcp__weather", days=1),
        call("patch", input="a\nb"),
        "The image here has been left out",
    ):
        assert text in stage.prompts[-1]


def test_a_custom_tool_loses_nothing_of_a_call_in_another_shape(stage):
    stage.dictate(
        call("patch", patch="abc") + call("patch", input={"a": True}) + call("patch", input="é", n=1)
    )
    output = stage.ask("responses", input="Hi", tools=[{"type": "custom", "name": "patch"}])["output"]
    assert [item["input"] for item in output] == ["abc", '{"input": {"a": true}}', '{"input": "é", "n": 1}']


def test_text_is_taken_from_whatever_holds_it_and_a_tools_image_becomes_a_note(stage):
    refused = {"role": "assistant", "content": [{"type": "refusal", "refusal": "No"}]}
    image = {"role": "tool", "content": ["A", {"type": "image_url", "image_url": {"url": "data:,"}}]}
    stage.ask("chat", messages=[*HELLO, refused, image])
    assert "assistant:No<|end|>tool:A\n[The image here has been left out" in stage.prompts[-1]

    text = [{"type": "text", "text": "C"}]
    blocks = [
        {"type": "search_result", "title": "A", "source": "B", "content": text},
        {"type": "document", "title": "D", "source": {"type": "text", "data": "E"}},
        {"type": "document", "source": {"type": "content", "content": text}},
    ]
    pdf = {"type": "document", "source": {"type": "base64", "data": "AAAA"}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [*blocks, pdf]}
    stage.ask("messages", messages=[{"role": "user", "content": [result, *blocks]}])
    assert stage.prompts[-1].count("A\nB\nC\nD\nE\nC") == 2
    assert "The document here has been left out" in stage.prompts[-1]


def test_truncation_cuts_only_what_does_not_fit_and_leaves_room_to_answer(stage):
    def ask(length, **fields):
        stage.dictate(f"{OWN.thinking}Hello")
        answer = stage.ask("responses", input="z" * length, truncation="auto", **fields)
        assert [item["content"][0]["text"] for item in answer["output"]] == ["hm\n", "Hello"]
        return answer["usage"]["input_tokens"]

    assert ask(CONTEXT // 2 + 9, max_output_tokens=CONTEXT) > CONTEXT // 2 + 9
    assert ask(CONTEXT, max_output_tokens=CONTEXT) == CONTEXT // 2
    assert ask(CONTEXT) == CONTEXT * 3 // 4


def test_allowed_tools_are_the_only_ones_called_though_all_are_shown(stage):
    tools = [*TOOLS["responses"], {"type": "function", "name": "clock"}]
    tools.append({"type": "web_search"})
    allowed = {"type": "allowed_tools", "tools": tools[1:]}
    for mode, kind in ("auto", "message"), ("required", "function_call"):
        stage.dictate(call("weather"))
        choice = allowed | {"mode": mode}
        answer = stage.ask(
            "responses", input="Hi", tools=tools, tool_choice=choice, parallel_tool_calls=False
        )
        assert [(item["type"], item.get("name", "clock")) for item in answer["output"]] == [(kind, "clock")]
        assert "weather" in stage.prompts[-1]


def test_messages_think_only_when_asked_go_on_from_a_prefill_and_name_their_stop(stage):
    stage.dictate(" two three four")
    begun = [*HELLO, {"role": "assistant", "content": "One"}]
    answer = stage.anthropic.messages.create(
        model="m", messages=begun, max_tokens=99, stop_sequences=["ee f"]
    )
    assert stage.prompts[-1].endswith("assistant:One")
    assert (answer.content[0].text, answer.stop_reason, answer.stop_sequence) == (
        " two thr",
        "stop_sequence",
        "ee f",
    )
    stage.ask("messages", messages=HELLO)
    stage.ask("responses", input="Hi", reasoning={"effort": "none"})
    assert all(prompt.endswith("</think>\n\n") for prompt in stage.prompts[-2:])


def test_usage_counts_the_thinking(stage):
    count = len(stage.tokenizer.encode(OWN.thinking.rstrip(), add_special_tokens=False))
    stage.dictate(f"{OWN.thinking}So")
    assert stage.ask("chat", messages=HELLO)["usage"]["completion_tokens_details"] == {
        "reasoning_tokens": count
    }
    stage.dictate(f"{OWN.thinking}So")
    assert stage.ask("responses", input="Hi")["usage"]["output_tokens_details"] == {"reasoning_tokens": count}
    stage.dictate(f"{OWN.thinking}So")
    usage = stage.ask("messages", messages=HELLO, thinking={"type": "adaptive"})["usage"]
    assert usage["output_tokens_details"] == {"thinking_tokens": count}


@pytest.mark.parametrize(
    "fields",
    [
        {"structured_outputs": {"regex": '"yes"'}},
        {"guided_choice": ['"yes"']},
        {"grammar": r'root ::= "\"yes\""'},
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "a", "schema": {"const": "yes"}},
            }
        },
        {"json_schema": {"const": "yes"}, "structured_outputs": {"disable_any_whitespace": True}},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_every_spelling_of_a_constraint_holds_in_chats_and_completions(fields, stage):
    stage.dictate("no")
    assert stage.ask("chat", messages=HELLO, **fields)["choices"][0]["message"]["content"] == '"yes"'
    stage.dictate("hm</think>\n\nno")
    answer = stage.client.completions.create(model="m", prompt="<think>", extra_body=fields)
    assert answer.choices[0].text == 'hm</think>\n\n"yes"'


@pytest.mark.parametrize(("api", "event"), [("responses", "response.in_progress"), ("messages", "ping")])
def test_a_held_call_does_not_leave_the_stream_silent(api, event, stage, monkeypatch):
    monkeypatch.setattr(reply, "KEEP_ALIVE_SECONDS", 0.002)
    stage.dictate(OWN.calls)
    body = {"input": "Hi", "messages": HELLO, "tools": TOOLS[api], "stream": True}
    assert stage.post(PATHS[api], body).text.count(f"event: {event}\n") > 2


def test_an_error_in_mid_stream_reaches_each_client(stage):
    stuck = {"structured_outputs": {"regex": "zq"}, "bad_words": ["zq"]}
    with pytest.raises(openai.APIError, match="rule out all that would fit"):
        list(stage.client.responses.create(model="m", input="Hi", stream=True, extra_body=stuck))
    with pytest.raises(anthropic.APIStatusError, match="rule out all that would fit"):
        list(
            stage.anthropic.messages.create(
                model="m", messages=HELLO, max_tokens=9, stream=True, extra_body=stuck
            )
        )


def test_a_server_without_a_folder_of_adapters_says_what_it_lacks(stage):
    for path in "/v1/load_lora_adapter", "/v1/unload_lora_adapter":
        answer = stage.post(path, {"lora_name": "a", "lora_path": "."})
        assert (answer.status, "--lora-dir" in answer.json["error"]["message"]) == (404, True)


NAMED = {"type": "function", "function": {"name": "other"}}
BAD_CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}


@pytest.mark.parametrize(
    ("api", "fields", "words"),
    [
        ("chat", {"tool_choice": "required"}, "there are no tools"),
        ("chat", {"tools": TOOLS["chat"], "tool_choice": NAMED}, "the request's tools are 'weather'"),
        ("chat", {"tools": TOOLS["chat"], "tool_choice": "any"}, 'should be "auto"'),
        ("chat", {"tools": [{"type": "function", "function": {}}]}, "tools.0.function.name: Field required"),
        ("chat", {"tools": TOOLS["chat"] * 1025}, "at most 1024"),
        ("chat", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "takes text only"),
        ("chat", {"messages": [*HELLO, BAD_CALL]}, "should be a JSON object"),
        ("chat", {"response_format": {"type": "json_schema"}}, "needs its schema"),
        ("chat", {"response_format": {"type": "json_object"}, "guided_regex": "a"}, "Send one"),
        (
            "chat",
            {"response_format": {"type": "json_object"}, "structured_outputs": {"regex": "a"}},
            "Exactly one",
        ),
        ("chat", {"web_search_options": {}}, "web_search_options is not supported"),
        ("chat", {"moderation": {"model": "a"}}, "moderation is not supported"),
        ("chat", {"modalities": ["text", "audio"]}, "text only"),
        ("chat", {"function_call": {"name": "f"}}, "tool_choice has taken its place"),
        ("chat", {"messages": [{"role": "function", "name": "f", "content": "a"}]}, "the role 'tool'"),
        ("chat", {"messages": [HELLO[0] | {"function_call": {"name": "f"}}]}, "send tool_calls"),
        ("chat", {"messages": [HELLO[0] | {"audio": {"id": "a"}}]}, "text only"),
        ("responses", {"context_management": [{"type": "compaction"}]}, "context_management is not"),
        ("responses", {"prompt_cache_options": {"prewarm": True}}, "prewarm is not supported"),
        ("responses", {"reasoning": {"mode": "pro"}}, "reasoning.mode is not supported"),
        ("messages", {"container": "a"}, "container is not supported"),
        ("messages", {"thread": {"type": "continue", "previous_message_id": "a"}}, "stores nothing"),
        ("messages", {"compaction": {"type": "summarize"}}, "compaction is not supported"),
        ("messages", {"context_management": {"edits": [{"type": "compact_20260112"}]}}, "'compact_20260112'"),
        ("responses", {"previous_response_id": "resp_1"}, "stores nothing"),
        ("responses", {"input": [{"type": "item_reference", "id": "a"}]}, "stores nothing"),
        ("responses", {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "'input_image'"),
        ("responses", {"input": [{"type": "function_call", "name": "f"}]}, "lacks a field"),
        ("responses", {"input": []}, "at least one message"),
        ("responses", {"tools": [{"type": "code_interpreter"}]}, "'code_interpreter' is not supported"),
        ("responses", {"top_logprobs": 2}, "no place for top_logprobs"),
        ("responses", {"include": ["message.output_text.logprobs"]}, "logprobs is not supported"),
        ("responses", {"input": [3]}, "input: should be a string, or a list of objects"),
        ("responses", {"text": {"format": {"type": "json_schema"}}}, "text.format should have"),
        ("responses", {"tools": [{**TOOLS["responses"][0], "strict": 3}]}, "strict of the tool 'weather'"),
        ("responses", {"n": 2}, "no place for several"),
        ("messages", {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "'image' is not"),
        ("messages", {"messages": [{"role": "tool", "content": ""}]}, "messages.0.role"),
        ("messages", {"tools": [{"type": "web_search_20250305", "name": "s"}]}, "'web_search_20250305'"),
        ("messages", {"tool_choice": {"type": "tool"}}, "needs the tool's name"),
        ("messages", {"messages": [{"role": "user", "content": [3]}]}, "0.content: should be a string, or"),
        ("messages", {"tools": [{"name": "f", "input_schema": 3}]}, "input_schema of the tool 'f': should"),
        ("messages", {"output_config": {"format": {"schema": {}}}}, "output_config.format should have"),
        ("messages", {"mcp_servers": [{"type": "url", "name": "a"}]}, "mcp_servers is not supported"),
        ("messages", {"temperature": -1}, "temperature: should be"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_refusals_name_their_cause_before_any_event(api, fields, words, stage):
    usual = {"input": "Hi"} if api == "responses" else {"messages": HELLO}
    answer = stage.post(PATHS[api], usual | {"stream": True} | fields)
    assert answer.status == 400
    assert words in answer.json["error"]["message"]
