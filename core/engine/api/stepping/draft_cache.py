"""The front's record of a draft model's KV cache, which is brought up to date only when a draft is wanted."""

from collections.abc import Container

from engine.api.request import Choice
from engine.api.stepping.steps import build_step
from engine.loading.capabilities import PREFIX_CACHING
from engine.plugin import Plan
from engine.runtime.messages import Step
from engine.scheduling.kv_manager import KVManager
from engine.scheduling.scheduler import Schedule
from engine.scheduling.sequence import Sequence


class DraftCache:
    """A completion's *shadow* has the same tokens, and blocks of this cache.

    The worker runs steps in order, so blocks count as written once their step has been listed.
    """

    def __init__(self, plan: Plan) -> None:
        self.kv = KVManager(plan.num_blocks, plan.cache_groups, PREFIX_CACHING.name in plan.features)
        self._chunk_tokens = plan.max_chunk_tokens
        self._most_unread = plan.max_num_batched_tokens // plan.max_num_seqs
        self._shadows: dict[Choice, Sequence] = {}

    def prepare(
        self, choice: Choice, length: int, wanted: Container[Choice], steps: list[Step]
    ) -> Sequence | None:
        """A shadow with room for a draft and a few tokens left to read, once the added `steps` have run."""
        shadow = self._catch_up(choice, length, steps)
        if not shadow and (idle := [each for each in self._shadows if each not in wanted]):
            for each in idle:
                self.release(each)
            shadow = self._catch_up(choice, length, steps)
        if not shadow:
            self.release(choice)
        return shadow

    def record(self, choice: Choice, num_valid_tokens: int) -> None:
        if shadow := self._shadows.get(choice):
            shadow.num_scheduled_tokens = num_valid_tokens
            self.kv.record(shadow, num_valid_tokens)

    def release(self, choice: Choice) -> None:
        if shadow := self._shadows.pop(choice, None):
            self.kv.release(shadow)

    def _catch_up(self, choice: Choice, length: int, steps: list[Step]) -> Sequence | None:
        if not (shadow := self._shadows.get(choice) or self._admit(choice)):
            return None
        num_known = len(shadow.token_ids)
        while num_known - (start := shadow.num_scheduled_tokens) > self._most_unread:
            end = min(start + self._chunk_tokens, num_known - 1)
            if not self.kv.reach(shadow, end):
                return None
            chunk = Schedule([shadow], [start], [end - start], [num_known])
            chunk.token_ids = shadow.token_ids[start:end]
            steps.append(build_step(chunk, {}))
            self.record(choice, end)
        # Its last token is drawn, but not read.
        return shadow if self.kv.reach(shadow, num_known + length - 1) else None

    def _admit(self, choice: Choice) -> Sequence | None:
        shadow = Sequence(choice.token_ids, choice.max_len, choice.salt)
        prefix = self.kv.find_prefix(shadow)
        if prefix is None or not self.kv.admit(shadow, prefix, self._chunk_tokens, num_spare=0):
            return None
        self._shadows[choice] = shadow
        return shadow
