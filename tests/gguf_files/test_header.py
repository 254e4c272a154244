"""Headers: read as the `gguf` package reads them, and refused clearly when they are wrong."""

import struct

import gguf
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from engine import CheckpointError, EngineError, PluginError, SamplingParams, UnsupportedError
from engine.testing import random_model
from engine_gguf.container import header
from engine_gguf.container.files import LocalFile
from tests.gguf_files.helpers import plan
from tests.gguf_files.tokenizer_vocabularies import byte_level
from tests.gguf_files.writing import draft_sample
from tests.support.tiny import open_engine

Types = gguf.GGUFValueType


def test_it_reads_what_the_package_reads(draft, tmp_path, monkeypatch):
    monkeypatch.setattr(header, "_FIRST_READ_BYTES", 5)
    writer = gguf.GGUFWriter(path := tmp_path / "model.gguf", "llama")
    writer.add_custom_alignment(256)
    for kind in set(Types) - {Types.ARRAY, Types.STRING}:
        value = -3 if kind.name.startswith("INT") else True if kind == Types.BOOL else 200
        writer.add_key_value(f"one.{kind.name}", value, kind)
        writer.add_key_value(f"many.{kind.name}", [value] * 3, Types.ARRAY, kind)
    writer.add_array("strings", ["", "naïve 🦙", "a\r\n", *map(str, range(500))])
    for name, (array, type_name) in draft.tensors.items():
        writer.add_tensor(name, array, raw_dtype=gguf.GGMLQuantizationType[type_name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    ours, theirs = header.read_header(LocalFile(path)), gguf.GGUFReader(path)
    assert ours.metadata == {
        key: each.contents() for key, each in theirs.fields.items() if not key.startswith("GGUF.")
    }
    assert [
        (each.name, each.shape[::-1], each.type_name, each.offset, each.nbytes) for each in ours.tensors
    ] == [
        (each.name, tuple(each.shape), each.tensor_type.name, each.data_offset, each.n_bytes)
        for each in theirs.tensors
    ]


def patch(data, marker, distance, layout, value):
    """Overwrites the number that lies `distance` bytes after the marker."""
    struct.pack_into(layout, data, data.index(marker) + len(marker) + distance, value)


NORM = b"output_norm.weight"
DAMAGES = {
    "0 bytes": lambda data: data.clear(),
    "truncated: its header": lambda data: data.__delitem__(slice(700, None)),
    "truncated: tensor output_norm.weight": lambda data: data.__delitem__(slice(-1, None)),
    "git lfs pull": lambda data: data.__setitem__(
        slice(None), b"version https://git-lfs.github.com/spec/v1\r\n"
    ),
    "not a GGUF file.*DOCTYPE": lambda data: data.__setitem__(slice(None), b"<!DOCTYPE html>"),
    "version 1 of": lambda data: patch(data, b"GGUF", 0, "<I", 1),
    "big-endian": lambda data: patch(data, b"GGUF", 0, ">I", 3),
    "tensors, and the limit": lambda data: patch(data, b"GGUF", 4, "<Q", 2**63),
    "entries, and the limit": lambda data: patch(data, b"GGUF", 12, "<Q", 2**40),
    "bytes for a name": lambda data: patch(data, b"GGUF", 20, "<Q", 2**40),
    "header claims .* bytes": lambda data: patch(data, b"general.architecture", 4, "<Q", 2**64 - 1),
    "items for general.tags": lambda data: patch(data, b"general.tags", 8, "<Q", 2**33),
    "general.tags has values of the unknown type 13": lambda data: patch(data, b"general.tags", 4, "<I", 13),
    "lists within lists in general.tags": lambda data: patch(data, b"general.tags", 4, "<I", 9),
    "llama.block_count twice": lambda data: patch(data, b"llama.block_coun_", -1, "c", b"t"),
    "axes for output_norm": lambda data: patch(data, NORM, 0, "<I", 2**32 - 1),
    "output_norm.weight ends at byte": lambda data: patch(data, NORM, 4, "<Q", 2**62),
    r"sizes \[0\]": lambda data: patch(data, NORM, 4, "<Q", 0),
    "output_norm.weight .* unknown type 77": lambda data: patch(data, NORM, 12, "<I", 77),
    "not whole blocks of Q4_K": lambda data: patch(data, NORM, 12, "<I", 12),
    "overlap": lambda data: patch(data, NORM, 16, "<Q", 0),
    "not aligned": lambda data: patch(data, NORM, 16, "<Q", 2),
    r"the name 'output_norm.weigh\\x1b'": lambda data: patch(data, NORM, -1, "B", 27),
    "blk.0.ffn_norm.weight": lambda data: patch(data, b"blk.1.ffn_norm", -10, "c", b"0"),
}


@pytest.mark.parametrize("message", DAMAGES)
def test_damage(message, draft, tmp_path):
    draft.metadata |= {"general.tags": ["text"], "llama.block_coun_": 2}
    data = bytearray((path := draft.save(tmp_path / "model.gguf")).read_bytes())
    DAMAGES[message](data)
    path.write_bytes(data)
    with pytest.raises((CheckpointError, UnsupportedError), match=message) as caught:
        plan(path)
    assert str(path) in str(caught.value)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"llama.block_count": None}, "lacks llama.block_count"),
        ({"llama.block_count": 2**31}, "block_count: should be less"),
        ({"llama.attention.key_length": 2**31}, "key_length: should be less"),
        ({"llama.expert_count": 2**31}, "expert_count: should be less"),
        ({"llama.embedding_length": "96"}, "embedding_length: should be a valid integer"),
        ({"llama.attention.head_count_kv": [2, 3]}, "head_count_kv: should be the same for all layers"),
        ({"llama.attention.causal": False}, "attention.causal"),
        ({"llama.rope.freq_base": float("nan")}, "rope.freq_base"),
        ({"llama.rope.scaling.factor": 1e30}, "rope.scaling.factor: should be less"),
        ({"llama.rope.scaling.type": "magic"}, "rope.scaling.type"),
        ({"llama.rope.dimension_count": 8}, "partial_rotary_factor"),
        ({"llama.rope.global.freq_base": 1e6}, "llama.rope.global.freq_base, which is not supported"),
        ({"llama.logit_scale": 0.5}, "llama.logit_scale, which is not supported"),
        ({"llama.final_logit_softcapping": 30.0}, "final_logit_softcapping, which is not supported"),
        ({"general.alignment": 48}, "general.alignment"),
        ({"general.type": "adapter"}, "a LoRA adapter, not a model"),
        ({"prism.hadamard.version": 1}, "Hadamard"),
    ],
    ids=str,
)
def test_metadata_that_is_refused(entries, message, draft, tmp_path):
    draft.metadata = {key: value for key, value in (draft.metadata | entries).items() if value is not None}
    with pytest.raises((CheckpointError, UnsupportedError), match=message):
        plan(draft.save(tmp_path / "model.gguf"))


@pytest.mark.parametrize(
    ("architecture", "message"),
    [("mamba\n", r"'mamba\\n', which is not supported.* qwen3moe"), ("clip", "vision projector")],
)
def test_an_unknown_architecture(architecture, message, draft, tmp_path):
    draft.architecture = architecture
    with pytest.raises(UnsupportedError, match=message):
        plan(draft.save(tmp_path / "model.gguf"))


def test_older_spellings_and_unused_entries(draft, tmp_path, caplog):
    draft.metadata |= {
        "llama.attention.head_count_kv": [2, 2],
        "llama.rope.scale_linear": 4.0,
        "llama.mood": 1,
    }
    data = bytearray((path := draft.save(tmp_path / "model.gguf")).read_bytes())
    patch(data, b"GGUF", 0, "<I", 2)
    path.write_bytes(data)
    assert plan(path).checkpoint.config.rope_parameters == {
        "rope_type": "linear",
        "factor": 4,
        "rope_theta": 10000,
    }
    assert "goes unused: ['mood']" in caplog.text


def test_what_else_llama_cpp_takes(draft, tmp_path):
    """A long key, a tensor without axes, and the sections of an image's positions in a model of text."""
    draft.metadata |= {f"general.{'x' * 300}": 1, "llama.rope.dimension_sections": [4, 2, 2, 0]}
    draft.tensors["blk.0.ffn_up.scale"] = np.array(0.5, np.float32), "F32"
    checkpoint = plan(draft.save(tmp_path / "model.gguf")).checkpoint
    assert checkpoint.read("model.layers.0.mlp.up_proj.scale", torch.device("cpu")).tolist() == [0.5]


def test_a_second_tensor_of_rope_factors(draft, tmp_path):
    for value, name in enumerate(["rope_freqs.weight", "rope_freqz.weight"], 1):
        draft.tensors[name] = np.full(8, value, np.float32), "F32"
    path = draft.save(tmp_path / "model.gguf")
    path.write_bytes(path.read_bytes().replace(b"rope_freqz", b"rope_freqs"))
    with pytest.raises(CheckpointError, match=r"rope_freqs\.weight twice"):
        plan(path)


def test_sampling_defaults_come_from_the_file(draft, tmp_path):
    draft.metadata |= {"general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    with open_engine(draft.save(tmp_path / "model.gguf"), skip_tokenizer_init=True) as llm:
        defaults = llm.get_default_sampling_params()
    assert (defaults.temperature, defaults.top_k) == (0.6, 20)


def test_suppressed_tokens_come_from_the_file(draft, tmp_path):
    draft.metadata |= {"tokenizer.ggml.suppress_tokens": [7, 9]}
    params = SamplingParams(temperature=0, max_tokens=2, logit_bias={7: 100, 8: 50})
    with open_engine(draft.save(tmp_path / "model.gguf"), skip_tokenizer_init=True) as llm:
        assert llm.generate([[1, 2]], params, use_tqdm=False)[0].outputs[0].token_ids == [8, 8]


_NUMBERS = st.sampled_from([0, 1, 2, 255, 2**16, 2**20, 2**31, 2**32 - 1, 2**63]) | st.integers(0, 300)
_MUTATIONS = st.tuples(
    st.floats(0, 1), st.sampled_from(["set", "insert", "delete"]), st.sampled_from([1, 4, 8]), _NUMBERS
)


@pytest.fixture(scope="module")
def elaborate(tmp_path_factory):
    """A file's bytes, with experts, RoPE factors and a tokenizer; and how many of them are its header."""
    folder, model = tmp_path_factory.mktemp("elaborate"), random_model("mixtral", num_hidden_layers=1)
    draft, _ = draft_sample(folder, model=model)
    draft.tensors["rope_freqs.weight"] = np.ones(8, np.float32), "F32"
    draft.metadata |= byte_level(["a b", "ab c"], alphabet="abc") | {
        "tokenizer.chat_template": "{{ messages }}"
    }
    path = draft.save(folder / "model.gguf")
    assert plan(path).checkpoint.load_tokenizer().tokenize("abc") == ["abc"]
    return path.read_bytes(), min(tensor.data_offset for tensor in gguf.GGUFReader(path).tensors)


@settings(max_examples=500, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(mutations=st.lists(_MUTATIONS, min_size=1, max_size=3))
def test_a_mutated_header_plans_or_is_refused(mutations, elaborate, tmp_path):
    data, header_bytes, path = bytearray(elaborate[0]), elaborate[1], tmp_path / "model.gguf"
    for share, action, size, number in mutations:
        at, new = int(share * header_bytes), np.uint64(number).tobytes()[:size]
        data[at : at + size * (action != "insert")] = b"" if action == "delete" else new
    path.write_bytes(data)
    try:
        blueprint = plan(path)
        blueprint.checkpoint.load_tokenizer()
    except EngineError as error:
        # That one would mean an exception that nothing expected.
        assert not isinstance(error, PluginError)
        assert str(error).isprintable()
    else:
        assert blueprint.plan.weight_bytes < 1.05 * len(data)
