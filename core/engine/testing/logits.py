"""Compares what an engine generates with what reference models make of the same tokens."""

import itertools
from collections.abc import Mapping

import torch

from engine.api.llm import LLM
from engine.api.outputs import RequestOutput
from engine.api.sampling_params import SamplingParams
from engine.plugin import LoRARequest

_LOGPROB_TOLERANCE = 2e-4


def check_logits(llm: LLM, references: Mapping[LoRARequest | None, torch.nn.Module]) -> list[RequestOutput]:
    """A few prompts go to every adapter, all in one call. None stands for the base model."""
    vocab_size, generator = _logits(references[None], [0]).shape[1], torch.Generator().manual_seed(0)
    prompts = [torch.randint(vocab_size, (length,), generator=generator).tolist() for length in (1, 6, 75)]
    prompts, adapters = map(list, zip(*itertools.product(prompts, references), strict=True))
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=-1)
    outputs = llm.generate(prompts, params, lora_request=adapters, use_tqdm=False)
    for prompt, adapter, output in zip(prompts, adapters, outputs, strict=True):
        (completion,) = output.outputs
        assert completion.finish_reason == "length"
        found = torch.tensor(
            [[row[token].logprob for token in range(vocab_size)] for row in completion.logprobs or ()]
        )
        logits = _logits(references[adapter], prompt + list(completion.token_ids[:-1]))
        expected = logits[len(prompt) - 1 :].log_softmax(1)
        if llm.plan.dtype == "float32":
            assert (found - expected).abs().max() < _LOGPROB_TOLERANCE, adapter
        else:
            assert (found - expected).abs().mean() < expected.std() / 10, adapter
    return outputs


@torch.no_grad()
def _logits(model: torch.nn.Module, token_ids: list[int]) -> torch.Tensor:
    logits: torch.Tensor = model(torch.tensor([token_ids])).logits[0]
    return logits
