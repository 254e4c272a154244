"""Conversations that real templates would refuse or garble."""

import re

import pytest

from engine.api.text import chat
from engine.parsers.registry import TOOL_PARSERS
from engine.server.bodies import FunctionTool
from engine.server.dialect import Dialect
from engine.server.options import ServerOptions
from tests.parsers.forms import make_tokenizer
from tests.parsers.test_templates import read_template

MINISTRAL, SMALL = "mistralai-Ministral-3-14B-Reasoning-2512", "Mistral-Small-3.2-24B-Instruct-2506"
LLAMA, GEMMA = "meta-llama-Llama-3.1-8B-Instruct", "google-gemma-4-31B-it"
HERMES = "NousResearch-Hermes-3-Llama-3.1-8B-tool_use"


def said(role, text, **others):
    return {"role": role, "content": text, **others}


def called(*pairs, text=""):
    calls = [{"id": id_, "function": {"name": "f", "arguments": {"a": value}}} for id_, value in pairs]
    return said("assistant", text, tool_calls=calls)


def result(id_, text):
    return said("tool", text, tool_call_id=id_)


def render(name, messages, parameters=None):
    tokenizer = make_tokenizer(read_template(name))
    tool = FunctionTool(function={"name": "f", "parameters": parameters}).for_template()
    messages, tools = Dialect(tokenizer, TOOL_PARSERS, ServerOptions(api_key=[])).adapt(messages, [tool])
    return chat.render(tokenizer, messages, tools=tools)


ASKED = said("user", "Z0")
REMINDED = [ASKED, called(("a", "Z1")), result("a", "Z2"), said("user", "Z3"), said("user", "Z4")]
GREETED = [said("system", "Z0"), said("assistant", "Z1"), said("user", "Z2")]
CUT_OFF = said("assistant", "", reasoning="hm")
CASES = {
    "a user after a result": (SMALL, [*REMINDED, said("assistant", "Z5"), said("user", "Z6")]),
    "an empty reply": (MINISTRAL, [ASKED, CUT_OFF, said("user", "Z1")]),
    "an empty reply to a result": (MINISTRAL, [*REMINDED[:3], CUT_OFF, said("user", "Z3")]),
    "the assistant first": (MINISTRAL, GREETED),
    "the assistant first, with no system": (SMALL, GREETED[1:]),
    "text before a call": (GEMMA, [ASKED, called(("a", "Z2"), text="Z1"), result("a", "Z3")]),
    "a call with no result": (LLAMA, [ASKED, called(("a", "Z1"), ("b", "Z3")), result("a", "Z2")]),
    "a result of no call": (LLAMA, [ASKED, called(("a", "Z1")), result("b", "Z3"), result("a", "Z2")]),
    "calls of one id": (
        LLAMA,
        [ASKED, called(("a", "Z1"), ("a", "Z3"), ("a", "Z5")), *(result("a", f"Z{n}") for n in (2, 4, 6))],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_all_gets_into_the_prompt_in_its_order(case):
    name, messages = CASES[case]
    assert re.findall(r"Z\d", render(name, messages)) == sorted(re.findall(r"Z\d", str(messages)))


def test_a_reminder_stays_where_it_is_as_the_conversation_grows():
    grown = [*REMINDED, called(("b", "more")), result("b", "more"), said("user", "more")]
    assert render(MINISTRAL, grown).startswith(render(MINISTRAL, REMINDED))


def test_a_template_that_fails_without_tools_is_not_taken_to_refuse_all_else():
    assert "system\nZ0<|im_end|>\n<|im_start|>assistant\nZ1" in render(HERMES, GREETED)


def test_a_list_of_types_is_shown_even_if_the_template_fails_on_it():
    nullable = {"type": ["string", "null"]}
    parameters = {"properties": {"a": nullable, "b": {"type": "object", "additionalProperties": nullable}}}
    prompt = render(HERMES, [ASKED], parameters)
    assert prompt.count('{"anyOf": [{"type": "string"}, {"type": "null"}]}') == 2
    assert render(LLAMA, [ASKED], parameters).count("anyOf") == 0
