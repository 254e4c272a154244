"""The tokenizer against llama.cpp: its files of expected ids, and its program on random texts."""

import random

import pytest

from engine_gguf.tokenizer import load_tokenizer, special_ids
from engine_gguf.tokenizer.pre_tokenizers import PRE_TOKENIZERS
from tests.gguf_files.tokenizer_oracle import (
    assert_same_ids,
    llama_end_ids,
    load_real,
    real_vocabulary,
    write_vocabulary,
)
from tests.gguf_files.tokenizer_texts import MARKS, random_texts, strings_of
from tests.gguf_files.tokenizer_vocabularies import (
    ALPHABET,
    CONTROL,
    NORMAL,
    USER_DEFINED,
    byte_level,
    random_sentence_piece,
    revealing,
    sentence_piece,
)
from tests.support import llama_cpp

WITH_EXPECTED_IDS = [
    "llama-spm",
    "phi-3",
    "llama-bpe",
    "qwen2",
    "qwen35",
    "gemma-4",
    "deepseek-coder",
    "deepseek-llm",
    "falcon",
    "mpt",
    "gpt-2",
    "starcoder",
]
SEPARATOR = "\n__ggml_vocab_test__\n"
# The tokenizer follows llama.cpp's source, which is newer than the programs of build 9222. Those lack some
# pre-tokenizers, treat glm4 and pixtral otherwise, and misplace some characters.
NEWER = (
    "glm4 glm5 domyn-edge ufakzeka laguna minicpm5 k2-horizon tekken-num3 talkie inkling2 "
    "granite-embed-multi-97m mellum2 hy_v4 spark2_5 pixtral"
)
MENDED = {
    **dict.fromkeys(["tekken", "gpt-4o", "llama4", "kanana2", "minimax-m2"], MARKS),
    **dict.fromkeys(["deepseek-v3", "hunyuan-dense", "joyai-llm"], "~"),
}


@pytest.fixture
def compare(tmp_path):
    def check(metadata, texts):
        path = write_vocabulary(metadata, tmp_path)
        assert_same_ids(load_tokenizer(metadata, path.name), path, texts, tmp_path)

    return check


@pytest.mark.parametrize("name", WITH_EXPECTED_IDS, scope="module")
def test_real_vocabularies_give_the_expected_ids_and_decode_back(name):
    _, tokenizer = load_real(name)
    cases = llama_cpp.source(f"models/ggml-vocab-{name}.gguf.inp").read_bytes().decode()
    answers = llama_cpp.source(f"models/ggml-vocab-{name}.gguf.out").read_text()
    texts = cases.removesuffix(SEPARATOR).split(SEPARATOR)
    assert len(texts) > 40
    for text, answer in zip(texts, answers.splitlines(), strict=True):
        ids = tokenizer.encode(text, add_special_tokens=False)
        assert ids == list(map(int, answer.split())), text
        assert tokenizer.decode(ids) == text


@pytest.mark.parametrize("name", [*WITH_EXPECTED_IDS, "baichuan", "gpt-neox"], scope="module")
def test_real_vocabularies_match_on_random_texts(name, tmp_path):
    metadata, tokenizer = load_real(name)
    assert len(tokenizer) == len(metadata["tokenizer.ggml.tokens"])
    special = [token for token in tokenizer.get_added_vocab() if "PAD" not in token][:20]
    # llama.cpp takes a run of Gemma 4's line breaks whole if it can, where others rely on the merges.
    texts = [*random_texts(0, 300, special), *("a" + "\n" * length for length in range(40))]
    assert_same_ids(tokenizer, real_vocabulary(name), texts, tmp_path)
    assert set(special_ids(metadata, name)["eos_token_id"]) == llama_end_ids(real_vocabulary(name))


@pytest.mark.parametrize("pre", [pre for pre in PRE_TOKENIZERS if pre not in NEWER.split()])
def test_pre_tokenizers_cut_where_llama_cpp_does(pre, compare):
    texts = random_texts(pre, 150, without=MENDED.get(pre, ""))
    compare(revealing(texts, pre), texts)


@pytest.mark.parametrize("num_scores", [1, 8, 10**6])
@pytest.mark.parametrize("seed", range(4))
def test_scores_and_their_ties(seed, num_scores, compare):
    compare(random_sentence_piece(seed, num_scores), strings_of("aabbc é\uffff", seed, 300))


@pytest.mark.parametrize("seed", range(4))
def test_runs_of_spaces_that_tie(seed, compare):
    runs = ["▁" * length for length in [2, *random.Random(seed).sample(range(3, 12), 6)]]
    metadata = sentence_piece({"▁a": -1, "▁▁b": -2, "b▁": -9} | dict.fromkeys(runs, -5))
    compare(metadata, strings_of(["a", "b", " ", " " * 5], seed, 300))


def test_characters_without_tokens_still_merge(compare):
    compare(sentence_piece({"aé": -1, "éü": -2, "éüb": -3, "ab": -4}), strings_of("abéü", 0, 300))


@pytest.mark.parametrize("name", ["Llama", "Phi-3"])
@pytest.mark.parametrize("scores", [{"▁c": -1, "cc": -2}, {"▁c": -1, "cc": -1}])
def test_overlapping_whole_tokens(name, scores, compare):
    typed = {"ab": CONTROL, "bca": USER_DEFINED, "  a\n": USER_DEFINED, "\n" * 5: USER_DEFINED}
    metadata = sentence_piece(scores, typed | {"<|endoftext|>": CONTROL}) | {"general.name": name}
    compare(metadata, strings_of([*"abc \n\t\xa0", *typed, "<s>", "<|endoftext|>"], 0, 300))


def test_gemmas_whitespace_tokens(compare):
    runs = [space * length for space in " \n\t" for length in range(2, 7)]
    typed = dict.fromkeys([*runs, "\n"], USER_DEFINED) | {"<start_of_turn>": CONTROL}
    metadata = sentence_piece({"▁a": -1, "ab": -2}, typed, add_space_prefix=False)
    compare(metadata, strings_of([*"ab \n\t▁", *typed], 0, 300))


def test_repeated_merges_and_missing_bytes(compare):
    alphabet = [byte for byte in ALPHABET if byte != "x"]
    compare(byte_level(["a b", "b c", "a b", "c a"], alphabet=alphabet), strings_of("abcx", 0, 300))


def test_tokens_that_look_like_control_tokens_count_as_such(compare, tmp_path):
    texts = ["<|im_end|>", "<end_of_turn>", "<|eom_id|>", "<|fim_prefix|>", "<|fim_pad|>", "<|file_sep|>"]
    metadata = byte_level(["a b"], dict.fromkeys([*texts, "<|other|>"], NORMAL), eot_token_id=5)
    compare(metadata, strings_of([*texts, "<|other|>", "a"], 0, 20))
    ends = special_ids(metadata, "model.gguf")["eos_token_id"]
    assert set(ends) == llama_end_ids(write_vocabulary(metadata, tmp_path))
