"""Runs adapters in mixed batches, and compares each request with peft."""

import json
from typing import NamedTuple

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


def open_with_lora(path, **options):
    return open_engine(path, **{"enable_lora": True, "skip_tokenizer_init": True, "max_loras": 3} | options)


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
