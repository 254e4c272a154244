from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import OptionError
from engine.api.text.reasoning import ReasoningSplitter, choose_parser, find_stage
from engine.parsers.thinking import REASONING_PARSERS
from tests.support.tokenizers import byte_level_tokenizer

THINK, CHANNEL = (choose_parser(name, REASONING_PARSERS, None) for name in ("qwen3", "gemma4"))
HIDDEN = {THINK: (), CHANNEL: ("<|channel>", "<channel|>")}


def split(parser, pieces, is_open=False):
    splitter = ReasoningSplitter(parser, is_open, HIDDEN[parser])
    parts = [splitter.feed(piece, place == len(pieces)) for place, piece in enumerate(pieces, start=1)]
    return tuple(map("".join, zip(*parts, strict=True)))


@pytest.mark.parametrize(
    ("parser", "is_open", "text", "expected"),
    [
        (THINK, False, "\n<think>\nhm\n</think>\n\nyes", ("hm\n", "yes")),
        (THINK, True, "hm</think>yes</think>", ("hm", "yes</think>")),
        (THINK, False, " yes\n", ("", " yes\n")),
        (THINK, False, "a <think>b</think>", ("", "a <think>b</think>")),
        (THINK, False, "<think>cut off </th", ("cut off </th", "")),
        (THINK, False, " <thi", ("", " <thi")),
        (THINK, True, "in <tool_call> tags\n<tool_call>\n", ("in <tool_call> tags", "<tool_call>\n")),
        (THINK, True, "<tool_call>a\n<tool_call>", ("", "<tool_call>a\n<tool_call>")),
        (CHANNEL, False, "<|channel>thought\nhm<channel|>yes<channel|>", ("hm", "yes")),
        (CHANNEL, False, "<|channel>thought\nhm<|tool_call>", ("hm", "<|tool_call>")),
    ],
)
def test_examples(parser, is_open, text, expected):
    assert split(parser, [text], is_open) == split(parser, list(text), is_open) == expected


@given(st.sampled_from([THINK, CHANNEL]), st.booleans(), st.data())
def test_however_the_text_is_cut_the_parts_are_the_same(parser, is_open, data):
    words = [parser.opener, parser.closer, parser.call_opener, parser.opener[:4], "<|channel>", *"<\n a"]
    text = "".join(data.draw(st.lists(st.sampled_from(words), max_size=12)))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    pieces = [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]
    assert split(parser, pieces, is_open) == split(parser, [text], is_open)


@pytest.mark.parametrize(
    ("prompt", "begun", "stage"),
    [
        ("user: <think> assistant:", "", "possible"),
        ("assistant:<think>\n", "", "open"),
        ("assistant:<think>\n\n</think>\n\n", "", None),
        ("assistant:<think>so", "<think>so", "open"),
        ("assistant:So", "So", None),
    ],
)
def test_only_the_replys_own_beginning_opens_its_thinking(prompt, begun, stage):
    assert find_stage(THINK, prompt, begun) == stage


def test_the_parser_is_chosen_from_the_template_unless_named():
    tokenizer = byte_level_tokenizer()
    assert choose_parser("auto", REASONING_PARSERS, tokenizer) is None
    tokenizer.chat_template += "{# </think> #}"
    names = "auto", "gemma4", "none"
    assert [choose_parser(name, REASONING_PARSERS, tokenizer) for name in names] == [THINK, CHANNEL, None]
    with pytest.raises(OptionError, match="no reasoning_parser 'qwen'"):
        choose_parser("qwen", REASONING_PARSERS, tokenizer)
