"""Chooses the drafts' lengths that promise the most tokens a second, and bounds what being wrong costs."""

import heapq
from collections import Counter
from collections.abc import Sequence

from engine.plugin import Outcome
from engine_speculate.costs import Costs, size_class

# Of all the time: what may go into drafts that do not pay, and into looking for drafts in vain.
_LOSS_ALLOWANCE, _SEARCH_ALLOWANCE = 0.02, 0.01
# In plain steps: the debt at which no promise is believed any more.
_OVERDRAFT = 4
_LEAST_SPEED_UP = 1.05
# A token that is less likely to be reached and accepted cannot make a measurable difference.
_LEAST_GAIN = 0.01


class Pacer:
    """Whatever time speculation loses is a *debt*, which its gains and the allowances pay off.

    Each kind of debt holds back only more of its kind. Once a draft model has read a long prompt, say, it
    should go on and earn that back.
    """

    def __init__(self) -> None:
        self._costs: dict[int, Costs] = {}
        self._draft_debt = self._catch_up_debt = self._search_debt = 0.0

    def allows_drafts(self, num_sequences: int) -> bool:
        return self._search_debt <= 0 and self._is_bearable(self._draft_debt, num_sequences)

    def allows_catching_up(self, num_sequences: int) -> bool:
        return self._is_bearable(self._catch_up_debt, num_sequences)

    def choose(self, chances: Sequence[float], limits: Sequence[int], room: int) -> Counter[int]:
        """The lengths, by place in the batch. Tokens are added one at a time, the most promising first."""
        count, costs = len(chances), self._costs_at(len(chances))
        queue = [(-chance, 1, place) for place, chance in enumerate(chances) if limits[place] > 0]
        heapq.heapify(queue)
        chosen: list[int] = []
        expected, longest, best_speed_up, best_size = float(count), 0, _LEAST_SPEED_UP, 0
        while queue and len(chosen) < room:
            negated_gain, depth, place = heapq.heappop(queue)
            longest = max(longest, depth)
            cost = costs.estimate(count + len(chosen) + 1, longest)
            if cost is None:
                break
            chosen.append(place)
            expected -= negated_gain
            if (speed_up := expected / count / cost) > best_speed_up:
                best_speed_up, best_size = speed_up, len(chosen)
            if depth < limits[place] and -negated_gain * chances[place] >= _LEAST_GAIN:
                heapq.heappush(queue, (negated_gain * chances[place], depth + 1, place))
        if best_size or self._draft_debt or self._catch_up_debt:
            return Counter(chosen[:best_size])
        # Nothing pays. A token each shows whether that has changed.
        return Counter(set(chosen))

    def note_vain_search(self, seconds: float) -> None:
        self._search_debt += seconds

    def learn(self, num_sequences: int, outcome: Outcome) -> None:
        costs, lost = self._costs_at(num_sequences), 0.0
        if not outcome.is_plain and (plain_seconds := costs.plain_seconds):
            num_accepted = sum(verdict.num_accepted for verdict in outcome.verdicts)
            worth = plain_seconds * (1 + num_accepted / num_sequences)
            # A step that was held up, as by a caller who paused, says nothing about speculation.
            lost = min(outcome.seconds - outcome.draft_seconds - worth, _OVERDRAFT * plain_seconds)
        # Reading that nobody asked for, as when sequences displace each other, ends only if drafts do.
        if outcome.has_caught_up and self.allows_catching_up(num_sequences):
            self._catch_up_debt += outcome.draft_seconds
        else:
            lost += outcome.draft_seconds
        costs.learn(num_sequences, outcome)
        balance = self._draft_debt + lost - _LOSS_ALLOWANCE * outcome.seconds
        self._draft_debt, self._catch_up_debt = max(balance, 0), max(self._catch_up_debt + min(balance, 0), 0)
        # A step's allowance is there to be spent on the next, which may search twice.
        allowance = _SEARCH_ALLOWANCE * outcome.seconds
        self._search_debt = max(self._search_debt - allowance, -allowance)

    def _is_bearable(self, debt: float, num_sequences: int) -> bool:
        plain_seconds = self._costs_at(num_sequences).plain_seconds
        return plain_seconds is not None and debt < _OVERDRAFT * plain_seconds

    def _costs_at(self, num_sequences: int) -> Costs:
        if (batch_class := size_class(num_sequences)) not in self._costs:
            self._costs[batch_class] = Costs(batch_class)
        return self._costs[batch_class]
