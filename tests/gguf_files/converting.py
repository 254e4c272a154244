"""Files from llama.cpp's own converter, and what transformers makes of their weights."""

import io
import json
import re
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
# And of Gemma 4 only a tokenizer.json.
from conversion.gemma import Gemma3Model, Gemma4Model
Gemma4Model.set_vocab = Gemma3Model.set_vocab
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
    architecture = reader.fields["general.architecture"].contents()
    stored = {
        each.name: torch.tensor(gguf.dequantize(each.data, each.tensor_type)) for each in reader.tensors
    }
    _split_merged(stored)
    dense = {
        name: tensor.to(torch.float32, copy=True)
        for name, tensor in load_file(source / "model.safetensors").items()
    }
    for name, tensor in dense.items():
        if tensor.dim() < 2 or re.search("vision|visual|multi_modal|conv1d|^mtp", name):
            continue
        own, expert = place_in_file(name if name.endswith(".weight") else f"{name}.weight", architecture)
        values = stored[own] if expert is None else stored[own][expert]
        if "linear_attn" in name:
            axis = int("out_proj" in name)
            order = _tiled_order(name, tensor.shape[axis], config.get_text_config())
            tensor.index_copy_(axis, order, values)
        else:
            tensor[rows_in_file(name, config) if architecture == "llama" else slice(None)] = values
    config.save_pretrained(reference := path.with_suffix(""))
    save_file(dense, reference / "model.safetensors", {"format": "pt"})
    return Sample(path, reference)


def _split_merged(stored):
    """So that it has each tensor in the form that Hugging Face's files have too."""
    for name, tensor in list(stored.items()):
        layer, _, part = name.removesuffix(".weight").rpartition(".")
        if part == "ssm_beta_alpha":
            stored[f"{layer}.ssm_beta.weight"], stored[f"{layer}.ssm_alpha.weight"] = tensor.chunk(2)
        elif part == "attn_qkv_gate":
            parts = tensor.split(len(stored[f"{layer}.ssm_conv1d.weight"]))
            stored[f"{layer}.attn_qkv.weight"], stored[f"{layer}.attn_gate.weight"] = parts
        elif part == "ffn_gate_exps":
            merged = torch.cat([tensor, stored[f"{layer}.ffn_up_exps.weight"]], 1)
            stored[f"{layer}.ffn_gate_up_exps.weight"] = merged


def _tiled_order(name, count, config):
    """Of a DeltaNet's projection, the Hugging Face feature that each of the file's holds."""
    groups, heads = config.linear_num_key_heads, config.linear_num_value_heads
    first = 2 * groups * config.linear_key_head_dim if "qkv" in name else 0
    size = (count - first) // heads
    starts = [first + (head % groups * (heads // groups) + head // groups) * size for head in range(heads)]
    return torch.tensor([*range(first), *(start + each for start in starts for each in range(size))])
