"""However tokens arrive, the stream adds up to what decoding them all at once gives."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from engine.api.text.codec import Codec
from engine.api.text.text_stream import TextStream
from tests.support.tokenizers import BOS, byte_fallback_tokenizer, byte_level_tokenizer


@pytest.fixture(scope="module", params=[byte_level_tokenizer, byte_fallback_tokenizer])
def codec(request):
    return Codec(request.param())


def encode(codec, text):
    return codec.tokenizer.encode(text, add_special_tokens=False)


def full_decode(codec, token_ids, skip_special=True):
    """What transformers adds to a prompt's text."""
    prompt = encode(codec, "the")
    return codec.tokenizer.decode(prompt + token_ids, skip_special_tokens=skip_special).removeprefix("the")


def shown_texts(stream, token_ids):
    """What a reader has seen after each token and at the end, and the stop string."""
    shown = []
    for token_id in token_ids:
        stream.extend([token_id])
        if stop := stream.cut_at_stop():
            return [*shown, stream.text], stop
        shown.append(stream.text[: stream.num_showable()])
    return [*shown, stream.text], None


@settings(max_examples=300)
@given(
    st.lists(st.text("a dog東京🙂é\n\ufffd", max_size=4) | st.integers(0, 330), max_size=12), st.booleans()
)
@example(["東京 🙂"], True)
def test_multibyte_and_invalid_text_streams_to_the_full_decode(codec, pieces, skip_special):
    token_ids = [
        id_ for piece in pieces for id_ in (encode(codec, piece) if isinstance(piece, str) else [piece])
    ]
    shown, _ = shown_texts(TextStream(codec, skip_special), token_ids)
    assert shown[-1] == full_decode(codec, token_ids, skip_special)
    assert all(shown[-1].startswith(text) for text in shown)


@settings(max_examples=300)
@given(
    st.text("the \n東", max_size=20),
    st.lists(st.text("the \n東", min_size=1, max_size=4), max_size=3),
    st.booleans(),
)
def test_text_ends_at_the_first_stop_and_nothing_past_it_is_ever_shown(codec, text, stops, keeps_stop):
    token_ids = encode(codec, text)
    whole, expected, expected_stop = full_decode(codec, token_ids), None, None
    for end in range(len(whole) + 1):
        if ending := [stop for stop in stops if whole[:end].endswith(stop)]:
            expected_stop = max(ending, key=len)
            expected = whole[: end if keeps_stop else end - len(expected_stop)]
            break
    shown, stop = shown_texts(TextStream(codec, True, stops, keeps_stop), token_ids)
    assert (shown[-1], stop) == (whole if expected is None else expected, expected_stop)
    assert all(shown[-1].startswith(text) for text in shown)


def test_a_stop_across_three_tokens_is_held_back_and_a_false_start_is_released(codec):
    z, q, j = (encode(codec, letter)[-1] for letter in "zqj")
    assert shown_texts(TextStream(codec, True, ["zqj"]), [j, z, q, j, z]) == (["j", "j", "j", "j"], "zqj")
    assert shown_texts(TextStream(codec, True, ["zqj"]), [z, q, q, z, q]) == (
        ["", "", "zqq", "zqq", "zqq", "zqqzq"],
        None,
    )


def test_text_that_starts_with_bos_gets_no_second_one(codec):
    plain, templated = codec.encode(["the", "<s>the"], add_special_tokens=True)
    assert plain.count(BOS) == templated.count(BOS) == 1
