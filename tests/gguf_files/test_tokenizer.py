"""The tokenizer on small vocabularies: encoding, decoding, templates and copies."""

import copy
import pickle
import random

import pytest
from transformers import AutoTokenizer

from engine.api.text import chat
from engine.api.text.codec import Codec
from engine.api.text.text_stream import TextStream
from engine.errors import RequestError
from engine_gguf.tokenizer import load_tokenizer
from engine_gguf.tokenizer.splits import find_splits
from tests.gguf_files.tokenizer_texts import random_texts
from tests.gguf_files.tokenizer_vocabularies import (
    CONTROL,
    NORMAL,
    UNUSED,
    USER_DEFINED,
    byte_level,
    entries,
    in_alphabet,
    sentence_piece,
)

TYPED = {
    "<|user|>": CONTROL,
    "<a▁b>": CONTROL,
    "<think>": USER_DEFINED,
    "ü": USER_DEFINED,
    "Ã¼": USER_DEFINED,
    "[PAD9]": UNUSED,
}
KINDS = {
    "sentence piece": sentence_piece({"▁a": -1, "ab": -2}, TYPED, add_space_prefix=False),
    "tied scores": sentence_piece({"▁a": -1, "ab": -1}, TYPED, add_space_prefix=False),
    "byte level": byte_level(["Ġ a", "a b"], TYPED, pre="llama-bpe"),
}
HELLO = [{"role": "user", "content": "ab"}]
each_kind = pytest.mark.parametrize("metadata", KINDS.values(), ids=KINDS)


def load(metadata):
    return load_tokenizer(metadata, "model.gguf")


def pieces(metadata, text):
    tokenizer = load(metadata)
    return tokenizer.convert_ids_to_tokens(tokenizer.encode(text))


def streamed(codec, ids, skip_special=True):
    stream, shown = TextStream(codec, skip_special), ""
    for id_ in ids:
        stream.extend([id_])
        assert stream.text.startswith(shown)
        shown = stream.text[: stream.num_showable()]
    return stream.text


def test_the_best_score_merges_first():
    assert pieces(sentence_piece({"ab": -2, "bc": -1}), "abc") == ["<s>", "▁", "a", "bc"]


@pytest.mark.parametrize("text", ["abc", "bca", "cab"])
def test_among_equal_scores_the_leftmost_pair_merges(text, caplog):
    assert pieces(sentence_piece(dict.fromkeys(["ab", "bc", "ca"], 0)), text)[2:] == [text[:2], text[2]]
    assert "same score" in caplog.text


def test_tied_runs_of_spaces_need_only_the_backend():
    tokenizer = load(sentence_piece(dict.fromkeys(["▁▁", "▁▁▁▁", "▁▁▁"], -1e9) | {"▁a": -1}))
    assert tokenizer.backend_tokenizer.encode("      a").tokens == ["<s>", "▁▁▁▁", "▁▁", "▁a"]


def test_splits_are_all_the_pairs_that_make_a_token():
    rng = random.Random(0)
    tokens = list(dict.fromkeys("".join(rng.choices("ab🦙", k=rng.randint(1, 6))) for _ in range(300)))
    found = [tuple(tokens[index] for index in split) for split in zip(*find_splits(tokens), strict=True)]
    expected = [(left + right, left, right) for left in tokens for right in tokens if left + right in tokens]
    assert sorted(found) == sorted(expected)


@pytest.mark.parametrize("score", [-1, -2], ids=["tied", "distinct"])
def test_a_space_starts_the_text_and_follows_each_whole_token(score):
    metadata = sentence_piece({"▁a": -1, "ab": score})
    assert pieces(metadata, "a</s> aé") == ["<s>", "▁a", "</s>", "▁", "▁a", "<0xC3>", "<0xA9>"]
    assert pieces(metadata, "") == ["<s>"]
    assert pieces(metadata | entries(add_space_prefix=False), "a</s>a") == ["<s>", "a", "</s>", "a"]
    tokenizer = load(metadata)
    assert tokenizer.decode(tokenizer.encode(" a"), skip_special_tokens=True) == " a"


@pytest.mark.parametrize("score", [-1, -2], ids=["tied", "distinct"])
def test_a_control_token_with_a_space_sign_can_also_be_merged(score):
    metadata = sentence_piece({"ab": -1, "bc": score}, {"▁ab": CONTROL})
    assert pieces(metadata, "c ab▁ab") == ["<s>", "▁", "c", "▁ab", "▁ab"]


@pytest.mark.parametrize("name", ["Phi-3-mini", "Phi 3.5 Mini Instruct"])
def test_phi3_strips_ascii_whitespace_after_its_tokens(name):
    metadata = sentence_piece({}, TYPED, "▁a\xa0") | {"general.name": name}
    assert pieces(metadata, "<|user|> \na<s> a")[1:] == ["<|user|>", "▁", "a", "<s>", "▁", "▁", "a"]
    assert pieces(metadata, "<|user|> \xa0")[1:] == ["<|user|>", "▁", "\xa0"]


def test_the_longer_of_two_overlapping_whole_tokens_wins():
    tokenizer = load(byte_level(typed={"<a>": CONTROL, "><b>": USER_DEFINED}))
    batch = tokenizer(["<a><b>", "", "<a>"])["input_ids"]
    assert list(map(tokenizer.convert_ids_to_tokens, batch)) == [["<", "a", "><b>"], [], ["<a>"]]


@pytest.mark.parametrize(("pre", "expected"), [("llama-bpe", ["<|bos|>", "abc"]), ("qwen2", ["ab", "c"])])
def test_the_pre_tokenizer_decides_on_bos_and_whole_words(pre, expected):
    assert pieces(byte_level(["a b"], {"abc": NORMAL}, pre=pre), "abc") == expected


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("tekken", ["नमस्ते", " camel", "Case", "1", "2"]),
        ("gpt-4o", ["नमस्ते", " I'm", "123", "4"]),
        ("tekken-num3", ["1", "234", "567", "a", "12"]),
        ("deepseek-v3", ["a", " ~~", "123", "你好"]),
        ("pixtral", ["camel", "Case", "1", "2"]),
        ("ufakzeka", ["Ankara", "'dan"]),
        ("laguna", ["a", ";", "\n\n", "b"]),
        ("k2-horizon", ["a\u200cb\u0301", "123"]),
        ("spark2_5", ["!", "\n", "1", "2"]),
    ],
)
def test_words_of_the_pre_tokenizers_that_older_builds_cannot_vouch_for(pre, words):
    cut = load(byte_level(pre=pre)).backend_tokenizer.pre_tokenizer.pre_tokenize_str("".join(words))
    assert [word for word, _ in cut] == list(map(in_alphabet, words))


@each_kind
def test_the_file_decides_on_bos_and_eos(metadata):
    tokenizer = load(metadata | entries(add_bos_token=False, add_eos_token=True))
    assert tokenizer.encode("") == [tokenizer.eos_token_id]
    assert (tokenizer.add_bos_token, tokenizer.add_eos_token) == (False, True)


def test_a_bos_may_have_any_text():
    metadata = byte_level(typed={"$A b:1": CONTROL}, bos_token_id=258, add_bos_token=True)
    assert pieces(metadata, "a") == ["$A b:1", "a"]


def test_a_file_without_a_pre_tokenizer_gets_the_old_one_and_a_warning(caplog):
    assert pieces(byte_level(["1 2", "3 4", "12 34"], pre=None), "1234") == ["12", "3", "4"]
    assert "model.gguf names no pre-tokenizer" in caplog.text


@each_kind
def test_the_length_is_the_vocabularys(metadata):
    assert len(load(metadata)) == len(metadata["tokenizer.ggml.tokens"])


@each_kind
def test_control_tokens_are_skipped_and_user_defined_ones_shown(metadata):
    codec, text = Codec(load(metadata)), "<|user|><think>üÃ¼ a , b<a▁b>"
    (ids,) = codec.encode([text], add_special_tokens=False)
    assert codec.tokenizer.convert_ids_to_tokens(ids[:4]) == ["<|user|>", "<think>", "ü", "Ã¼"]
    assert streamed(codec, ids) == "<think>üÃ¼ a , b"
    assert streamed(codec, ids, skip_special=False) == text


@each_kind
def test_unused_tokens_neither_match_nor_show(metadata):
    tokenizer = load(metadata)
    filler = tokenizer.convert_tokens_to_ids("[PAD9]")
    assert filler not in tokenizer.encode("[PAD9]")
    assert tokenizer.decode([filler]) == ""


def test_an_ordinary_token_that_pads_still_shows():
    metadata = byte_level(padding_token_id=2, unknown_token_id=2)
    assert streamed(Codec(load(metadata)), [2]) == "!"


@each_kind
def test_texts_stream_back(metadata):
    codec, texts = Codec(load(metadata)), random_texts(0, 100, ["<think>"], without="▁")
    for text, ids in zip(texts, codec.encode(texts, add_special_tokens=True), strict=True):
        assert streamed(codec, ids) == text


@each_kind
def test_invalid_utf8_streams_to_the_full_decoding(metadata):
    codec, rng = Codec(load(metadata)), random.Random(0)
    is_byte_level = "tokenizer.ggml.merges" in metadata
    tokens = list(in_alphabet("好🦙")) if is_byte_level else [f"<0x{byte:02X}>" for byte in "好🦙".encode()]
    for _ in range(50):
        ids = codec.tokenizer.convert_tokens_to_ids([*rng.choices([*tokens, "a"], k=8), "b"])
        assert streamed(codec, ids) == codec.decode(ids)


@each_kind
def test_a_template_that_writes_bos_yields_one(metadata):
    template = "{{ bos_token }}<|user|>{{ messages[0].content }}{{ eos_token }}"
    tokenizer = load(metadata | {"tokenizer.chat_template": template})
    (ids,) = Codec(tokenizer).encode([chat.render(tokenizer, HELLO)], add_special_tokens=True)
    assert tokenizer.convert_ids_to_tokens(ids) == [
        tokenizer.bos_token,
        "<|user|>",
        "ab",
        tokenizer.eos_token,
    ]


def test_named_templates():
    templates = {"": "plain", ".tool_use": "tools", "./../up": "never a file's name", "s": ["tool_use"]}
    tokenizer = load(
        byte_level() | {f"tokenizer.chat_template{key}": text for key, text in templates.items()}
    )
    assert tokenizer.chat_template == {"default": "plain", "tool_use": "tools"}
    assert chat.render(tokenizer, HELLO) == "plain"
    assert chat.render(tokenizer, HELLO, tools=[{"name": "add"}]) == "tools"
    assert load(byte_level()).chat_template is None


@pytest.mark.parametrize(
    "template",
    [
        "{{ cycler.__init__.__globals__.os.mkdir(path) }}",
        "{{ raise_exception.__globals__['__builtins__'].open(path, 'w') }}",
        "{{ ''.__class__.__mro__[1].__subclasses__() }}",
    ],
)
def test_templates_run_in_a_sandbox(template, tmp_path):
    tokenizer = load(byte_level() | {"tokenizer.chat_template": template})
    with pytest.raises(RequestError, match="unsafe"):
        chat.render(tokenizer, HELLO, chat_template_kwargs={"path": str(tmp_path / "made")})
    assert not list(tmp_path.iterdir())


@each_kind
def test_copies_behave_alike(metadata, tmp_path):
    tokenizer = load(metadata | {"tokenizer.chat_template": "plain"})
    tokenizer.save_pretrained(tmp_path)
    texts = random_texts(0, 50, [*TYPED, " ab"], without="\uffff")
    batch = tokenizer(texts)["input_ids"]
    saved = AutoTokenizer.from_pretrained(tmp_path)
    for twin in (pickle.loads(pickle.dumps(tokenizer)), copy.deepcopy(tokenizer), saved):
        assert twin(texts)["input_ids"] == batch
        assert twin.decode(batch, skip_special_tokens=True) == tokenizer.decode(
            batch, skip_special_tokens=True
        )
        assert (len(twin), twin.eos_token, twin.chat_template) == (
            len(tokenizer),
            tokenizer.eos_token,
            "plain",
        )
