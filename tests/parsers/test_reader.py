"""Streams of text and calls, in every form."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.parsers.hermes import HermesParser
from engine.parsers.reader import MAX_FAILURES, CallReader
from engine.plugin.parsers import Tool, ToolCall
from tests.parsers.forms import FORMS, make_parser, make_tokenizer, read

TOOLS = [Tool("f", {"type": "object", "properties": {"text": {"type": "string"}}})]
CALL = ToolCall("f", {"text": "hi"})

every_form = pytest.mark.parametrize("name", FORMS)


def assert_cuts_do_not_matter(parser, data, fragments):
    text = "".join(data.draw(st.lists(st.sampled_from(fragments), max_size=8)))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=6)))
    whole = read(parser, TOOLS, text)
    assert read(parser, TOOLS, *(text[a:b] for a, b in pairwise([0, *cuts, len(text)]))) == whole
    assert read(parser, TOOLS, *text, "") == whole
    if not any(isinstance(part, ToolCall) for part in whole):
        assert "".join(whole) == text


def fragments_of(form):
    call = form.write()
    halves = [part for at in (3, len(call) // 2, -20, -3) for part in (call[:at], call[at:])]
    return [call, call, form.write("unknown"), *halves, *form.markers, *' \n;{}"<[', "word"]


@every_form
@settings(max_examples=80)
@given(data=st.data())
def test_cuts_do_not_matter(name, data):
    assert_cuts_do_not_matter(make_parser(name), data, fragments_of(FORMS[name]))


@settings(max_examples=80)
@given(data=st.data())
def test_cuts_do_not_matter_with_markers_that_overlap(data):
    class Overlapping(HermesParser):
        openers, first_openers, closer = ("aba", "abab", "c"), ("bb", "ab"), "bac"

        def parse(self, text, tools):
            return [ToolCall("f", {"text": text})] if len(text) % 3 == 0 else []

    assert_cuts_do_not_matter(Overlapping(make_tokenizer()), data, [*"abc ", "aba", "bac"])


@every_form
def test_whitespace_round_calls_is_dropped(name):
    call = FORMS[name].write()
    assert read(make_parser(name), TOOLS, f" So:\n\n{call} \n{call}\n") == [" So:", CALL, CALL]


@every_form
def test_text_after_a_call_keeps_its_whitespace_or_gets_that_from_before_the_call(name):
    parser, call = make_parser(name), FORMS[name].write()
    assert read(parser, TOOLS, f"One.\n{call}\nTwo.\n") == ["One.", CALL, "\nTwo.\n"]
    assert read(parser, TOOLS, f"One. {call}\n{call}Two.{call}") == ["One.", CALL, CALL, " Two.", CALL]


def test_an_opener_in_a_later_call_does_not_make_that_call_prose():
    form = FORMS["llama"]
    opener = form.markers[0]
    reply = f"{form.write()}; {form.write(text=opener).removeprefix(opener)}; So"
    assert read(make_parser("llama"), TOOLS, reply) == [CALL, ToolCall("f", {"text": opener}), " So"]


def test_text_and_calls_come_out_as_soon_as_they_are_certain():
    reader, call = CallReader(make_parser("hermes"), {"f": TOOLS[0]}), FORMS["hermes"].write()
    pieces = ["a <to", "p", " " + call[:-1], call[-1]]
    assert [reader.feed(piece, is_last=False) for piece in pieces] == [["a"], [" <top"], [], [CALL]]


@every_form
def test_calls_are_found_round_bad_ones(name):
    form = FORMS[name]
    call = form.write()
    for bad in (form.write("unknown"), f"{form.markers[0]} oops", call[: call.index("text")]):
        assert read(make_parser(name), TOOLS, f"{call}{bad}\n{call}") == [CALL, bad, CALL]


@every_form
def test_a_cut_off_call_is_text_unless_only_its_closer_is_missing(name):
    parser, call = make_parser(name), FORMS[name].write()
    for end in range(1, len(call)):
        is_whole = call[end:].strip() == parser.closer
        assert read(parser, TOOLS, call[:end]) == [CALL if is_whole else call[:end]]


@every_form
def test_markers_may_stand_in_a_value(name):
    form = FORMS[name]
    text = " ".join(form.markers[:2] * 50)
    reply = form.write(text=text) + form.write()
    assert read(make_parser(name), TOOLS, reply) == [ToolCall("f", {"text": text}), CALL]


@every_form
def test_parsing_is_bounded_whatever_the_model_writes(name, monkeypatch):
    parser, markers, lengths = make_parser(name), FORMS[name].markers, []
    parse = parser.parse
    monkeypatch.setattr(parser, "parse", lambda text, tools: lengths.append(len(text)) or parse(text, tools))
    for pieces in ([markers[0]] * 2000, [*markers] * 1000):
        lengths.clear()
        assert read(parser, TOOLS, *pieces) == ["".join(pieces)]
        assert len(lengths) == MAX_FAILURES
    lengths.clear()
    assert read(parser, TOOLS, *FORMS[name].write(text="x" * 5000)) == [ToolCall("f", {"text": "x" * 5000})]
    assert len(lengths) == 1


@every_form
def test_good_calls_do_not_use_up_the_budget(name):
    count = MAX_FAILURES + 1
    assert read(make_parser(name), TOOLS, FORMS[name].write() * count) == [CALL] * count


def test_a_parser_that_crashes_is_logged_and_loses_no_text(caplog):
    class Broken(HermesParser):
        def parse(self, text, tools):
            raise KeyError("name")

    call = FORMS["hermes"].write()
    assert read(Broken(make_tokenizer()), TOOLS, call) == [call]
    assert "Broken failed" in caplog.text
