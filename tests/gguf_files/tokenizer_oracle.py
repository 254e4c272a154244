"""What llama.cpp makes of a vocabulary."""

import functools
import json
import re

from engine_gguf.container.files import LocalFile
from engine_gguf.container.header import read_header
from engine_gguf.tokenizer import load_tokenizer
from tests.gguf_files.writing import Draft
from tests.support import llama_cpp


def read_metadata(path):
    return read_header(LocalFile(path)).metadata


def real_vocabulary(name):
    return llama_cpp.source(f"models/ggml-vocab-{name}.gguf")


@functools.lru_cache(maxsize=1)
def load_real(name):
    metadata = read_metadata(real_vocabulary(name))
    return metadata, load_tokenizer(metadata, name)


def write_vocabulary(metadata, folder):
    return Draft(metadata=metadata).save(folder / "vocabulary.gguf")


def llama_ids(path, text, folder):
    (prompt := folder / "prompt.txt").write_bytes(text.encode())
    done = llama_cpp.run("llama-tokenize", "--model", path, "--file", prompt, "--ids", "--no-escape")
    return json.loads(done.stdout)


def llama_end_ids(path):
    log = llama_cpp.run("llama-tokenize", "--model", path, "--prompt", "a").stderr
    return {int(id_) for id_ in re.findall(r"EOG token += (\d+) '", log)}


def assert_same_ids(tokenizer, path, texts, folder):
    """One run of llama.cpp takes all the texts, which the EOS keeps apart."""
    text = "".join(text + tokenizer.eos_token for text in texts)
    ours, theirs = tokenizer.encode(text), llama_ids(path, text, folder)
    assert tokenizer.convert_ids_to_tokens(ours) == tokenizer.convert_ids_to_tokens(theirs)
