"""A tiny Llama of awkward sizes, built and saved by transformers, which is also its reference."""

import random

import torch
from transformers import GenerationConfig, LlamaConfig, LlamaForCausalLM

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
}


class TinyModel:
    def __init__(self, path, stored_dtype=torch.float32, max_shard_size="1GB", **config):
        self.path = path
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(0)
            self.model = LlamaForCausalLM(LlamaConfig(**_CONFIG | config)).eval()
            # Large enough that attention is sharp, and that a norm or bias left out shows.
            for name, parameter in self.model.named_parameters():
                spread = 1.5 / parameter.shape[1] ** 0.5 if parameter.dim() == 2 else 0.2
                parameter.copy_(parameter.normal_(float("norm" in name), spread).to(stored_dtype))
        self.model.generation_config = GenerationConfig(eos_token_id=[EOS, END_OF_TURN])
        stored = {name: tensor.to(stored_dtype) for name, tensor in self.model.state_dict().items()}
        if self.model.config.tie_word_embeddings:
            del stored["lm_head.weight"]
        self.model.save_pretrained(path, state_dict=stored, max_shard_size=max_shard_size)
        self.model.config.dtype = stored_dtype
        self.model.config.save_pretrained(path)
        self.tokenizer = byte_level_tokenizer()
        self.tokenizer.save_pretrained(path)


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
