"""Files from llama.cpp's own converter, and what transformers makes of their weights."""

import io
import json
import subprocess
import sys
from functools import cache

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from engine.testing import Sample
from tests.gguf_files.writing import place_in_file, rows_in_file
from tests.support import llama_cpp
from tests.support.tiny import VOCAB_SIZE

# One process for all jobs, because its imports take longer than a tiny model does.
_CONVERT = """
import json, runpy, sys
source, script, jobs = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
sys.path.insert(0, source)
from conversion.base import TextModel
# Of Qwen3-MoE it takes only byte-level tokenizers, and of those only published ones.
byte_level = TextModel._set_vocab_gpt2
TextModel._set_vocab_gpt2 = lambda self: (
    self._set_vocab_sentencepiece() if (self.dir_model / "tokenizer.model").exists() else byte_level(self)
)
for job in jobs:
    sys.argv = ["convert", *job]
    runpy.run_path(f"{source}/{script}", run_name="__main__")
"""


def save_for_converter(model, folder):
    model.save_pretrained(folder)
    (folder / "tokenizer.model").write_bytes(_tokenizer())


@cache
def _tokenizer():
    sentencepiece = pytest.importorskip("sentencepiece", reason="llama.cpp's converter needs it")
    tokenizer, lines = io.BytesIO(), [" ".join(f"{n * k:x}" for k in range(40)) for n in range(50)]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=tokenizer,
        vocab_size=VOCAB_SIZE,
        model_type="bpe",
        byte_fallback=True,
        minloglevel=2,
    )
    return tokenizer.getvalue()


def convert(*jobs, script="convert_hf_to_gguf.py"):
    """Each job is the converter's arguments."""
    pytest.importorskip("sentencepiece", reason="llama.cpp's converter needs it")
    arguments = llama_cpp.source(), script, json.dumps([list(map(str, job)) for job in jobs])
    done = subprocess.run([sys.executable, "-c", _CONVERT, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]


def quantize(source, file_type):
    target = source.with_name(f"{file_type}.gguf")
    llama_cpp.run("llama-quantize", source, target, file_type, 1)
    return target


def sample_of(path, source):
    """The file, beside a copy of its source folder with the matrices that `gguf.quants` reads from it."""
    reader, config = gguf.GGUFReader(path), AutoConfig.from_pretrained(source)
    architecture, stored = (
        reader.fields["general.architecture"].contents(),
        {each.name: each for each in reader.tensors},
    )
    dense = {
        name: tensor.to(torch.float32, copy=True)
        for name, tensor in load_file(source / "model.safetensors").items()
    }
    for name, tensor in dense.items():
        if tensor.dim() == 2 and not name.startswith(("vision_tower", "multi_modal")):
            own, expert = place_in_file(name, architecture)
            data = stored[own].data if expert is None else stored[own].data[expert]
            rows = rows_in_file(name, config) if architecture == "llama" else slice(None)
            tensor[rows] = torch.tensor(gguf.dequantize(data, stored[own].tensor_type))
    config.save_pretrained(reference := path.with_suffix(""))
    save_file(dense, reference / "model.safetensors", {"format": "pt"})
    return Sample(path, reference)
