"""What an adapter may need that it cannot have, and adapters that are damaged or for another model."""

import copy
import os
import shutil
import sys

import pytest
import safetensors.torch
import torch

from engine import InsufficientMemoryError, LoRARequest, OptionError, RequestError
from engine.testing import random_model
from tests.lora.helpers import CONFIG, WEIGHTS, edit_config, edit_tensors, open_with_lora, run, tuned
from tests.support.families import tiny_family
from tests.support.reference import assert_idle, assert_matches
from tests.support.tiny import open_engine

MODULE = "model.layers.1.self_attn.q_proj"
Q = f"base_model.model.{MODULE}"
A, B = f"{Q}.lora_A.weight", f"{Q}.lora_B.weight"


@pytest.fixture(scope="module")
def llm(tiny):
    with open_with_lora(tiny.path) as engine:
        yield engine
        assert_idle(engine)


@pytest.fixture(scope="module")
def sound(tiny, tmp_path_factory):
    return tuned(tmp_path_factory.mktemp("sound"), tiny.model)


@pytest.fixture
def folder(sound, tmp_path):
    return shutil.copytree(sound.folder, tmp_path / "adapter")


def refusal(llm, path):
    with pytest.raises(RequestError) as caught:
        run(llm, [[5, 6]], LoRARequest("bad", 1, path))
    return str(caught.value)


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): tensor for name, tensor in tensors.items()}


def changed(name, change):
    return lambda tensors: tensors | {name: change(tensors.get(name))}


@pytest.mark.parametrize(
    ("edit", "parts"),
    [
        (renamed("base_model.model.", ""), ["'model.layers.0.mlp.down_proj.lora_A.weight'", "more"]),
        (renamed("model.model.", "model.base_model.model.model."), ["match no module", "looks like"]),
        (renamed(A, f"module.{A}"), [f"match no module of the model: 'module.{A}'. "]),
        (renamed("layers.1.", "layers.2."), ["layers.2.mlp.down_proj.lora_A.weight"]),
        (renamed(A, f"{Q}.lora_E"), [f"{Q}.lora_E"]),
        (renamed(A, "a\nb.lora_A.weight"), [r"'a\nb.lora_A.weight'"]),
        (
            lambda tensors: {name: each for name, each in tensors.items() if name != B},
            ["lacks the lora_B", MODULE],
        ),
        (lambda tensors: {}, ["no weights for this model"]),
        (changed(A, lambda a: a[:, 1:]), ["q_proj is [5, 95], but the model needs [5, 96]"]),
        (changed(A, lambda a: a[1:]), ["ranks (4, 5)", MODULE]),
        (changed(A, lambda a: a.flatten()[:0]), ["should be matrices"]),
        (changed(B, lambda b: b.to(torch.int8)), ["holds torch.int8"]),
        (changed(B, lambda b: b / 0), ["q_proj are not finite"]),
        (changed(f"{Q}.lora_B.bias", lambda _: torch.ones(96)), ["lora_bias", "rules out"]),
    ],
)
def test_tensors_that_do_not_fit(edit, parts, llm, folder):
    edit_tensors(folder, edit)
    message = refusal(llm, folder)
    assert [part for part in (str(folder), *parts) if part not in message] == []


@pytest.mark.parametrize(
    ("entries", "part"),
    [
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights='pissa_niter_4'"),
        ({"init_lora_weights": "olora"}, "init_lora_weights='olora'"),
        ({"init_lora_weights": "loftq"}, "init_lora_weights='loftq'"),
        ({"alora_invocation_tokens": [0]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"use_qalora": True}, "use_qalora"),
        ({"use_something_new": 1}, "use_something_new"),
        ({"use_dora": True}, "lacks the lora_magnitude_vector"),
        ({"modules_to_save": ["lm_head"]}, "lacks the weight of lm_head"),
        ({"r": 4}, "should have 4"),
        ({"r": 0}, "damaged"),
        ({"lora_alpha": "much"}, "lora_alpha"),
        ({"rank_pattern": {"(": 1}}, "rank_pattern"),
    ],
)
def test_entries_of_the_config(entries, part, llm, folder):
    edit_config(folder, **entries)
    assert part in refusal(llm, folder)


@pytest.mark.parametrize(
    ("config", "part"),
    [
        ({"r": 17}, "rank is 17, which is above max_lora_rank=16. Raise that"),
        ({"rank_pattern": {"1.mlp.up_proj": 257}}, "rank is 257.* goes up to 256"),
        ({"modules_to_save": ["norm"]}, "model.norm.weight.* only the embedding and the head"),
        ({"modules_to_save": ["o_proj"], "target_modules": ["q_proj"]}, "o_proj.weight"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
    ],
)
def test_what_peft_can_save_and_we_cannot_serve(config, part, llm, tiny, tmp_path):
    with pytest.raises(RequestError, match=part):
        run(llm, [[5]], tuned(tmp_path, tiny.model, **config).request)


@pytest.mark.parametrize("config", [{"modules_to_save": ["lm_head"]}, {"target_modules": ["embed_tokens"]}])
def test_a_resized_vocabulary(config, llm, tmp_path):
    tuned(tmp_path, random_model(vocab_size=333, intermediate_size=136), **config)
    assert "resized vocabulary" in refusal(llm, tmp_path)


def test_a_trained_bias_is_refused_unless_the_model_has_none(llm, tiny, tmp_path):
    biased = tiny_family(tmp_path / "base", "qwen2")
    with open_with_lora(biased.path) as engine:
        assert "base_layer.bias" in refusal(engine, tuned(tmp_path / "a", biased.model, bias="all").folder)
    harmless = tuned(tmp_path / "b", tiny.model, bias="all")
    assert_matches(harmless.model, run(llm, [[5, 6]], harmless.request))


def test_weights_that_overflow_the_dtype(tiny, folder):
    edit_tensors(folder, changed(B, lambda b: b * 1e6))
    with open_with_lora(tiny.path, dtype="float16") as engine:
        assert "not finite in torch.float16" in refusal(engine, folder)


def test_damaged_files(llm, folder):
    os.truncate(folder / WEIGHTS, (folder / WEIGHTS).stat().st_size - 9)
    assert WEIGHTS in refusal(llm, folder)
    (folder / WEIGHTS).unlink()
    assert f"has no {WEIGHTS} or adapter_model.bin" in refusal(llm, folder)
    torch.save({A: copy.copy}, folder / "adapter_model.bin")
    assert "weights only" in refusal(llm, folder)
    (folder / CONFIG).write_text("{")
    assert "not readable JSON" in refusal(llm, folder)
    (folder / CONFIG).unlink()
    assert f"has no {CONFIG}" in refusal(llm, folder)


@pytest.mark.parametrize(
    "path", ["/no/such/folder", "/" + "x" * 300 + f"/{CONFIG}", "~nobody-at-all/x", "a b c", "me/sql/step-9"]
)
def test_paths_that_lead_nowhere(path, llm):
    assert "Check the" in refusal(llm, path)


def test_an_adapter_too_large_for_the_host(llm, folder, monkeypatch):
    monkeypatch.setattr(safetensors.torch, "load", lambda data: bytearray(sys.maxsize))
    assert "does not fit in host memory" in refusal(llm, folder)


def test_bad_requests(llm, sound):
    for request, message in (
        (str(sound.folder), "should be a LoRARequest"),
        (LoRARequest("a", 0, sound.folder), "lora_int_id should be a positive integer"),
        *((LoRARequest("a", 1, path), "lora_path should be") for path in ("", "a\nb", "a\0", "x" * 5000)),
        ([sound.request] * 3, "2 prompts but 3 of lora_request"),
        ([sound.request, LoRARequest("a", 1, "/nowhere")], "index 1"),
    ):
        with pytest.raises(RequestError, match=message):
            run(llm, [[5], [6]], request)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_lora_rank": 257}, OptionError, "max_lora_rank"),
        ({"max_loras": 3, "max_cpu_loras": 2}, OptionError, "at least max_loras=3"),
        ({"lora": "/nowhere"}, RequestError, "no folder /nowhere"),
        ({"lora": "/nowhere", "max_lora_rank": 8}, RequestError, "no folder /nowhere"),
        ({"enable_lora": True, "max_loras": 10**9}, InsufficientMemoryError, "lower the limits of lora"),
    ],
)
def test_options_are_refused_before_any_weight_is_read(options, error, message, tiny, no_weights_read):
    with pytest.raises(error, match=message):
        open_engine(tiny.path, **options)
