from tests.offload.helpers import ALL


def speculating(method, draft_model=None, **config):
    """Options for drafts of a fixed length, so that a test does not depend on the machine's pace."""
    config = {"method": method, "num_speculative_tokens": 5, "adaptive": False, **config}
    if method == "self":
        return {"speculative_config": config, "cpu_offload_gb": ALL}
    return {"speculative_config": config | ({"model": draft_model} if method == "draft_model" else {})}


def endings_of(outputs):
    completions = [each for output in outputs for each in output.outputs]
    return [(each.token_ids, each.text, each.finish_reason, each.stop_reason) for each in completions]


def count_accepted(outputs):
    return sum(output.num_accepted_draft_tokens for output in outputs)


def acceptance_of(llm, run):
    """The share of the drafted tokens that are accepted meanwhile."""
    before = llm.get_stats()
    run()
    after = llm.get_stats()
    return (after.accepted_draft_tokens - before.accepted_draft_tokens) / (
        after.draft_tokens - before.draft_tokens
    )


def speculator_of(llm):
    return llm._front.loop.replicas[0].speculator
