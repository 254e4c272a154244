from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.server.reasoning import ReasoningParser, ReasoningSplitter, choose_parser
from tests.support.tokenizers import byte_level_tokenizer

THINK = ReasoningParser("<think>", "</think>", {"<|end|>"})
CHANNEL = ReasoningParser("<|channel>thought", "<channel|>", {"<|channel>", "<channel|>", "<|end|>"})


def split(parser, pieces, prompt=""):
    splitter = ReasoningSplitter(parser, parser.leaves_open(prompt), hides_special_tokens=True)
    parts = [
        splitter.feed(piece, is_last=place == len(pieces)) for place, piece in enumerate(pieces, start=1)
    ]
    return tuple("".join(each[name] for each in parts) for name in ("reasoning", "content"))


@pytest.mark.parametrize(
    ("parser", "prompt", "text", "expected"),
    [
        (THINK, "", "\n<think>\nhm\n</think>\n\nyes", ("hm\n", "yes")),
        (THINK, "assistant:<think>\n", "hm</think>yes</think>", ("hm", "yes</think>")),
        (THINK, "<think>\n\n</think>\n\n", " yes", ("", " yes")),
        (THINK, "", "a <think>b</think>", ("", "a <think>b</think>")),
        (THINK, "", "<think>cut off </th", ("cut off </th", "")),
        (THINK, "", " <thi", ("", " <thi")),
        (CHANNEL, "", "<|channel>thought\nhm<channel|>yes<|end|><channel|>", ("hm", "yes")),
    ],
)
def test_examples(parser, prompt, text, expected):
    assert split(parser, [text], prompt) == split(parser, list(text), prompt) == expected


@given(st.sampled_from([THINK, CHANNEL]), st.booleans(), st.data())
def test_however_the_text_is_cut_the_parts_are_the_same(parser, is_open, data):
    words = [parser.opener, parser.closer, parser.opener[:4], "<|channel>", "<|end|>", "<", "\n", " ", "a"]
    text = "".join(data.draw(st.lists(st.sampled_from(words), max_size=12)))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    pieces, prompt = (
        [text[start:end] for start, end in pairwise([0, *cuts, len(text)])],
        parser.opener * is_open,
    )
    assert split(parser, pieces, prompt) == split(parser, [text], prompt)


def test_the_parser_is_chosen_from_the_template_unless_named():
    tokenizer = byte_level_tokenizer()
    assert choose_parser("auto", tokenizer) is None
    tokenizer.chat_template += "{# </think> #}"
    assert choose_parser("none", tokenizer) is None
    assert [choose_parser(name, tokenizer).closer for name in ("auto", "gemma4")] == [
        "</think>",
        "<channel|>",
    ]
