"""The guard must bite. Without it, each of these faults gives the right logits on a CPU."""

from contextlib import nullcontext

import pytest

from engine.plugin import Site
from engine_offload import experts, fetching, layers, ring, store
from tests.formats.helpers import PROMPTS
from tests.lora.helpers import tuned
from tests.offload.helpers import ALL, SMALL, open_guarded
from tests.support.guard import HostBytesRead, guarded
from tests.support.reference import assert_matches
from tests.support.tiny import generate, open_engine, scored


def multiply_on_the_host(patch):
    product = Site.product
    patch.setattr(Site, "product", lambda site, weights: product(site, site.weights))


def skip_materialize(patch):
    patch.setattr(store.Store, "materialize", lambda self, weight: weight)


def forget_to_wait(patch):
    patch.setattr(ring.Ring, "acquire", lambda self, load: self._held.setdefault(load.slot, load))


def release_too_early(patch):
    def stream(self, loads, product, x, batch):
        for load in loads:
            self.ring.acquire(load)
        # No other load follows the last layer's, so only the poison shows that its slot was given up.
        early = [load for load in loads if load not in self.ring._successors]
        for load in early:
            self.ring.release(load)
        out = product(x, batch)
        for load in set(loads) - set(early):
            self.ring.release(load)
        return out

    patch.setattr(experts.CachedExperts, "_stream", stream)


def multiply_before_the_early_fetch_lands(patch):
    patch.setattr(fetching.Fetcher, "join", fetching.Fetcher.forget)


FAULTS = [
    (multiply_on_the_host, {}, HostBytesRead, "data_ptr.. exposes model.layers.0"),
    (multiply_on_the_host, {"kernels": "torch"}, HostBytesRead, "reads model.layers.0"),
    (skip_materialize, {}, HostBytesRead, "index_select.* reads .*q_proj"),
    (forget_to_wait, {}, AssertionError, "logits are not finite"),
    (release_too_early, {}, AssertionError, "logits are not finite"),
    (multiply_before_the_early_fetch_lands, {}, AssertionError, "copies on their way"),
]


@pytest.fixture(scope="module")
def dora(moe, tmp_path_factory):
    return tuned(tmp_path_factory.mktemp("dora"), moe.model, target_modules=["q_proj"], use_dora=True)


@pytest.mark.parametrize(("plant", "options", "error", "message"), FAULTS)
def test_a_planted_fault_is_caught_and_only_by_the_guard(
    plant, options, error, message, moe, dora, monkeypatch
):
    def run(guard):
        settings = {**SMALL, "cpu_offload_gb": ALL, "enable_lora": True, "enforce_eager": True, **options}
        with guard as plugins, open_engine(moe.path, plugins=plugins, **settings) as llm:
            assert_matches(dora.model, llm.generate(PROMPTS, scored(2), lora_request=dora.request))

    plant(monkeypatch)
    run(nullcontext([]))
    with pytest.raises(error, match=message):
        run(guarded())


def test_a_forward_that_leaves_its_last_copies_unjoined_is_caught(deep, monkeypatch):
    """The model is dense, because waiting for experts would land them."""
    monkeypatch.setattr(layers.StreamedLayers, "finish", lambda self: self.ring.rewind())
    with open_engine(deep.path, cpu_offload_gb=ALL, enforce_eager=True, **SMALL) as llm:
        assert_matches(deep.model, generate(llm, PROMPTS, scored(2)))
    with (
        pytest.raises(AssertionError, match="on their way"),
        open_guarded(deep.path, enforce_eager=True) as llm,
    ):
        generate(llm, PROMPTS, scored(2))
