"""Runs adapters in mixed batches, and compares each request with peft."""

import json
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from engine import LoRARequest
from engine.testing.adapters import write_adapter
from tests.support.reference import FLOAT32_TOLERANCE, assert_matches, largest_error
from tests.support.tiny import open_engine, random_prompts, scored

PROMPTS = random_prompts(1, 7, 70)
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
PROJECTIONS = [*ATTENTION, "gate_proj", "up_proj", "down_proj"]
EVERYTHING = [*PROJECTIONS, "embed_tokens", "lm_head"]
WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"


class Tuned(NamedTuple):
    """What to ask the engine for, and the model that says what it should answer."""

    request: LoRARequest | None
    model: object

    @property
    def folder(self):
        return self.request.lora_path


def tuned(folder, model, seed=0, **config):
    return Tuned(LoRARequest("tuned", 1, folder), write_adapter(folder, model, seed, **config))


def adapt_each_expert(folder, model, use_dora=False):
    """As under transformers 4, where each expert's projections and the router were modules of their own.

    peft can no longer make that, so the reference has these updates merged into its weights.
    """
    adapter, tensors = tuned(folder, model, target_modules=["q_proj"], use_dora=use_dora), {}
    generator = torch.Generator().manual_seed(0)
    for name, matrix in _matrices_of_experts(adapter.model.base_model.model):
        up, down = (torch.randn(size, 5, generator=generator) / 6 for size in matrix.shape)
        matrix += 7 / 5 * up @ down.T
        tensors |= {f"{name}.lora_A.weight": down.T, f"{name}.lora_B.weight": up}
        if use_dora:
            lengths = tensors[f"{name}.lora_magnitude_vector"] = 1 + torch.rand(len(up), generator=generator)
            matrix *= (lengths / matrix.norm(dim=1))[:, None]
    edit_tensors(folder, lambda others: others | tensors)
    return adapter


def _matrices_of_experts(model):
    is_mixtral = model.config.model_type == "mixtral"
    names = ("w1", "w3", "w2") if is_mixtral else ("gate_proj", "up_proj", "down_proj")
    for number, layer in enumerate(model.model.layers):
        if experts := getattr(layer.mlp, "experts", None):
            stem = f"base_model.model.model.layers.{number}.{'block_sparse_moe' if is_mixtral else 'mlp'}"
            yield f"{stem}.gate", layer.mlp.gate.weight.data
            for expert in range(len(experts.down_proj)):
                own = *experts.gate_up_proj.data[expert].chunk(2), experts.down_proj.data[expert]
                yield from zip((f"{stem}.experts.{expert}.{name}" for name in names), own, strict=True)


def open_with_lora(path, **options):
    return open_engine(path, **{"enable_lora": True, "skip_tokenizer_init": True, "max_loras": 3} | options)


def steps_of(llm):
    (steps,) = llm._front.loop.replicas[0].worker.runner._handlers
    return steps


def run(llm, prompts, requests, max_tokens=4):
    return llm.generate(
        prompts, scored(max_tokens, prompt_logprobs=-1), lora_request=requests, use_tqdm=False
    )


def assert_mixed_batch_matches(llm, base, *adapters, prompts=PROMPTS):
    """Every prompt goes to the base model and to each adapter, all in one call."""
    cases = [(prompt, each) for prompt in prompts for each in (*adapters, Tuned(None, base))]
    outputs = run(llm, [prompt for prompt, _ in cases], [each.request for _, each in cases])
    for (_, each), output in zip(cases, outputs, strict=True):
        assert_matches(each.model, [output], with_prompts=True)
        if each.request and len(output.prompt_token_ids) > 1:
            assert largest_error(base, output) > 100 * FLOAT32_TOLERANCE, "the adapter is too weak to test"


def edit_config(folder, **entries):
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_bytes()) | entries))


def edit_tensors(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}
    save_file({name: each.contiguous().clone() for name, each in edit(tensors).items()}, folder / WEIGHTS)


def save_as_bin(folder):
    torch.save(load_file(folder / WEIGHTS), folder / "adapter_model.bin")
    (folder / WEIGHTS).unlink()
