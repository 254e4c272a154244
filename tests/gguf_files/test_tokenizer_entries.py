"""Special ids, and what becomes of odd or malformed entries."""

import subprocess
import sys

import pytest

from engine.plugin import CheckpointError, UnsupportedError
from engine_gguf.tokenizer import load_tokenizer, special_ids
from tests.gguf_files.tokenizer_vocabularies import CONTROL, NORMAL, byte_level, entries, sentence_piece

HOSTILE = "\x1b[2J\n" + "x" * 1000
UNSUPPORTED = {
    "nothing": ({}, "no vocabulary"),
    "no_vocab": (entries(model="no_vocab"), "no vocabulary"),
    "none": (entries(model="none"), "no vocabulary"),
    "model": (byte_level(model="t5"), "tokenizer model 't5'"),
    "pre": (byte_level(pre="novel"), "pre-tokenizer 'novel'"),
    "metaspace": (byte_level() | {"tokenizer.ggml.metaspace.prepend_scheme": "first"}, "scheme 'first'"),
    "hostile model": (byte_level(model=HOSTILE), "tokenizer model"),
    "hostile pre": (byte_level(pre=HOSTILE), "pre-tokenizer"),
}
MALFORMED = {
    "model": (byte_level(model=3), "model should be of type str"),
    "pre": (byte_level(pre=["qwen2"]), "pre should be of type str"),
    "no tokens": (byte_level(tokens=None), "tokens is missing"),
    "empty tokens": (byte_level(tokens=[]), "tokens is missing or empty"),
    "text for tokens": (byte_level(tokens=HOSTILE), "tokens should be of type list"),
    "nested tokens": (byte_level(tokens=["a", ["b"]]), "tokens should hold values of type str"),
    "duplicate": (entries(model="llama", tokens=[HOSTILE, "a", HOSTILE]), "tokens 0 and 2 are both"),
    "few types": (byte_level(token_type=[1]), "token_type has 1 values for 258 tokens"),
    "float types": (byte_level(token_type=[1.0] * 258), "token_type should hold values of type int"),
    "few scores": (sentence_piece({}) | entries(scores=[0.0]), "scores has 1 values"),
    "text scores": (sentence_piece({}) | entries(scores=["a"] * 263), "scores should hold"),
    "NaN": (sentence_piece({"ab": float("nan")}), "NaN"),
    "no merges": (byte_level(merges=None), "merges is missing"),
    "numbers for merges": (byte_level(merges=[1]), "merges should hold"),
    "bos": (byte_level(bos_token_id=258), "bos_token_id is 258, but there are 258 tokens"),
    "eos": (byte_level(eos_token_id=-1), "eos_token_id is -1"),
    "list for eos": (byte_level(eos_token_id=[1, 2]), "eos_token_id should be of type int"),
    "flag": (byte_level(add_bos_token="true"), "add_bos_token should be of type bool"),
    "template": (byte_level() | {"tokenizer.chat_template": 1}, "chat_template should be of type str"),
    "named template": (byte_level() | {"tokenizer.chat_template.rag": [1]}, "rag should be of type str"),
}


def ends_of(metadata):
    return [
        metadata["tokenizer.ggml.tokens"][id_] for id_ in special_ids(metadata, "model.gguf")["eos_token_id"]
    ]


@pytest.mark.parametrize(
    ("kind", "metadata", "cause"),
    [
        pytest.param(kind, *case, id=f"{kind.__name__}-{name}")
        for kind, cases in [(UnsupportedError, UNSUPPORTED), (CheckpointError, MALFORMED)]
        for name, case in cases.items()
    ],
)
def test_refusals_name_the_cause_and_a_fix_that_works(kind, metadata, cause):
    with pytest.raises(kind, match=cause) as refusal:
        load_tokenizer(metadata, "model.gguf")
    message = str(refusal.value)
    assert all(part in message for part in ("model.gguf", "tokenizer=", "skip_tokenizer_init=True"))
    assert message.isprintable()
    assert len(message) < 300
    assert special_ids(metadata, "model.gguf").keys() == {"bos_token_id", "eos_token_id"}


@pytest.mark.parametrize("merge", ["a c", "q zz", "ab", "", "a b c", "<|bos|> <|eos|>", HOSTILE])
def test_merges_of_missing_tokens_are_ignored(merge, caplog, capfd):
    tokenizer = load_tokenizer(byte_level(["a b"], merges=[merge, "a b"]), "model.gguf")
    assert tokenizer.tokenize("abac") == ["ab", "a", "c"]
    assert "1 merges of tokens that it lacks" in caplog.text
    assert caplog.messages[0].isprintable()
    assert "panicked" not in capfd.readouterr().err


def test_empty_and_undecodable_tokens_keep_their_ids():
    tokenizer = load_tokenizer(
        entries(model="llama", tokens=["", "\0", "\ufffd", "\ufffd", "▁"]), "model.gguf"
    )
    assert len(tokenizer) == 5
    assert tokenizer.encode("\ufffd", add_special_tokens=False) == [4, 2]


def test_scores_and_types_may_outnumber_the_tokens():
    metadata = sentence_piece({"ab": -1})
    metadata["tokenizer.ggml.scores"].append(0.0)
    metadata["tokenizer.ggml.token_type"].append(CONTROL)
    assert load_tokenizer(metadata, "model.gguf").tokenize("ab") == ["▁", "ab"]


def test_a_character_without_byte_tokens_is_unknown():
    tokenizer = load_tokenizer(entries(model="llama", tokens=["<unk>", "<s>", "</s>", "▁"]), "model.gguf")
    assert tokenizer.encode("é") == [1, 3, 0]


def test_a_vocabulary_of_control_tokens_alone_loads():
    assert (
        len(load_tokenizer(entries(model="llama", tokens=["<s>"], token_type=[CONTROL]), "model.gguf")) == 1
    )


def test_lesser_ids_out_of_range_mean_none():
    metadata = byte_level(padding_token_id=2**32 - 1, eot_token_id=-1)
    assert load_tokenizer(metadata, "model.gguf").pad_token is None
    assert ends_of(metadata) == ["<|eos|>"]


def test_special_ids_without_a_vocabulary():
    for metadata in ({}, entries(model="no_vocab", eos_token_id=2)):
        assert special_ids(metadata, "model.gguf") == {"bos_token_id": None, "eos_token_id": []}


def test_special_ids_need_no_known_model():
    expected = {"bos_token_id": 0, "eos_token_id": [1]}
    assert special_ids(byte_level(model="novel", pre="novel"), "model.gguf") == expected


def test_sentence_piece_has_default_ids():
    assert special_ids(sentence_piece({}), "model.gguf") == {"bos_token_id": 1, "eos_token_id": [2]}


def test_a_byte_level_default_id_must_be_a_control_token(caplog):
    metadata = byte_level(bos_token_id=None, eos_token_id=None, add_bos_token=True)
    assert special_ids(metadata, "model.gguf") == {"bos_token_id": None, "eos_token_id": []}
    assert load_tokenizer(metadata, "model.gguf").encode("") == []
    assert "no tokenizer.ggml.bos_token_id" in caplog.text
    metadata["tokenizer.ggml.token_type"][11] = CONTROL
    assert special_ids(metadata, "model.gguf") == {"bos_token_id": 11, "eos_token_id": [11]}


def test_the_end_ids_are_in_order_and_distinct():
    typed = dict.fromkeys(["<|im_end|>", "<message>", "<turn>", "<|endoftext|>"], NORMAL)
    metadata = byte_level(typed=typed, eos_token_id=261, eot_token_id=260, eom_token_id=259)
    assert ends_of(metadata) == ["<|endoftext|>", "<turn>", "<message>", "<|im_end|>"]


@pytest.mark.parametrize(
    ("false_end", "others"), [("<|end|>", ["<|return|>", "<|call|>"]), ("</s>", ["<|tool_response>"])]
)
def test_some_vocabularies_use_an_end_token_otherwise(false_end, others):
    metadata = byte_level(typed=dict.fromkeys([false_end, *others], CONTROL))
    assert set(ends_of(metadata)) == {"<|eos|>", *others}
    assert load_tokenizer(metadata, "model.gguf").decode([258], skip_special_tokens=True) == false_end


def test_special_ids_and_refusals_import_no_tokenizer_library():
    script = """
import contextlib, sys
from engine_gguf.tokenizer import load_tokenizer, special_ids
special_ids({"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": ["a"]}, "model.gguf")
with contextlib.suppress(ValueError):
    load_tokenizer({}, "model.gguf")
assert "tokenizers" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
