"""What models write beside their template's exact form, and what is turned down."""

import json
import re

import pytest

from engine.plugin.parsers import Tool, ToolCall
from tests.parsers.forms import make_parser, read

TOOLS = [Tool("f", {"type": "object", "properties": {"a": {"type": ["number", "array"]}}})]
DEEP = "[" * 200 + "]" * 200


def xml(value):
    return f"<tool_call>\n<function=f>\n<parameter=a>\n{value}\n</parameter>\n</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        ("hermes", '<tool_call>{"name": "f"}</tool_call>', [{}]),
        ("hermes", '<tool_call>{"arguments": "{\\"a\\": 1}", "name": "f"}', [{"a": 1}]),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": "x\n\ty"}}', [{"a": "x\n\ty"}]),
        ("llama", ' {"type": "function", "name": "f", "parameters": {"a": 1}}', [{"a": 1}]),
        ("llama", '<|python_tag|> {"name": "f"}; {"name": "f"}\n{"name": "f"};', [{}, {}, {}]),
        ("mistral-list", '[TOOL_CALLS] [{"name": "f", "id": "x"}, {"name": "f"}]', [{}, {}]),
        ("mistral-list", '[TOOL_CALLS]f[CALL_ID]abc[ARGS]{"a": "[ARGS]"}', [{"a": "[ARGS]"}]),
        ("mistral-args", '[TOOL_CALLS][{"name": "f", "arguments": {"a": "[ARGS]"}}]', [{"a": "[ARGS]"}]),
        ("xml", "<function=f><parameter=a>1</parameter></function>\n<function=f></function>", [{"a": 1}, {}]),
        ("xml", "<function=f>\n<parameter=a>\n1</parameter>\n</function>\n</tool_call>", [{"a": 1}]),
        ("xml", "<tool_call><function=f><parameter=b>\n</parameter></function>", [{"b": ""}]),
        (
            "gemma",
            '<|tool_call>call:f{ <|"|>a:<|"|> : [1, null], "b": "\\n" }',
            [{"a:": [1, None], "b": "\n"}],
        ),
        ("gemma", "<|tool_call>call:f<tool_call|>", [{}]),
    ],
)
def test_unambiguous_slips_are_read(name, text, arguments):
    assert read(make_parser(name), TOOLS, text) == [ToolCall("f", each) for each in arguments]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": null}</tool_call>'),
        ("hermes", '<tool_call>{"name": ["f"]}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "a": 1}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f"} and</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"\\ud800": 1}}</tool_call>'),
        ("llama", '{"answer": 42}'),
        ("llama", '{"name": "f"}'),
        ("llama", 'Write {"name": "f", "parameters": {}}'),
        ("llama", '<|python_tag|>brave_search.call(query="x")'),
        ("mistral-list", "[TOOL_CALLS][]"),
        ("mistral-list", "[TOOL_CALLS][1]"),
        ("xml", "<tool_call><function=f>stray<parameter=a>1</parameter></function></tool_call>"),
        ("xml", "<tool_call><function=f><parameter=a>1</function></tool_call>"),
        ("gemma", "<|tool_call>call:f{a:word}<tool_call|>"),
        ("gemma", "<|tool_call>call:f{a:1 b:2}<tool_call|>"),
        ("gemma", "<|tool_call>call:f{a:1}}<tool_call|>"),
    ],
)
def test_malformed_calls_are_text(name, text, caplog):
    assert read(make_parser(name), TOOLS, text) == [text]
    assert not caplog.records


@pytest.mark.parametrize(
    "value", ["NaN", "-Infinity", "1e999", '["\\udc00"]', DEEP], ids=lambda value: value[:9]
)
def test_values_that_no_client_could_read_are_malformed(value):
    texts = {
        "hermes": f'<tool_call>{{"name": "f", "arguments": {{"a": {value}}}}}</tool_call>',
        "llama": f'{{"name": "f", "parameters": {{"a": {value}}}}}',
        "mistral-args": f'[TOOL_CALLS]f[ARGS]{{"a": {value}}}',
        "xml": xml(value),
        "gemma": f"<|tool_call>call:f{{a:{value}}}<tool_call|>",
    }
    for name, text in texts.items():
        with pytest.raises(ValueError):
            make_parser(name).parse(text, {"f": TOOLS[0]})


@pytest.mark.parametrize(("name", "head"), [("hermes", "<tool_call>"), ("gemma", "<|tool_call>call:f{a:")])
def test_endless_nesting_does_not_overflow_the_stack(name, head):
    with pytest.raises(ValueError, match="nested"):
        make_parser(name).parse(head + "[" * 100_000, {})


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, '  "a"\n\n', '  "a"\n\n'),
        ({"type": "string"}, "<a>\n</parameter>\n</a>", "<a>\n</parameter>\n</a>"),
        ({"type": "integer"}, " 12 ", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "boolean"}, "False", False),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"type": ["string", "number"]}, "NaN", "NaN"),
        ({"type": "string", "nullable": True}, "null", None),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"const": True}, "true", True),
        ({"oneOf": [{"$ref": "#/$defs/a~1b"}, {"type": "null"}]}, "[1]", [1]),
        ({"allOf": [{"$ref": "#/$defs/a~1b"}]}, "[1]", [1]),
        ({}, '{"b": 1}', {"b": 1}),
        ({}, '"quoted"', '"quoted"'),
        ({"$ref": "#/nowhere"}, "1", "1"),
        ({"$ref": "#/properties/a"}, "1", "1"),
        ({"type": [{}]}, "1", "1"),
    ],
)
def test_xml_values_are_typed_by_the_schema(schema, text, value):
    tool = Tool("f", {"properties": {"a": schema}, "$defs": {"a/b": {"type": "array"}}})
    [call] = read(make_parser("xml"), [tool], xml(text))
    assert json.dumps(call.arguments) == json.dumps({"a": value})


def test_mistral_ids_are_nine_alphanumerics_that_stay_apart():
    spell = make_parser("mistral-list").spell_id
    spelled = [spell(call_id) for call_id in ("", "call_1", "call_2", "é" * 9, "abcdefghi\n", "\ud800")]
    assert all(re.fullmatch("[a-zA-Z0-9]{9}", call_id) and spell(call_id) == call_id for call_id in spelled)
    assert len({*spelled, spell("call_1")}) == len(spelled)
