"""Forms that only a tokenizer's `response_template` describes."""

import functools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.errors import OptionError
from engine.parsers.response_template import ResponseTemplateParser
from engine.plugin.parsers import Tool, ToolCall
from tests.parsers.forms import PARSERS, Form, read
from tests.parsers.test_reader import CALL, TOOLS, assert_cuts_do_not_matter, fragments_of
from tests.support.tokenizers import byte_level_tokenizer

NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
FIELDS = {
    "json": {
        "open": ["<call>", "<|call|>"],
        "close": "</call>",
        "content": "json",
        "transform": {"type": "function", "function": "{content}"},
    },
    "tags": {
        "open_pattern": r"\s*<\|call\|>\s*(?P<name>\w+)\n",
        "close_pattern": r"<done>\s*</call>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<arg (?P<key>\w+)>(?P<value>.*?)</arg>"},
        "transform": NAMED,
    },
    "unclosed": {"open_pattern": r"<\|call\|>(?P<name>\w+)=", "content": "json", "transform": NAMED},
}
MARKERS = ("<|call|>", "</call>")
FORMS = {
    "json": Form(
        "response_template", MARKERS, '<call>{"name": "NAME", "arguments": {"text": "TEXT"}}</call>'
    ),
    "tags": Form("response_template", MARKERS, "<|call|>NAME\n<arg text>TEXT</arg><done></call>"),
    "unclosed": Form("response_template", MARKERS, '<|call|>NAME={"text": "TEXT"}'),
}

every_form = pytest.mark.parametrize("name", FORMS)


def make_tokenizer(**fields):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(["<|call|>", "<done>", "<|other|>"], special_tokens=True)
    tokenizer.response_template = {"start_anchor": "assistant:", "fields": {"content": {}, **fields}}
    return tokenizer


@functools.cache
def make_parser(name):
    return PARSERS[FORMS[name].parser_name](make_tokenizer(tool_calls=FIELDS[name] | {"repeats": True}))


@every_form
def test_calls_are_read_even_with_markers_in_their_values(name):
    form, text = FORMS[name], "a </call> b <|call|>"
    reply = f"So {form.write(text=text)}\n{form.write()}"
    assert read(make_parser(name), TOOLS, reply) == ["So", ToolCall("f", {"text": text}), CALL]


@every_form
def test_a_cut_off_call_is_text(name, caplog):
    call = FORMS[name].write().removesuffix("</call>")
    for end in range(1, len(call)):
        assert read(make_parser(name), TOOLS, call[:end]) == [call[:end]]
    assert not caplog.records


@every_form
@settings(max_examples=30)
@given(data=st.data())
def test_cuts_do_not_matter(name, data):
    assert_cuts_do_not_matter(make_parser(name), data, fragments_of(FORMS[name]))


def test_values_are_typed_by_the_schema():
    tool = Tool("f", {"properties": {"text": {"type": "integer"}}})
    assert read(make_parser("tags"), [tool], FORMS["tags"].write(text="7")) == [ToolCall("f", {"text": 7})]


def test_the_special_tokens_of_the_form_are_asked_for():
    assert set(make_parser("tags").inner_markers) == {"<|call|>", "<done>"}


@pytest.mark.parametrize("fields", [{}, {"tool_calls": {"open_pattern": r"<?\w+\("}}])
def test_a_template_without_a_fixed_opener_is_refused(fields):
    tokenizer = make_tokenizer(**fields)
    assert not ResponseTemplateParser.suits(tokenizer)
    with pytest.raises(OptionError, match="response_template"):
        ResponseTemplateParser(tokenizer)
