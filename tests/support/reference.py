"""Compares the engine's outputs with a transformers model's, and checks its bookkeeping."""

import torch

FLOAT32_TOLERANCE = 2e-4


def reference_logits(model, token_ids):
    with torch.no_grad():
        return model(torch.tensor([token_ids], device=model.device)).logits[0].float().cpu()


def reference_logprobs(model, prompt, generated):
    """At each position, as transformers gives them when it generates."""
    tokens = prompt + generated
    logits = reference_logits(model, tokens)
    rope = model.config.get_text_config().rope_parameters
    # LongRoPE goes by the length of the whole input, which was shorter when these tokens were drawn.
    if rope.get("rope_type") == "longrope" and len(prompt) <= (
        short := rope["original_max_position_embeddings"]
    ):
        logits[:short] = reference_logits(model, tokens[:short])
    return logits.log_softmax(1)


def reported_logprobs(output):
    """Every logprob that the output reports, and the positions and token ids that they are for."""
    (completion,) = output.outputs
    rows = list(enumerate(completion.logprobs, start=len(output.prompt_token_ids) - 1))
    assert len(rows) == len(completion.token_ids) > 0, completion.stop_reason
    if output.prompt_logprobs is not None:
        assert len(output.prompt_logprobs) == len(output.prompt_token_ids)
        rows += enumerate(output.prompt_logprobs[1:])
    values = torch.tensor([entry.logprob for _, reported in rows for entry in reported.values()])
    places = torch.tensor([(position, token_id) for position, reported in rows for token_id in reported])
    return values, tuple(places.T)


def largest_error(model, output):
    """Given the tokens that the output chose."""
    values, places = reported_logprobs(output)
    expected = reference_logprobs(model, output.prompt_token_ids, output.outputs[0].token_ids)
    return (values - expected[places]).abs().max().item()


def assert_matches(model, outputs, tolerance=FLOAT32_TOLERANCE, with_prompts=False):
    assert outputs
    for output in outputs:
        assert output.prompt_logprobs or not with_prompts
        assert largest_error(model, output) < tolerance


def scheduler_of(llm):
    return llm._front.loop.replicas[0].scheduler


def assert_idle(llm):
    """Once any step in flight has landed, no request is left and every block is accounted for."""
    loop = llm._front.loop
    llm._front.step(lambda deliveries: None)
    while any(replica.has_steps and not replica.requests for replica in loop.replicas):
        llm._front.step(lambda deliveries: None)
    for replica in loop.replicas:
        in_use, cached, free = replica.scheduler.kv.pool.census()
        assert (in_use, cached + free) == (0, replica.plan.num_blocks * replica.plan.pages_per_block)
        if states := replica.scheduler.kv.states:
            assert states.pool.num_available == replica.plan.num_states
        assert not (replica.scheduler.waiting or replica.scheduler.running or replica.requests)
    assert not loop.has_work


def poison_pool(llm):
    with torch.inference_mode():
        pool = llm._front.loop.replicas[0].worker.runner.pool
        for tensors in (*pool.pages.values(), *pool.states.values()):
            for tensor in tensors:
                tensor.fill_(torch.nan)
