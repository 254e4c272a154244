"""Made-up steps that compile every kernel, and reach the peak of memory, before any request does."""

import numpy as np

from engine.kernels.layout import LONG_TILE_TOKENS
from engine.plugin import Plan
from engine.runtime.messages import KNOBS, Cells, Edits, Sampling, Scoring, Step
from engine.runtime.runner import Runner

_FILTERS = ((0, 1.0), (2, 1.0), (0, 0.5), (2, 0.5))


def warm_up(runner: Runner, plan: Plan) -> None:
    """Every sequence uses block 0 alone, so a pool of one block will do."""
    if plan.device == "cpu":
        _rehearse(runner, plan, [1], filters=_FILTERS[-1])
        _rehearse(runner, plan, [min(LONG_TILE_TOKENS + 6, plan.max_num_batched_tokens)])
        return
    _rehearse_peak(runner, plan)
    for num_sequences in _doublings(plan.max_num_seqs):
        for filters in _FILTERS[1:]:
            _rehearse(runner, plan, [1] * num_sequences, filters)
    for num_tokens in _doublings(plan.max_num_batched_tokens):
        _rehearse(runner, plan, [num_tokens])


def _rehearse_peak(runner: Runner, plan: Plan) -> None:
    """The fullest step there can be, with every sampling feature that takes memory."""
    lengths = [1] * (plan.max_num_seqs - 1) + [plan.max_num_batched_tokens - plan.max_num_seqs + 1]
    _rehearse(runner, plan, lengths, _FILTERS[-1], scored=True)


def _doublings(limit: int) -> list[int]:
    return [*(1 << power for power in range((limit - 1).bit_length())), limit]


def _rehearse(
    runner: Runner,
    plan: Plan,
    lengths: list[int],
    filters: tuple[int, float] = _FILTERS[0],
    scored: bool = False,
) -> None:
    runs, zeros = np.array(lengths, np.int32), np.zeros(len(lengths), np.int32)
    blocks = np.zeros(-(-max(lengths) // plan.block_size), np.int32)
    runner.forward(Step(np.zeros(sum(lengths), np.int32), zeros, runs, blocks, zeros))

    knobs = np.zeros(len(lengths), KNOBS)
    knobs["temperature"], (knobs["top_k"], knobs["top_p"]) = 1, filters
    rows = runs.cumsum(dtype=np.int32) - 1
    if scored:
        cell = Cells(np.zeros(1, np.int64), np.ones(1, np.float32))
        scoring = Scoring(np.arange(len(lengths), dtype=np.int32), zeros[:, None], num_top=1)
        edits = Edits(cell.indices, cell.indices, cell, cell, cell)
        runner.sample(Sampling(rows, knobs, edits, scoring, scoring))
    else:
        runner.sample(Sampling(rows, knobs))
    runner.collect()
