"""Which replica a request goes to."""

import pytest

from tests.support.processes import layout
from tests.support.reference import assert_idle, assert_matches
from tests.support.tiny import generate, open_engine, random_prompts, scored


@pytest.fixture(scope="module")
def replicated(tiny):
    with open_engine(tiny.path, **layout(dp=2), max_num_seqs=4) as llm:
        yield llm


@pytest.fixture
def routes(replicated, monkeypatch):
    """The replica of each request, in the order in which they were handed out."""
    routes = []
    for number, replica in enumerate(replicated._front.loop.replicas):

        def add(request, number=number, add=replica.add):
            routes.append(number)
            add(request)

        monkeypatch.setattr(replica, "add", add)
    replicated.reset_prefix_cache()
    return routes


def test_conversations_return_to_the_replica_that_has_their_prefix(replicated, routes, tiny):
    prompts = random_prompts(100, 100)
    generate(replicated, prompts, scored(2))
    for index in (1, 1, 0, 1):
        (output,) = generate(replicated, [*prompts[index], 5, 6], scored(2))
        assert output.num_cached_tokens == 96
        assert_matches(tiny.model, [output])
    assert routes == [0, 1, 1, 1, 0, 1]


def test_a_cached_prefix_does_not_draw_all_the_load(replicated, routes):
    (stem,) = random_prompts(64)
    generate(replicated, stem, scored(1))
    generate(replicated, [[*stem, token] for token in range(3, 9)], scored(40, logprobs=None))
    assert routes[:3] == [0, 0, 0] and routes[1:].count(1) >= 2


def test_a_long_queue_goes_to_whichever_replica_is_free(replicated, routes):
    """The first replica is kept full by long completions."""
    (stem,) = random_prompts(1)
    long = replicated.stream(stem, scored(250, logprobs=None, n=4, temperature=1))
    next(long)
    generate(replicated, random_prompts(*[3] * 20), scored(1))
    long.close()
    assert routes == [0] + [1] * 20
    assert_idle(replicated)


def test_requests_that_are_aborted_in_the_queue_end_there(replicated, routes):
    stream = replicated.stream(random_prompts(*[3] * 30), scored(200, logprobs=None))
    next(stream)
    assert replicated.get_stats().num_waiting >= 22
    stream.close()
    assert_idle(replicated)
    assert (len(routes), replicated.get_stats().num_waiting) == (8, 0)
