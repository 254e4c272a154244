import json
from dataclasses import replace

import pytest
import torch

from engine import CheckpointError, UnsupportedError
from engine.plugin import Shard
from engine.testing import write_sample
from tests.formats.helpers import (
    EAGER,
    amend,
    assert_logits_match,
    assert_weights_equal,
    one_layer,
    packed_in_dummy,
    subject_of,
)
from tests.formats.makers import pack_auto_gptq, pack_gptq
from tests.formats.samples import gptq_config, gptq_sample, is_projection, model_of, only
from tests.support.configs import plan_of, rewrite_config
from tests.support.tensors import WEIGHTS, change_tensors, read_tensors

DOWN = "model.layers.0.mlp.down_proj"


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize(
    ("group_size", "desc_act", "sym", "version"),
    [
        (32, False, True, 1),
        (64, True, False, 1),
        (16, True, False, 2),
        (-1, True, True, 2),
        (128, False, False, 1),
    ],
)
def test_weights_equal_gptqmodels(bits, group_size, desc_act, sym, version, tmp_path):
    variant = {"bits": bits, "group_size": group_size, "desc_act": desc_act, "sym": sym, "version": version}
    assert len(assert_weights_equal("gptq", gptq_sample(tmp_path, one_layer(), **variant))) == 7


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("sym", [True, False])
def test_weights_equal_auto_gptqs(bits, sym, tmp_path):
    variant = {"bits": bits, "group_size": 64, "desc_act": sym, "sym": sym}
    sample = write_sample(
        tmp_path, only(is_projection, pack_auto_gptq, **variant), gptq_config(**variant), one_layer()
    )
    assert len(assert_weights_equal("gptq", sample)) == 7


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_both_versions_agree_on_zeros_of_0(bits, tmp_path):
    model = one_layer()
    # Rows without a negative weight have a zero of 0, and those without a positive one the highest.
    down = model.get_submodule(DOWN).weight.data
    down[::3], down[1::5] = down[::3].abs(), -down[1::5].abs()
    samples = [gptq_sample(tmp_path / str(version), model, bits=bits, version=version) for version in (1, 2)]
    assert not torch.equal(*(read_tensors(sample.model)[f"{DOWN}.qzeros"] for sample in samples))
    for sample in samples:
        assert_weights_equal("gptq", sample)
        subject = subject_of("gptq", sample)
        zeros = subject.load(next(module for module in subject.specs if module.name == DOWN)).tensors["zeros"]
        assert {0, 2**bits - 1} <= set(zeros.flatten().tolist())


def test_dynamic_rules_a_packed_head_and_a_packed_router(device, tmp_path):
    rules = {
        r"-:.*layers\.1\.self_attn\.o_proj": {"bits": 16},
        r"+:model\.layers\.0\..*q_proj": {"bits": 8, "group_size": -1},
        r".*\.(q|v)_proj": {"bits": 3, "desc_act": True},
        r".*experts\.2\.": {"bits": 2, "mse": 2.4},
        "k_proj": {"bits": 8},  # matches nothing: a rule starts where the name does
    }

    def pack(name, matrix):
        if name.endswith(("embed_tokens", "layers.1.self_attn.o_proj")):
            return None
        if name == "model.layers.0.self_attn.q_proj":
            return pack_gptq(matrix, 8, -1)
        if name.endswith(("q_proj", "v_proj")):
            return pack_gptq(matrix, 3, desc_act=True)
        return pack_gptq(matrix, 2 if "experts.2." in name else 4)

    config = gptq_config() | {"dynamic": rules, "lm_head": True}
    sample = write_sample(tmp_path, pack, config, model_of("mixtral", num_local_experts=8, vocab_size=344))
    names = assert_weights_equal("gptq", sample)
    assert {"lm_head", "model.layers.0.block_sparse_moe.gate"} <= names
    assert_logits_match(sample, device=device, **EAGER)
    assert packed_in_dummy("gptq", sample) == {name for name in names if not name.endswith(".gate")}


def test_a_rule_may_name_a_module_as_transformers_holds_it(tmp_path):
    """Gemma 3 is saved under older names."""

    def pack(name, matrix):
        return pack_gptq(matrix, 8 if name.endswith("v_proj") else 4) if is_projection(name) else None

    config = gptq_config() | {"dynamic": {r"+:model\.language_model\..*v_proj": {"bits": 8}}}
    names = assert_weights_equal("gptq", write_sample(tmp_path, pack, config, model_of("gemma3")))
    assert "language_model.model.layers.0.self_attn.v_proj" in names


@pytest.mark.parametrize("suffix", ["safetensors", "bin"])
def test_a_folder_as_auto_gptq_leaves_it(suffix, tmp_path):
    sample = gptq_sample(tmp_path, model_of("qwen2"), desc_act=True, sym=True)
    rewrite_config(sample.model, lambda config: config.pop("quantization_config"))
    entries = {
        "bits": 4,
        "group_size": 32,
        "damp_percent": 0.01,
        "desc_act": True,
        "model_name_or_path": None,
    }
    (sample.model / "quantize_config.json").write_text(json.dumps(entries))

    def add_leftovers(tensors):
        scales = {name: each for name, each in tensors.items() if name.endswith(".scales")}
        biases = {
            name.replace(".scales", ".bias"): torch.zeros_like(each[0]) for name, each in scales.items()
        }
        return biases | tensors | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}

    change_tensors(sample.model, add_leftovers)
    if suffix == "bin":
        torch.save(read_tensors(sample.model), sample.model / WEIGHTS)
    (sample.model / WEIGHTS).rename(sample.model / f"gptq_model-4bit-32g.{suffix}")
    torch.save({}, sample.model / "training_args.bin")
    assert_logits_match(sample, quantization="gptq_marlin")
    with pytest.raises(UnsupportedError, match=r"No weight .* is in the awq format; they are dense and gptq"):
        plan_of(sample.model, quantization="awq")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("bias", lambda _: torch.ones(96), "is not zero"),
        ("g_idx", lambda index: index + 1, "each of 5 groups"),
        ("g_idx", torch.zeros_like, "each of 5 groups"),
    ],
)
def test_values_that_cannot_be_right(name, change, message, tmp_path):
    sample, name = gptq_sample(tmp_path), f"{DOWN}.{name}"
    change_tensors(sample.model, lambda tensors: tensors | {name: change(tensors.get(name))})
    with pytest.raises(CheckpointError, match=f"{name} .*{message}"):
        assert_logits_match(sample)


@pytest.mark.parametrize(("version", "stated", "right"), [(1, "gptq_v2", "gptq"), (2, "gptq", "gptq_v2")])
def test_symmetric_zeros_betray_a_wrong_version(version, stated, right, tmp_path):
    sample = gptq_sample(tmp_path, sym=True, version=version)
    rewrite_config(
        sample.model, lambda config: config["quantization_config"].update(checkpoint_format=stated)
    )
    with pytest.raises(CheckpointError, match=f"hf_overrides=.*'checkpoint_format': '{right}'"):
        assert_logits_match(sample)
    assert_logits_match(sample, **amend(checkpoint_format=right))


def test_the_file_beside_the_config_fills_in_and_overrides_win_in_any_spelling(tmp_path):
    sample = gptq_sample(tmp_path, version=2)
    rewrite_config(sample.model, lambda config: config["quantization_config"].pop("checkpoint_format"))
    (sample.model / "quantize_config.json").write_text(json.dumps({"format": "gptq_v2", "bits": 8}))
    assert_weights_equal("gptq", sample)
    rewrite_config(
        sample.model,
        lambda config: config["quantization_config"].update(format="gptq", checkpoint_format="gptq"),
    )
    assert_weights_equal("gptq", replace(sample, options=amend(format="gptq_v2")))


def test_indices_may_be_wide_or_all_absent_but_not_one_missing(tmp_path):
    sample = gptq_sample(tmp_path)
    tensors = read_tensors(sample.model)
    indices = {name: tensors.pop(name).long() for name in list(tensors) if name.endswith("g_idx")}
    for kept in (indices, {}):
        change_tensors(sample.model, lambda _, kept=kept: tensors | kept)
        assert_weights_equal("gptq", sample)
    del indices[f"{DOWN}.g_idx"]
    change_tensors(sample.model, lambda _: tensors | indices)
    with pytest.raises(CheckpointError, match=f"no tensor {DOWN}.g_idx"):
        plan_of(sample.model)


def test_the_index_counts_whatever_the_config_says(device, tmp_path):
    def pack(name, matrix):
        columns = matrix.shape[1]
        if name.endswith("down_proj"):
            # Groups of unequal sizes.
            return pack_gptq(matrix, groups=(torch.arange(columns) % 7).clamp(max=4))
        return (
            pack_gptq(matrix, desc_act=name.endswith(("k_proj", "up_proj"))) if is_projection(name) else None
        )

    assert_logits_match(write_sample(tmp_path, pack, gptq_config(desc_act=False)), device=device, **EAGER)


@pytest.mark.parametrize("bits", [3, 4])
def test_shards_that_each_touch_every_shuffled_group(bits, tmp_path):
    model = one_layer(intermediate_size=1536)
    subject = subject_of("gptq", gptq_sample(tmp_path, model, bits=bits, group_size=128, desc_act=True))
    module = next(module for module in subject.specs if module.name == DOWN)
    x, total = subject.inputs(5, module.columns), 0
    for columns in (range(800), range(800, 1536)):
        shard = subject.load(module, Shard(module.whole.rows, columns))
        assert len(shard.tensors["groups"].unique()) == 12
        assert shard.tensors["codes"].nbytes < 0.6 * module.rows * module.columns * bits / 8
        total += shard.apply(x[:, columns.start : columns.stop])
    subject.check(total, x @ subject.matrix(module).T, "The sum over shards")


@pytest.mark.parametrize(
    "entries",
    [
        {"bits": 5},
        {"checkpoint_format": "marlin"},
        {"checkpoint_format": "bitblas"},
        {"checkpoint_format": "gptq_p"},
        {"is_marlin_format": True},
        {"pack_dtype": "int16"},
        {"rotation": "hadamard"},
        {"adapter": {"name": "lora"}},
        {"quant_method": "marlin"},
        {"dynamic": {"(": {}}},
        {"dynamic": {".*": {"bits": 6}}},
    ],
    ids=str,
)
def test_other_variants_are_refused_by_name(entries, tmp_path, no_weights_read):
    sample = gptq_sample(tmp_path, one_layer())
    # Another layout may have other tensors too.
    change_tensors(
        sample.model, lambda tensors: {name.replace("qweight", "B"): t for name, t in tensors.items()}
    )
    with pytest.raises(UnsupportedError, match=f"variant of gptq .* {next(iter(entries))}: "):
        plan_of(sample.model, **amend(**entries))


def test_a_packed_embedding_is_refused(tmp_path, no_weights_read):
    sample = gptq_sample(tmp_path, one_layer(vocab_size=320), is_chosen=lambda name: True)
    with pytest.raises(UnsupportedError, match="its embedding in the gptq format"):
        plan_of(sample.model)
