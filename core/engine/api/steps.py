"""Translates a schedule into the worker's messages, and the worker's scores back into logprobs."""

from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from engine.api.grammar.guide import compute_masks
from engine.api.grammar.mask_index import MaskIndex
from engine.api.logit_edits import EditsBuilder
from engine.api.outputs import Logprob, PositionLogprobs
from engine.api.recipe import Recipe
from engine.api.request import Choice
from engine.kernels.layout import Ints
from engine.runtime.messages import FAILED_TOKEN, KNOBS, Edits, Sampled, Sampling, Scores, Scoring, Step
from engine.scheduling.scheduler import Schedule


def build_step(schedule: Schedule[Choice], feature_data: Mapping[str, object]) -> Step:
    pages: list[Ints] = []
    table_starts: list[Ints] = []
    offset = 0
    for tables in zip(*[choice.tables for choice in schedule.sequences], strict=True):
        sizes = np.array([len(table.blocks) for table in tables], np.int32)
        starts = sizes.cumsum(dtype=np.int32) - sizes - np.array([table.first for table in tables], np.int32)
        blocks = np.frombuffer(b"".join([table.pages for table in tables]), np.int32)
        for column in blocks.reshape(-1, tables[0].group.pages_per_block).T:
            pages.append(column)
            table_starts.append(starts + offset)
            offset += len(column)
    return Step(
        token_ids=np.array(schedule.token_ids, np.int32),
        first_positions=np.array(schedule.starts, np.int32),
        lengths=np.array(schedule.lengths, np.int32),
        known_lengths=np.array(schedule.known_lengths, np.int32),
        pages=np.concatenate(pages),
        table_starts=np.array(table_starts),
        state_slots=np.array(schedule.state_slots, np.int32),
        feature_data=feature_data,
    )


class StepInFlight:
    """Made once the step before has been recorded, so that penalties, bans and grammars see every token."""

    def __init__(self, schedule: Schedule[Choice], vocab_size: int, mask_index: MaskIndex) -> None:
        self.schedule = schedule
        sampled = schedule.sampled
        knobs = np.frombuffer(b"".join([choice.knobs for choice in sampled]), KNOBS).copy()
        positions = np.array([len(choice.token_ids) for choice in sampled], np.uint64)
        knobs["noise_key"] = _key_at(knobs["noise_key"], positions)
        self._scored_samples = [index for index, choice in enumerate(sampled) if choice.logprobs is not None]
        self._scored_prompts: list[Choice] = []
        masks = compute_masks([choice.guide for choice in sampled])
        self.sampling = Sampling(
            np.array(schedule.sampled_rows, np.int32),
            knobs,
            mask_index.describe(masks) if masks else None,
            _edits(sampled, vocab_size),
            self._sample_scoring(),
            self._prompt_scoring(),
        )

    def record_scores(self, sampled: Sampled) -> None:
        if scores := sampled.sample_scores:
            assert self.sampling.sample_scoring
            first_top = self.sampling.sample_scoring.token_ids.shape[1]
            for index, entries in zip(self._scored_samples, _rows(scores), strict=True):
                choice, token_id = self.schedule.sampled[index], sampled.token_ids[index]
                if not choice.finished and token_id != FAILED_TOKEN:
                    recipe = choice.recipe
                    given = entries[: 1 + len(recipe.params.logprob_token_ids or ())]
                    top = entries[first_top : first_top + (recipe.num_logprobs or 0)]
                    choice.add_logprobs(_logprobs(given + top, recipe), token_id)
        if scores := sampled.prompt_scores:
            for choice, entries in zip(self._scored_prompts, _rows(scores), strict=True):
                if (logprobs := choice.request.prompt_logprobs) is not None:
                    logprobs.append(
                        _logprobs(entries[: 1 + (choice.recipe.num_prompt_logprobs or 0)], choice.recipe)
                    )

    def _sample_scoring(self) -> Scoring | None:
        if not (recipes := [self.schedule.sampled[index].recipe for index in self._scored_samples]):
            return None
        asked = [recipe.params.logprob_token_ids or [] for recipe in recipes]
        token_ids = np.zeros((len(recipes), 1 + max(map(len, asked))), np.int32)
        for row, ids in enumerate(asked):
            if ids:
                token_ids[row, 1 : 1 + len(ids)] = ids
        num_top = max(recipe.num_logprobs or 0 for recipe in recipes)
        return Scoring(np.array(self._scored_samples, np.int32), token_ids, num_top)

    def _prompt_scoring(self) -> Scoring | None:
        schedule, first_row = self.schedule, 0
        rows: list[int] = []
        next_tokens: list[int] = []
        for choice, start, length in zip(schedule.sequences, schedule.starts, schedule.lengths, strict=True):
            if choice.scores_prompt and not choice.finished and (scored := choice.request.prompt_logprobs):
                # Position p scores token p + 1. After a preemption, some have been scored before.
                first, end = max(start, len(scored) - 1), min(start + length, choice.num_prompt_tokens - 1)
                rows += range(first_row + first - start, first_row + end - start)
                next_tokens += choice.token_ids[first + 1 : end + 1]
                self._scored_prompts += [choice] * (end - first)
            first_row += length
        if not rows:
            return None
        num_top = max(choice.recipe.num_prompt_logprobs or 0 for choice in self._scored_prompts)
        return Scoring(np.array(rows, np.int32), np.array(next_tokens, np.int32)[:, None], num_top)


def _key_at(keys: NDArray[np.uint64], positions: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output at each position of each key's stream."""
    state = keys + positions * np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(multiplier)
    return state


def _edits(sampled: list[Choice], vocab_size: int) -> Edits | None:
    builder = None
    for index, choice in enumerate(sampled):
        if choice.history:
            builder = builder or EditsBuilder(vocab_size)
            builder.add(index, choice.history, choice.token_ids)
    return builder.build() if builder else None


def _rows(scores: Scores) -> Iterator[list[tuple[int, float, int]]]:
    for token_ids, values, ranks in zip(scores.token_ids, scores.values, scores.ranks, strict=True):
        yield list(zip(token_ids.tolist(), values.tolist(), ranks.tolist(), strict=True))


def _logprobs(entries: list[tuple[int, float, int]], recipe: Recipe) -> PositionLogprobs:
    codec = recipe.codec
    return {
        id_: Logprob(value, rank, codec.token_text(id_) if codec else None) for id_, value, rank in entries
    }
