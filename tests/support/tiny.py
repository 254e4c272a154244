"""A tiny model of awkward sizes, built and saved by transformers, which is also its reference."""

import copy
import random

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from engine import LLM, SamplingParams
from tests.support.tokenizers import BOS, END_OF_TURN, EOS, byte_level_tokenizer

VOCAB_SIZE = 331
BLOCK_SIZE = 16
GRAPHS = {"cpu": "cpu_replay", "cuda": "cuda_graphs"}
OPTIONS = {
    "device": "cpu",
    "dtype": "float32",
    "max_logprobs": -1,
    "block_size": BLOCK_SIZE,
    "num_gpu_blocks_override": 96,
    "max_num_seqs": 16,
    "max_num_batched_tokens": 160,
}
_CONFIG = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 96,
    "intermediate_size": 136,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
}
_VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 8,
    "patch_size": 4,
}


class TinyModel:
    def __init__(self, path, stored_dtype=torch.float32, max_shard_size="1GB", model_type="llama", **config):
        self.path = path
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(0)
            self.model = _instantiate(_configure(model_type, config), torch.float32)
            # Large enough that attention is sharp, and that a norm or bias left out shows.
            for name, parameter in self.model.named_parameters():
                spread = 1.5 / parameter.shape[-1] ** 0.5 if parameter.dim() > 1 else 0.2
                middle = float("norm" in name and not model_type.startswith("gemma"))
                parameter.copy_(parameter.normal_(middle, spread).to(stored_dtype))
        stored = self.rounded_to(stored_dtype)
        stored.generation_config = GenerationConfig(eos_token_id=[EOS, END_OF_TURN])
        stored.save_pretrained(path, max_shard_size=max_shard_size)
        self.tokenizer = byte_level_tokenizer()
        self.tokenizer.save_pretrained(path)

    def rounded_to(self, dtype):
        """transformers' model as it computes in another dtype."""
        with torch.random.fork_rng(devices=[]):
            model = _instantiate(copy.deepcopy(self.model.config), dtype)
        model.load_state_dict(self.model.state_dict())
        return model


def _configure(model_type, entries):
    entries = copy.deepcopy(_CONFIG | entries)
    if model_type == "gemma3":
        tied = {"tie_word_embeddings": entries.get("tie_word_embeddings", True)}
        entries = {"text_config": entries, "vision_config": _VISION, "mm_tokens_per_image": 4, **tied}
    return AutoConfig.for_model(model_type, **entries)


def _instantiate(config, dtype):
    # Only the eager code has soft caps, and experts of any width.
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return AutoModelForCausalLM.from_config(config, dtype=dtype, **plain).eval()


def open_engine(path, **options):
    return LLM(path, **OPTIONS | options)


def random_prompts(*lengths, seed=0):
    rng = random.Random(seed)
    return [rng.choices(range(3, VOCAB_SIZE), k=length) for length in lengths]


def scored(max_tokens=6, **params):
    """Greedy, with the whole distribution at each position."""
    return SamplingParams(
        **{"temperature": 0, "logprobs": -1, "ignore_eos": True, **params}, max_tokens=max_tokens
    )


def generate(llm, prompts, params):
    return llm.generate(prompts, params, use_tqdm=False)


def tokens_of(outputs):
    return [completion.token_ids for output in outputs for completion in output.outputs]
