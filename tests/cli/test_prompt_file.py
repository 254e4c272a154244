import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import OptionError
from engine.cli.prompt_file import parse_entries

PROMPTS = ["plain", " 東京\u2028🙂 ", "{braces} stay text"]
AS_JSON = [json.dumps({"prompt": prompt}, ensure_ascii=False) for prompt in PROMPTS]


def prompts_of(data, suffix):
    return [entry.error or entry.prompt["prompt"] for entry in parse_entries(data, suffix)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\n \n"])
@pytest.mark.parametrize(
    ("lines", "suffix"), [(PROMPTS, ".txt"), (PROMPTS, ""), (AS_JSON, ".jsonl"), (AS_JSON, "")]
)
def test_files_as_people_save_them(lines, suffix, newline, encoding):
    for ending in ("", newline):
        assert prompts_of((newline.join(lines) + ending).encode(encoding), suffix) == PROMPTS


def test_arrays_and_keys_in_other_cases():
    assert prompts_of(json.dumps(["a", {" Prompt": "b", "top_k": None}], indent=2).encode(), ".json") == [
        "a",
        "b",
    ]


def test_json_is_recognized_without_a_suffix_even_after_a_slip():
    assert prompts_of(b'[\n "a",\n "b"\n]', "") == prompts_of(b'["a", "b"]', "") == ["a", "b"]
    assert "not valid JSON" in prompts_of(b'{"prompt" "a"}\n"b"', "")[0]


@pytest.mark.parametrize(
    ("data", "suffix", "message"),
    [(b"id,prompt\n1,a", ".csv", "table"), (b'[\n "a"\n "b"\n]', ".json", "not valid JSON.*line 3")],
)
def test_files_that_would_be_misread_are_refused(data, suffix, message):
    with pytest.raises(OptionError, match=message):
        parse_entries(data, suffix)


def test_keys_that_mean_something_are_never_mere_extras():
    line = {"messages": [], "tools": [1], "max_new_tokens": 2, "sampling_params": {"n": 3}}
    line |= {"structured_outputs": 4, "prompt_tokens": 5}
    (entry,) = parse_entries(json.dumps(line).encode(), ".jsonl")
    assert (entry.chat, entry.extra, entry.error) == (
        {"messages": [], "tools": [1]},
        {"prompt_tokens": 5},
        None,
    )
    assert entry.sampling == {"max_tokens": 2, "n": 3, "structured_outputs": 4}


def test_a_line_that_names_an_adapter_gets_no_answer_without_it():
    (entry,) = parse_entries(b'{"prompt": "a", "lora_request": "sql"}', ".jsonl")
    assert "--lora" in entry.error


@pytest.mark.parametrize("key", ["response_format", "guided_json", "json_schema", "grammar"])
def test_a_line_with_a_constraint_in_the_servers_spelling_gets_no_free_answer(key):
    (entry,) = parse_entries(json.dumps({"prompt": "a", key: {"type": "object"}}).encode(), ".jsonl")
    assert "as structured_outputs" in entry.error


@pytest.mark.parametrize("key", ["guided_json", "lora_request"])
@pytest.mark.parametrize("empty", [None, "", {}])
def test_an_empty_column_asks_for_nothing(key, empty):
    (entry,) = parse_entries(json.dumps({"prompt": "a", key: empty}).encode(), ".jsonl")
    assert (entry.error, entry.extra, entry.candidates) == (None, {key: empty}, {})


def test_errors_carry_the_number_of_their_line():
    entries = parse_entries(b'"a"\n\n[1]\n{"text": "a"}\n{"prompt": "a", "messages": []}', ".jsonl")
    assert [(entry.line, bool(entry.error)) for entry in entries] == [
        (1, False),
        (3, True),
        (4, True),
        (5, True),
    ]


@given(st.binary(max_size=40) | st.text('{}[]":,a1\\', max_size=40).map(str.encode))
def test_no_line_can_spoil_its_neighbours(junk):
    found = prompts_of(b'"before"\n' + junk + b'\n"after"', ".jsonl")
    assert (found[0], found[-1]) == ("before", "after")
