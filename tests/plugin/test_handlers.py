"""A plugin that is not LoRA, on the same hooks: it reserves memory, admits requests and prepares steps."""

import copy
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from engine import RequestError
from engine.plugin import RequestHandler, StepHandler, Ticket, Wrapper, traits
from tests.lora.helpers import tuned
from tests.support.plugins.inline import feature, plugin
from tests.support.reference import assert_idle, assert_matches
from tests.support.tiny import GRAPHS, OPTIONS, open_engine, random_prompts, scored

ALL_TRAITS = frozenset({traits.GRAPH_SAFE, traits.REPLAY_SAFE, traits.PREFIX_SAFE})


@dataclass(eq=False)
class Gain(Ticket):
    value: float


class Requests(RequestHandler):
    """Only one request with a gain runs at a time, and a gain of 13 fails when its turn comes."""

    feature = argument = "gain"

    def __init__(self):
        self.queue, self.running = [], None

    def admit(self, value):
        if isinstance(value, str):
            raise RequestError("gain should be a number.")
        return value and Gain(repr(value).encode(), value)

    def submit(self, ticket):
        self.queue.append(ticket)
        return False

    def take_ready(self):
        if self.queue and not self.running:
            self.running = self.queue.pop(0)
            yield self.running, RequestError("Unlucky.") if self.running.value == 13 else None

    def describe(self, tickets):
        assert set(tickets) <= {None, self.running}
        return np.array([ticket.value if ticket else 1 for ticket in tickets], np.float32)

    def release(self, ticket):
        self.running = None


class Steps(StepHandler):
    feature, num_variants = "gain", 2

    def __init__(self, device):
        self.gains, self.variant = torch.ones(OPTIONS["max_num_batched_tokens"], 1, device=device), 0

    def prepare(self, data, rows):
        self.variant = int(data is not None)
        if self.variant:
            self.gains[: rows.lengths.sum(), 0] = torch.from_numpy(data.repeat(rows.lengths))
        return self.variant

    def rehearse(self, variant, rows):
        self.variant = variant

    def close(self):
        self.gains = None

    def scale(self, inner, x, batch):
        return inner(x, batch) * self.gains[: len(x)] if self.variant else inner(x, batch)


def with_gain(model, gain):
    model = copy.deepcopy(model)
    model.get_input_embeddings().register_forward_hook(lambda module, inputs, output: output * (gain or 1))
    return model


def test_beside_lora(tiny, tmp_path, device):
    steps, adapter = Steps(device), tuned(tmp_path, tiny.model)
    gainer = plugin(
        "Gainer",
        feature("gain", traits=ALL_TRAITS),
        engine_reserve_memory=lambda: {"gain": steps.gains.nbytes},
        engine_handle_requests=lambda: Requests(),
        engine_handle_steps=lambda: steps,
        engine_wrap_site=lambda site: Wrapper("gain", 200, steps.scale) if site.kind == "embedding" else None,
    )
    cases = [(gain, each) for gain in (None, 2.5, 13, -1) for each in (None, adapter.request)]
    (gains, requests), prompts = zip(*cases, strict=True), random_prompts(40) * len(cases)
    with open_engine(tiny.path, device=device, plugins=[gainer], enable_lora=True) as llm:
        assert llm.plan.reserved["gain"] == 640 and GRAPHS[device] in llm.plan.features
        with pytest.raises(RequestError, match="gain should be a number"):
            llm.generate("hi", gain="much")
        outputs = llm.generate(prompts, scored(), lora_request=requests, gain=gains)
        assert_idle(llm)
    assert steps.gains is None
    for (gain, request), output in zip(cases, outputs, strict=True):
        if gain == 13:
            assert (output.outputs[0].finish_reason, output.outputs[0].stop_reason) == ("error", "Unlucky.")
        else:
            assert_matches(with_gain(adapter.model if request else tiny.model, gain), [output])
