"""Configs as publishers write them: older spellings work, and what is not implemented is refused by name."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from engine import CheckpointError, OptionError, SamplingParams, UnsupportedError
from tests.support.configs import as_transformers_4, plan_of, rewrite_config
from tests.support.families import FAMILIES, WINDOW, tiny_family
from tests.support.reference import assert_matches, largest_error
from tests.support.tensors import change_tensors
from tests.support.tiny import generate, open_engine, random_prompts, scored

PROMPTS = random_prompts(5, 90)


@pytest.mark.parametrize("family", [each for each in FAMILIES if not each.startswith(("gemma4", "qwen3_5"))])
def test_the_spellings_of_transformers_4(family, tmp_path):
    tiny = tiny_family(tmp_path, family, stored_dtype=torch.bfloat16)
    rewrite_config(tmp_path, as_transformers_4)
    assert plan_of(tmp_path).dtype == "bfloat16"
    with open_engine(tmp_path) as llm:
        assert_matches(tiny.model, generate(llm, PROMPTS, scored()))


@pytest.mark.parametrize(
    ("family", "entries", "windows"),
    [
        ("mistral", {}, [4096]),
        ("mistral", {"sliding_window": None}, [None]),
        ("qwen2", {"sliding_window": 50, "max_window_layers": 0}, [None]),
        ("qwen2", {"sliding_window": 0, "use_sliding_window": False}, [None]),
        ("qwen2", {"sliding_window": 50, "max_window_layers": 1, "use_sliding_window": True}, [None, 50]),
        ("llama", {"sliding_window": 9000, "is_causal": True, "embedding_multiplier": 1.0}, [None]),
        ("phi3", {"sliding_window": 262144}, [None]),
        ("mixtral", {"sliding_window": 9000, "layer_types": ["full_attention"] * 2}, [None]),
        ("gemma2", {}, [4096, None]),
    ],
)
def test_which_windows_count(family, entries, windows, tmp_path):
    sizes = {"num_hidden_layers": 2, "max_position_embeddings": 9000, "vocab_size": 40000}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family, **sizes, **entries}))
    assert [group.window for group in plan_of(tmp_path, load_format="dummy").cache_groups] == windows


def test_yarns_attn_factor_can_cancel_its_amplitude(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    tiny = tiny_family(tmp_path, "qwen3", rope_parameters=yarn | {"attention_factor": 1.0})
    with open_engine(
        tmp_path, hf_overrides={"rope_scaling": yarn | {"attn_factor": 0.8782488562869419}}
    ) as llm:
        assert_matches(tiny.model, generate(llm, PROMPTS, scored()))


def test_mistral_with_windows_on_some_layers_only(tmp_path):
    tiny = tiny_family(tmp_path, "mistral")
    rewrite_config(
        tmp_path, lambda config: config.update(layer_types=["full_attention", "sliding_attention"])
    )
    with open_engine(tmp_path) as llm:
        outputs = generate(llm, PROMPTS, scored())
    assert_matches(AutoModelForCausalLM.from_pretrained(tmp_path), outputs)
    assert largest_error(tiny.model, outputs[1]) > 0.1


@pytest.mark.parametrize(
    ("family", "overrides", "error", "message"),
    [
        (
            "llama",
            {"sliding_window": WINDOW},
            UnsupportedError,
            "sets sliding_window.*'sliding_window': None",
        ),
        ("llama", {"final_logit_softcapping": 30.0}, UnsupportedError, "final_logit_softcapping"),
        ("llama", {"is_causal": False, "logit_scale": 0.5}, UnsupportedError, "is_causal and logit_scale"),
        ("llama", {"head_dim": 15}, (UnsupportedError, CheckpointError), "head_dim"),
        ("mistral", {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, UnsupportedError, "per_layer_config"),
        ("qwen2", {"head_dim": 2.5}, CheckpointError, "head_dim=2.5"),
        ("qwen2", {"rope_scaling": {"attention_factor": "x"}}, CheckpointError, "attention_factor='x'"),
        ("qwen2", {"rope_scaling": {"type": ["yarn"]}}, (UnsupportedError, CheckpointError), "yarn|list"),
        ("qwen2", {"rope_scaling": "yarn"}, CheckpointError, "an object or null"),
        ("qwen2", {"use_sliding_window": False, "sliding_window": 9}, OptionError, "sliding_window=9, but"),
        ("qwen2", {"architectures": [1]}, UnsupportedError, "Use one of Qwen2ForCausalLM, or"),
        (
            "qwen2",
            {"rope_scaling": {"mscale": "x", "mscale_all_dim": 1}},
            CheckpointError,
            "not describe a qwen2",
        ),
        ("gemma3", {"text_config.sliding_window": 9}, OptionError, "without dots"),
        ("gemma3", {"tie_word_embeddings": False}, CheckpointError, "has no tensor .*lm_head"),
        ("mistral", {"sliding_window": -5, "use_sliding_window": False}, CheckpointError, "window=-5"),
        ("mistral", {"sliding_window": 0}, CheckpointError, "sliding_window=0"),
        ("mistral", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, UnsupportedError, "'dynamic'"),
        ("mixtral", {"layer_types": ["full_attention"] * 2}, UnsupportedError, "sets layer_types"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 9}}, UnsupportedError, "dual_chunk"),
        ("qwen2", {"rope_scaling": {"type": "default", "xpos_scale": 512}}, UnsupportedError, "xpos_scale"),
        ("qwen3", {"layer_types": ["linear_attention"] * 3}, UnsupportedError, "'linear_attention'"),
        ("qwen3", {"partial_rotary_factor": 0.5}, UnsupportedError, "partial_rotary_factor"),
        ("qwen3_moe", {"decoder_sparse_step": 0}, CheckpointError, "decoder_sparse_step=0"),
        ("gemma", {"use_bidirectional_attention": True}, UnsupportedError, "use_bidirectional_attention"),
        ("gemma2", {"hidden_activation": "gelu"}, UnsupportedError, "hidden_activation 'gelu'"),
        ("gemma2", {"attn_logit_softcapping": -1.0}, CheckpointError, "attn_logit_softcapping=-1"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, UnsupportedError, "attn_logit_softcapping"),
        ("gemma3", {"text_config": {"use_bidirectional_attention": True}}, UnsupportedError, "bidirectional"),
        (
            "llama",
            {"rope_scaling": {"type": "longrope", "short_factor": [1.0], "long_factor": [1.0]}},
            CheckpointError,
            "short_factor should be a list of 12",
        ),
    ],
)
def test_what_is_refused_by_name(family, overrides, error, message, tmp_path):
    tiny_family(tmp_path, family)
    with pytest.raises(error, match=message):
        plan_of(tmp_path, hf_overrides=overrides)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("nesting", ["published", "in memory"])
def test_the_text_part_of_a_multimodal_checkpoint(nesting, tied, tmp_path, caplog):
    tiny = tiny_family(tmp_path, "gemma3", tie_word_embeddings=tied)
    tensors = {name: tensor.clone() for name, tensor in tiny.model.state_dict().items()}
    if tied:
        del tensors["lm_head.weight"]
    if nesting == "published":
        renames = {
            "model.language_model.": "language_model.model.",
            "lm_head.": "language_model.lm_head.",
            "model.": "",
        }
        for name in list(tensors):
            old = next(prefix for prefix in renames if name.startswith(prefix))
            tensors[renames[old] + name.removeprefix(old)] = tensors.pop(name)
    change_tensors(tmp_path, lambda _: tensors)
    # Published configs give only what differs from the defaults.
    defaults = ("hidden_activation", "rms_norm_eps", "attention_bias", "tie_word_embeddings", "model_type")
    rewrite_config(tmp_path, lambda config: [config["text_config"].pop(name) for name in defaults])
    with open_engine(tmp_path) as llm:
        assert_matches(tiny.model, generate(llm, PROMPTS, scored()))
    assert caplog.text.count("vision_tower") == 1


def test_a_multimodal_config_may_keep_its_dtype_and_format_in_the_text_part(tmp_path):
    tiny_family(tmp_path, "gemma3", stored_dtype=torch.bfloat16)
    rewrite_config(tmp_path, lambda config: config["text_config"].update(dtype=config.pop("dtype")))
    assert plan_of(tmp_path, hf_overrides={"tie_word_embeddings": None}).dtype == "bfloat16"
    with pytest.raises(UnsupportedError, match="'int5' format"):
        plan_of(tmp_path, hf_overrides={"text_config": {"quantization_config": {"quant_method": "int5"}}})


@pytest.mark.parametrize("place", ["generation_config.json", "config.json", "text_config"])
def test_an_end_of_sequence_id_counts_wherever_it_is_given(place, tmp_path):
    tiny_family(tmp_path, "gemma3")

    def add_id(config):
        config.get(place, config)["eos_token_id"] = [1, 106]

    def finish_reason():
        with open_engine(tmp_path) as llm:
            params = SamplingParams(allowed_token_ids=[106], max_tokens=2)
            return generate(llm, PROMPTS[0], params)[0].outputs[0].finish_reason

    assert finish_reason() == "length"
    rewrite_config(tmp_path, add_id, place if place.endswith(".json") else "config.json")
    assert finish_reason() == "stop"


def test_gemma_avoids_float16_unless_asked_and_then_says_so(tmp_path, device, caplog):
    for family, chosen in ("gemma", "float16"), ("gemma2", "bfloat16"), ("gemma3", "bfloat16"):
        tiny_family(tmp_path / family, family, stored_dtype=torch.float16)
        assert plan_of(tmp_path / family, device=device).dtype == chosen

    def inflate(tensors):
        return {name: 6e4 * t.sign() if "v_proj" in name else t for name, t in tensors.items()}

    change_tensors(tmp_path / "gemma2", inflate)
    for dtype, finish_reason in ("auto", "length"), ("half", "error"):
        with open_engine(tmp_path / "gemma2", device=device, dtype=dtype) as llm:
            (completion,) = generate(llm, PROMPTS[1], scored())[0].outputs
        assert completion.finish_reason == finish_reason
    assert "dtype='bfloat16'" in completion.stop_reason
    assert caplog.text.count("gemma2 can overflow float16") == 1


@pytest.mark.parametrize(("dtype", "scale"), [("float32", 96**0.5), ("bfloat16", 9.8125)])
def test_gemmas_embedding_scale_is_rounded_to_the_dtype(dtype, scale, tmp_path):
    tiny = tiny_family(
        tmp_path, "gemma", stored_dtype=torch.bfloat16, num_hidden_layers=1, attention_bias=False
    )
    # Without attention, no rounded cache hides the difference.
    change_tensors(tmp_path, lambda tensors: {n: 0 * t if "o_proj" in n else t for n, t in tensors.items()})
    tiny.model.model.layers[0].self_attn.o_proj.weight.data.zero_()
    tiny.model.model.embed_tokens.embed_scale.fill_(scale)
    with open_engine(tmp_path, dtype=dtype) as llm:
        assert_matches(tiny.model, generate(llm, PROMPTS[0], scored()))
