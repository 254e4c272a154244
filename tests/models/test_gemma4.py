"""What Gemma 4 has beyond the other families, against transformers."""

import copy
import shutil

import pytest
import torch

from engine import CheckpointError, LoRARequest, UnsupportedError
from engine.loading.dense import DenseSpec
from engine.plugin import Plan
from tests.lora.helpers import (
    PROJECTIONS,
    Tuned,
    assert_mixed_batch_matches,
    edit_tensors,
    open_with_lora,
    tuned,
)
from tests.models.test_families import agrees, run
from tests.offload.helpers import SMALL, open_guarded, plan_of
from tests.support.configs import rewrite_config
from tests.support.families import tiny_family
from tests.support.reference import FLOAT32_TOLERANCE, assert_matches, largest_error
from tests.support.tensors import change_tensors
from tests.support.tiny import generate, open_engine, random_prompts, scored

PROMPTS = random_prompts(5, 60)
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
EMBEDDINGS = ["embed_tokens", "embed_tokens_per_layer"]


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """With every feature, and in the form in which Google publishes it."""
    tiny = tiny_family(tmp_path_factory.mktemp("gemma4"), "gemma4")

    def as_published(config):
        del config["text_config"]["per_layer_config"]
        config["text_config"] |= {"global_head_dim": 48, "num_global_key_value_heads": 1}

    unused = ("k_proj", "v_proj", "k_norm")
    names = [f"model.language_model.layers.4.self_attn.{each}.weight" for each in unused]
    names += ["model.audio_tower.output_proj.weight", "model.embed_audio.embedding_projection.weight"]
    rewrite_config(tiny.path, as_published)
    change_tensors(tiny.path, lambda tensors: tensors | {name: torch.ones(3) for name in names})
    return tiny


@pytest.fixture(scope="module")
def adapters(gemma, tmp_path_factory):
    folder, projections = tmp_path_factory.mktemp("adapters"), "|".join(PROJECTIONS)
    text_only = rf".*language_model.*\.({projections})"
    return (
        tuned(folder / "all", gemma.model),
        tuned(folder / "experts", gemma.model, target_modules=text_only, target_parameters=EXPERTS),
        tuned(folder / "saved", gemma.model, target_modules=EMBEDDINGS[:1], modules_to_save=EMBEDDINGS[1:]),
    )


def test_every_part_counts(gemma, caplog):
    with open_engine(gemma.path) as llm:
        outputs = generate(llm, PROMPTS, scored(prompt_logprobs=-1))
    assert_matches(gemma.model, outputs)
    (line,) = (message for message in caplog.messages if "Skipping" in message)
    assert "vision_tower" in line and "audio_tower" in line and "k_proj" not in line

    def error_without(ending):
        model = copy.deepcopy(gemma.model)
        for name, tensor in model.state_dict().items():
            if name.removesuffix(".weight").endswith(ending):
                tensor.fill_(1)
        for name, module in model.named_modules():
            if name.endswith(ending) and not module.state_dict():
                module.forward = lambda x: x
        return largest_error(model, outputs[1])

    gains = "layer_scalar", "router.scale", "per_expert_scale", "per_layer_projection_norm", "k_norm"
    norms = "v_norm", "router.norm", "post_per_layer_input_norm", "_1", "pre_feedforward_layernorm_2"
    for ending in (*gains, *norms, "embed_tokens_per_layer"):
        assert error_without(ending) > 20 * FLOAT32_TOLERANCE, ending


def test_files_and_adapters_as_other_tools_name_them(gemma, adapters, tmp_path):
    """Quantizers store each expert apart. Early trainers adapted the k of layers that never compute one."""

    def take_experts_apart(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            layer, _, merged = name.partition(".experts.")
            projections = merged.replace("gate_up", "gate_proj up").split()
            for number, matrix in enumerate(tensors.pop(name)):
                for projection, part in zip(projections, matrix.chunk(len(projections)), strict=True):
                    tensors[f"{layer}.moe.experts.{number}.{projection}.weight"] = part.clone()
        return tensors

    change_tensors(model := shutil.copytree(gemma.path, tmp_path / "model"), take_experts_apart)
    folder = shutil.copytree(adapters[1].folder, tmp_path / "adapter")
    unused = "base_model.model.model.language_model.layers.3.self_attn.k_proj.lora_A.weight"
    edit_tensors(folder, lambda tensors: tensors | {unused: torch.ones(5, 96)})
    adapter = Tuned(LoRARequest("a", 1, folder), adapters[1].model)
    with open_with_lora(model) as llm:
        assert_mixed_batch_matches(llm, gemma.model, adapter, prompts=PROMPTS)


def test_adapters_with_offload(gemma, adapters, device):
    with open_guarded(gemma.path, device, enable_lora=True, max_loras=3) as llm:
        assert_mixed_batch_matches(llm, gemma.model, *adapters, prompts=PROMPTS)


def test_adapters_in_two_parts_and_two_stages(gemma, adapters, device):
    options = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, **SMALL}
    with open_with_lora(gemma.path, device="cpu" if device == "cpu" else "cuda:0,0,0,0", **options) as llm:
        assert_mixed_batch_matches(llm, gemma.model, *adapters, prompts=PROMPTS)


def test_the_per_layer_embedding_is_the_first_to_be_offloaded(gemma):
    nbytes = gemma.model.model.language_model.embed_tokens_per_layer.weight.nbytes
    assert plan_of(gemma.path, cpu_offload_gb=(nbytes + 1) / 2**30).offloaded_bytes == nbytes


def test_an_embedding_that_the_device_could_not_hold_is_loaded_on_the_host(tmp_path, device, monkeypatch):
    tiny, kernel_sets = tiny_family(tmp_path, "gemma4_text", hidden_size_per_layer_input=64), {}
    load = DenseSpec.load

    def watch(spec, shard, target):
        kernel_sets[len(shard.rows), len(shard.columns)] = target.kernel_set
        return load(spec, shard, target)

    shape = tiny.model.model.embed_tokens_per_layer.weight.shape
    monkeypatch.setattr(DenseSpec, "load", watch)
    monkeypatch.setattr(Plan, "device_bytes", shape.numel() * 4)
    with open_guarded(tiny.path, device) as llm:
        assert_matches(tiny.model, generate(llm, PROMPTS, scored()))
    assert kernel_sets.pop(shape) == "torch" and "torch" not in kernel_sets.values()


@pytest.mark.parametrize("scaling", [None, {"rope_type": "linear", "factor": 1.0}])
def test_overrides_that_switch_scaling_off_keep_the_proportional_rope(scaling, tmp_path):
    tiny = tiny_family(tmp_path, "gemma4_text")
    with open_engine(tiny.path, hf_overrides={"text_config": {"rope_scaling": scaling}}) as llm:
        assert_matches(tiny.model, generate(llm, PROMPTS, scored()))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            {"num_kv_shared_layers": 4},
            CheckpointError,
            "no earlier full_attention layer has keys for layer 1",
        ),
        ({"top_k_experts": 6}, CheckpointError, "top_k_experts=6. It should be from 1 to 5"),
        ({"top_k_experts": None}, CheckpointError, "top_k_experts=None"),
        ({"vocab_size_per_layer_input": 300}, UnsupportedError, "leaves out some of its 331 tokens"),
        ({"use_bidirectional_attention": "all"}, UnsupportedError, "use_bidirectional_attention"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, UnsupportedError, "sets rms_norm_eps"),
        ({"global_head_dim": 0}, CheckpointError, "global_head_dim=0"),
        ({"head_dim": 16}, CheckpointError, "q_proj.weight .* but its config calls for"),
        ({"attention_k_eq_v": False}, CheckpointError, "layers.1.self_attn.k_proj.weight"),
    ],
)
def test_refusals(options, error, message, gemma, no_weights_read):
    with pytest.raises(error, match=message):
        plan_of(gemma.path, hf_overrides=options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "heads", "kv_heads", "global_kv_heads"),
    [("gemma4_text", 8, 1, 1), ("gemma4_unified", 32, 16, 4), ("gemma4", 16, 8, 2)],
    ids=["E2B", "31B", "26B-A4B"],
)
def test_the_published_models_heads(family, heads, kv_heads, global_kv_heads, tmp_path):
    counts = {"num_key_value_heads": kv_heads, "num_global_key_value_heads": global_kv_heads}
    tiny = tiny_family(
        tmp_path, family, 256, stored_dtype=torch.bfloat16, num_attention_heads=heads, **counts
    )
    assert agrees(tiny, run(tiny, "cuda", "bfloat16"), "bfloat16")
