"""Passes the blocks' state down a pipeline. It moves outside the graphs, which find it in one place."""

import torch
from torch import Tensor

from engine.loading.blueprint import Blueprint
from engine.plugin import State
from engine.runtime.team import Team


class Relay:
    """The state travels as one tensor with a row for each token, so that padding stays behind."""

    def __init__(self, blueprint: Blueprint, team: Team) -> None:
        plan, target = blueprint.plan, blueprint.target
        self.is_first, self.is_last = plan.rank.stage == 0, plan.rank.stage == plan.parallelism.pipeline - 1
        self._team, self._widths = team, list(blueprint.model.state_widths)
        shape = 0 if self.is_first else plan.max_num_batched_tokens, sum(self._widths)
        self._intake = torch.zeros(shape, dtype=target.compute_dtype, device=target.device)

    def receive(self, num_tokens: int) -> None:
        if not self.is_first:
            self._team.receive(self._intake[:num_tokens])

    def unpack(self, num_rows: int) -> State:
        parts = self._intake[:num_rows].split(self._widths, 1)
        return tuple(part.clone(memory_format=torch.contiguous_format) for part in parts)

    def pack(self, state: State) -> Tensor:
        """At the last stage, the final hidden state."""
        return state[0] if self.is_last else torch.cat(state, 1)

    def send(self, packed: Tensor, num_tokens: int) -> None:
        if not self.is_last:
            self._team.send(packed[:num_tokens])
