"""SmolLM2's vocabulary, converted by llama.cpp, against its source."""

import pytest
from huggingface_hub import snapshot_download
from transformers import TokenizersBackend

from engine.api.text import chat
from engine.api.text.codec import Codec
from engine_gguf.tokenizer import load_tokenizer, special_ids
from tests.gguf_files.converting import convert
from tests.gguf_files.tokenizer_oracle import assert_same_ids, read_metadata
from tests.gguf_files.tokenizer_texts import random_texts

pytestmark = pytest.mark.hub
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Both lose these characters, but only the source merges their neighbours.
TOKENLESS = "\x04\x06\x13\x14\x16\x1d"


def test_chat_prompts_get_the_sources_ids(tmp_path):
    folder, path = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt"]), tmp_path / "smollm2.gguf"
    convert([folder, "--vocab-only", "--outfile", path])
    # AutoTokenizer would put GPT-2's pre-tokenizer in place of the one in tokenizer.json.
    metadata, source = read_metadata(path), TokenizersBackend.from_pretrained(folder)
    ours = load_tokenizer(metadata, path.name)
    assert len(ours) == len(source)
    assert special_ids(metadata, path.name)["eos_token_id"][0] == source.eos_token_id

    special = ["<|im_end|>", "<|im_start|>"]
    assert_same_ids(ours, path, [*random_texts(0, 300, special), f"!{TOKENLESS}!"], tmp_path)
    texts = random_texts(1, 300, special, without=TOKENLESS)
    for question, answer in zip(texts[::2], texts[1::2], strict=True):
        conversation = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        prompt = chat.render(ours, conversation)
        assert prompt == chat.render(source, conversation)
        ids = [Codec(each).encode([prompt], add_special_tokens=True) for each in (ours, source)]
        assert ids[0] == ids[1], prompt
