import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.cli.prompt_file import parse_entries

PROMPTS = ["plain", " 東京\u2028🙂 ", "{braces} stay text"]
AS_JSON = [json.dumps({"prompt": prompt}, ensure_ascii=False) for prompt in PROMPTS]


def prompts_of(data, suffix):
    return [entry.error or entry.prompt["prompt"] for entry in parse_entries(data, suffix)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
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
