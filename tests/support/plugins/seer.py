"""Proposes what a run without speculation has given, with mistakes, in drafts of any length."""

import random
from dataclasses import dataclass

from engine.plugin import Proposer, Speculation, traits
from tests.support.plugins.inline import feature, plugin


class Seer(Proposer):
    def __init__(self, vocab_size):
        self.futures, self.outcomes, self._vocab_size, self._rng = [], [], vocab_size, random.Random(0)

    def foresee(self, outputs):
        self.futures = [
            output.prompt_token_ids + each.token_ids for output in outputs for each in output.outputs
        ]

    def track(self, token_ids, max_len):
        return token_ids

    def propose(self, tracks, room):
        """It pays no heed to any limit."""
        return [self.guess(known) for known in tracks] if self._rng.random() < 0.9 else ()

    def observe(self, tracks, outcome):
        self.outcomes.append(outcome)

    def as_plugin(self, max_tokens=20):
        seer = self

        @dataclass(frozen=True, kw_only=True)
        class Foresight(Speculation):
            def open_proposer(self):
                return seer

        speculation = Foresight(feature="seer", source="a seer", max_tokens=max_tokens)
        safe = frozenset({traits.GRAPH_SAFE, traits.REPLAY_SAFE, traits.PREFIX_SAFE})
        return plugin("SeerPlugin", feature("seer", traits=safe), engine_speculate=lambda: speculation)

    def future_of(self, known):
        return next((each[len(known) :] for each in self.futures if each[: len(known)] == known), [])

    def guess(self, known):
        rng, future = self._rng, self.future_of(known)
        draft = [*future, *rng.choices(range(self._vocab_size), k=30)][: rng.choice([0, 1, 3, 9, 30])]
        return [token if rng.random() < 0.9 else rng.randrange(self._vocab_size) for token in draft]
