"""A tiny model of awkward sizes, built and saved by transformers, which is also its reference."""

import copy
import random

import torch
from transformers import GenerationConfig

from engine import LLM, SamplingParams
from engine.testing.samples import instantiate, random_model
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
_CONFIG = {"vocab_size": VOCAB_SIZE, "intermediate_size": 136, "bos_token_id": BOS, "eos_token_id": EOS}


class TinyModel:
    def __init__(self, path, stored_dtype=torch.float32, max_shard_size="1GB", model_type="llama", **config):
        self.path = path
        self.model = random_model(model_type, **_CONFIG | config)
        for parameter in self.model.parameters():
            parameter.data.copy_(parameter.data.to(stored_dtype))
        stored = self.rounded_to(stored_dtype)
        stored.generation_config = GenerationConfig(eos_token_id=[EOS, END_OF_TURN])
        stored.save_pretrained(path, max_shard_size=max_shard_size)
        self.tokenizer = byte_level_tokenizer()
        self.tokenizer.save_pretrained(path)

    def rounded_to(self, dtype):
        """transformers' model as it computes in another dtype."""
        with torch.random.fork_rng(devices=[]):
            model = instantiate(copy.deepcopy(self.model.config), dtype)
        model.load_state_dict(self.model.state_dict())
        return model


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
