"""Compares the engine's outputs with a transformers model's, and checks its bookkeeping."""

import torch

FLOAT32_TOLERANCE = 2e-4


def reference_logits(model, token_ids):
    with torch.no_grad():
        return model(torch.tensor([token_ids], device=model.device)).logits[0].float().cpu()


def largest_error(model, output):
    """Over every logprob that the output reports, given the tokens that it chose."""
    (completion,) = output.outputs
    expected = reference_logits(model, output.prompt_token_ids + completion.token_ids).log_softmax(1)
    rows = list(enumerate(completion.logprobs, start=len(output.prompt_token_ids) - 1))
    assert len(rows) == len(completion.token_ids) > 0
    if output.prompt_logprobs is not None:
        assert len(output.prompt_logprobs) == len(output.prompt_token_ids)
        rows += enumerate(output.prompt_logprobs[1:])
    errors = [
        torch.tensor([entry.logprob for entry in reported.values()]) - expected[position, list(reported)]
        for position, reported in rows
    ]
    return torch.cat(errors).abs().max().item()


def assert_matches(model, outputs, tolerance=FLOAT32_TOLERANCE, with_prompts=False):
    assert outputs
    for output in outputs:
        assert output.prompt_logprobs or not with_prompts
        assert largest_error(model, output) < tolerance


def scheduler_of(llm):
    return llm._front.loop.scheduler


def assert_idle(llm):
    """Once any step in flight has landed, no request is left and every block is accounted for."""
    for _ in range(2):
        llm._front.step(lambda deliveries: None)
    scheduler = scheduler_of(llm)
    in_use, cached, free = scheduler.kv.pool.census()
    assert (in_use, cached + free) == (0, llm.plan.num_blocks)
    assert not (scheduler.waiting or scheduler.running or llm._front.loop.has_work)


def poison_pool(llm):
    with torch.inference_mode():
        for keys, values in llm._front.loop.worker.runner.pool:
            keys.fill_(torch.nan)
            values.fill_(torch.nan)
