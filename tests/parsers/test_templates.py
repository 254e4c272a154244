"""The parsers against the chat templates that real models ship."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from engine.parsers.registry import TOOL_PARSERS
from engine.plugin.parsers import Tool, ToolCall
from tests.parsers.forms import FORMS, allows, make_parser, make_tokenizer, read
from tests.support import llama_cpp

TEMPLATES = {
    "Bielik-11B-v3.0-Instruct": "hermes",
    "MiMo-VL": "hermes",
    "NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use": "hermes",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "hermes",
    "Qwen-QwQ-32B": "hermes",
    "Qwen-Qwen2.5-7B-Instruct": "hermes",
    "Qwen-Qwen3-0.6B": "hermes",
    "Reka-Edge": "hermes",
    "ibm-granite-granite-4.0": "hermes",
    "ibm-granite-granite-4.1": "hermes",
    "LFM3": "xml",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": "xml",
    "Qwen3-Coder": "xml",
    "Qwen3.5-4B": "xml",
    "StepFun3.5-Flash": "xml",
    "meta-llama-Llama-3.1-8B-Instruct": "llama",
    "meta-llama-Llama-3.2-3B-Instruct": "llama",
    "meta-llama-Llama-3.3-70B-Instruct": "llama",
    "mistralai-Mistral-Nemo-Instruct-2407": "mistral-list",
    "Mistral-Small-3.2-24B-Instruct-2506": "mistral-args",
    "mistralai-Ministral-3-14B-Reasoning-2512": "mistral-args",
    "unsloth-mistral-Devstral-Small-2507": "mistral-args",
    "google-gemma-4-31B-it": "gemma",
}
ROUND_TRIPS = [
    name for name in TEMPLATES if any(map(name.__contains__, ["Qwen", "meta", "stral", "gemma", "Hermes-3"]))
]
END_OF_TURN = ("<|im_end|>", "<|eot_id|>", "</s>", "<|tool_response>", "<turn|>")

PROPERTIES = {
    "code": {"type": "string"},
    "digits": {"type": "string"},
    "empty": {"type": "string"},
    "Force": {"type": "boolean"},
    "limit": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
    "mode": {"type": "string", "enum": ['"a"\\', "true"]},
    "ratio": {"type": "number"},
    "tree": {"$ref": "#/$defs/tree"},
}
TREE = {
    "type": "object",
    "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}}, "label": {"type": "string"}},
}
TOOLS = [
    Tool("files.write-2", {"type": "object", "properties": PROPERTIES, "$defs": {"tree": TREE}}),
    Tool("now", {"type": "object", "properties": {}}),
]
AWKWARD = ToolCall(
    "files.write-2",
    {
        "code": '\n  if a < b:\n\tprint("é😀\\n}", {k:1})  # </tool_call> <tool_call|> </parameter>\n\n',
        "digits": "007",
        "empty": "",
        "Force": True,
        "limit": None,
        "mode": '"a"\\',
        "ratio": -1.5e-07,
        "tree": {"kids": [{"kids": [], "label": "a,b:c"}, {}], "label": "12"},
    },
)


def read_template(name):
    return llama_cpp.source(f"models/templates/{name}.jinja").read_text()


def render_reply(template, calls):
    tool_calls = [
        {
            "id": f"abcDEF12{at}",
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }
        for at, call in enumerate(calls)
    ]
    messages = [
        {"role": "user", "content": "Go."},
        {"role": "assistant", "content": "", "tool_calls": tool_calls},
    ]
    described = {"name": "now", "description": "The time.", "parameters": TOOLS[1].parameters}
    tools = [{"type": "function", "function": described}]
    chat = make_tokenizer(template).apply_chat_template(messages, tools=tools, tokenize=False)
    turn = chat[chat.rindex("Go.") :]
    openers = ["<tool_call>", "<|tool_call>", "[TOOL_CALLS]", f'{{"name": "{calls[0].name}"']
    reply = turn[min(turn.index(opener) for opener in openers if opener in turn) :]
    return reply[: min(reply.index(end) for end in END_OF_TURN if end in reply)]


def test_each_template_gets_its_own_parser_and_other_forms_none():
    for path in llama_cpp.source("models/templates").glob("*.jinja"):
        tokenizer = SimpleNamespace(chat_template=path.read_text())
        expected = [type(make_parser(TEMPLATES[path.stem]))] if path.stem in TEMPLATES else []
        assert [parser for parser in TOOL_PARSERS if parser.suits(tokenizer)] == expected, path.stem


def test_a_parser_that_serves_several_families_is_logged_by_its_form():
    assert make_parser("xml").names[0] == "qwen3_xml"


def test_a_template_for_tools_is_found_among_several():
    templates = {"default": "plain", "tool_use": FORMS["hermes"].call}
    assert type(make_parser("hermes")).suits(SimpleNamespace(chat_template=templates))
    assert not any(parser.suits(SimpleNamespace(chat_template=None)) for parser in TOOL_PARSERS)


@pytest.mark.parametrize("name", ROUND_TRIPS)
def test_what_a_template_writes_is_read_back_and_allowed(name):
    form, template = TEMPLATES[name], read_template(name)
    calls = [AWKWARD] if form == "llama" else [AWKWARD, ToolCall("now", {})]
    reply, parser = render_reply(template, calls), make_parser(form, template=template)
    assert read(parser, TOOLS, reply) == read(parser, TOOLS, *reply) == calls
    assert allows(parser, TOOLS, reply)
    assert allows(parser, TOOLS, reply, is_parallel=False) == (len(calls) == 1)


def test_llama_may_make_several_calls():
    two = '{"name": "now", "parameters": {}}; {"name": "now", "parameters": {}}'
    assert allows(make_parser("llama"), TOOLS, two)


def test_the_registry_is_light_to_import():
    code = (
        "import sys, engine.parsers.registry; print({'torch', 'transformers', 'llguidance'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
