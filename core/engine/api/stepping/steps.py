"""Translates a schedule into the worker's messages, and the worker's scores back into logprobs."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from engine.api.grammar.guide import compute_masks
from engine.api.grammar.mask_index import Mask, MaskIndex
from engine.api.logit_edits import EditsBuilder
from engine.api.outputs import Logprob, PositionLogprobs
from engine.api.recipe import Recipe
from engine.api.request import Choice
from engine.kernels.layout import Ints
from engine.runtime.messages import FAILED_TOKEN, KNOBS, Edits, Sampled, Sampling, Scores, Scoring, Step
from engine.scheduling.scheduler import S, Schedule


def build_step(schedule: Schedule[S], feature_data: Mapping[str, object]) -> Step:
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
    token_ids, lengths = schedule.token_ids, schedule.lengths
    if schedule.drafts:
        pairs = zip(token_ids, schedule.sequences, strict=True)
        runs = [[token_id, *schedule.drafts.get(sequence, ())] for token_id, sequence in pairs]
        token_ids, lengths = [token_id for run in runs for token_id in run], list(map(len, runs))
    return Step(
        token_ids=np.array(token_ids, np.int32),
        first_positions=np.array(schedule.starts, np.int32),
        lengths=np.array(lengths, np.int32),
        known_lengths=np.array(schedule.known_lengths, np.int32),
        pages=np.concatenate(pages),
        table_starts=np.array(table_starts),
        state_slots=np.array(schedule.state_slots, np.int32),
        feature_data=feature_data,
    )


class StepInFlight:
    """Made once the step before has been recorded, so that penalties, bans and grammars see every token.

    A sequence has a sample, and then one after each token of its draft, as if that had been drawn.
    """

    def __init__(self, schedule: Schedule[Choice], mask_index: MaskIndex) -> None:
        self.schedule = schedule
        self._choices, rows = schedule.sampled, schedule.sampled_rows
        """Of each sample."""
        self.first_samples: Sequence[int] = range(len(rows))
        self.drafts = schedule.drafts.copy()
        """As far as they can be accepted."""
        depths: list[int] = []
        masks = compute_masks([choice.guide for choice in schedule.sampled])
        if schedule.drafts:
            counts = [1 + len(schedule.drafts.get(choice, ())) for choice in schedule.sampled]
            self.first_samples = list(accumulate(counts[:-1], initial=0))
            self._choices = [
                choice for choice, count in zip(schedule.sampled, counts, strict=True) for _ in range(count)
            ]
            depths, rows = [depth for count in counts for depth in range(count)], list(range(sum(counts)))
            masks = masks and self._mask_drafts(masks)
        scored = [sample for sample, choice in enumerate(self._choices) if choice.logprobs is not None]
        self._score_rows = {sample: row for row, sample in enumerate(scored)}
        self._scored_prompts: list[Choice] = []
        self.sampling = Sampling(
            np.array(rows, np.int32),
            list_knobs(self._choices, depths or 0),
            mask_index.describe(masks) if masks else None,
            list_edits(schedule.sampled, schedule.drafts),
            self._sample_scoring(scored),
            self._prompt_scoring(),
        )

    def hand_over(self, sample: int, sampled: Sampled) -> None:
        """Have a completion take the sample that the scheduler has just appended, with any logprobs."""
        choice, token_id = self._choices[sample], sampled.token_ids[sample]
        if choice.logprobs is not None and token_id != FAILED_TOKEN:
            assert sampled.sample_scores and self.sampling.sample_scoring
            recipe, entries = choice.recipe, _entries(sampled.sample_scores, self._score_rows[sample])
            first_top = self.sampling.sample_scoring.token_ids.shape[1]
            given = entries[: 1 + len(recipe.params.logprob_token_ids or ())]
            top = entries[first_top : first_top + (recipe.num_logprobs or 0)]
            choice.add_logprobs(_logprobs(given + top, recipe), token_id)
        choice.take_token()

    def record_prompt_logprobs(self, scores: Scores) -> None:
        for row, choice in enumerate(self._scored_prompts):
            if (logprobs := choice.request.prompt_logprobs) is not None:
                entries = _entries(scores, row)[: 1 + (choice.recipe.num_prompt_logprobs or 0)]
                logprobs.append(_logprobs(entries, choice.recipe))

    def _mask_drafts(self, first_masks: list[Mask | None]) -> list[Mask | None]:
        masks: list[Mask | None] = []
        for choice, mask in zip(self.schedule.sampled, first_masks, strict=True):
            draft, later = self.drafts.get(choice, []), []
            if draft and choice.guide and mask is not None:
                later = list(choice.guide.masks_along(draft, mask))
                self.drafts[choice] = draft[: len(later)]
            masks += [mask, *later, *[None] * (len(draft) - len(later))]
        return masks

    def _sample_scoring(self, samples: list[int]) -> Scoring | None:
        if not (recipes := [self._choices[sample].recipe for sample in samples]):
            return None
        asked = [recipe.params.logprob_token_ids or [] for recipe in recipes]
        token_ids = np.zeros((len(recipes), 1 + max(map(len, asked))), np.int32)
        for row, ids in enumerate(asked):
            if ids:
                token_ids[row, 1 : 1 + len(ids)] = ids
        num_top = max(recipe.num_logprobs or 0 for recipe in recipes)
        return Scoring(np.array(samples, np.int32), token_ids, num_top)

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


def list_knobs(choices: Sequence[Choice], depths: int | Sequence[int]) -> NDArray[np.void]:
    """For drawing each one's next token, or one so many further on."""
    knobs = np.frombuffer(b"".join([choice.knobs for choice in choices]), KNOBS).copy()
    positions = np.array([len(choice.token_ids) for choice in choices], np.uint64) + np.array(
        depths, np.uint64
    )
    knobs["noise_key"] = _key_at(knobs["noise_key"], positions)
    return knobs


def list_edits(choices: Sequence[Choice], drafts: Mapping[Choice, list[int]]) -> Edits | None:
    builder, sample = None, 0
    for choice in choices:
        draft = drafts.get(choice, ())
        if choice.history:
            builder = builder or EditsBuilder(choice.recipe.vocab_size)
            builder.add(sample, choice.history, choice.token_ids)
            if draft:
                builder.add_along(sample, choice.history, choice.token_ids, draft)
        sample += 1 + len(draft)
    return builder.build() if builder else None


def _key_at(keys: NDArray[np.uint64], positions: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output at each position of each key's stream."""
    state = keys + positions * np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(multiplier)
    return state


def _entries(scores: Scores, row: int) -> list[tuple[int, float, int]]:
    columns = scores.token_ids, scores.values, scores.ranks
    return list(zip(*[column[row].tolist() for column in columns], strict=True))


def _logprobs(entries: list[tuple[int, float, int]], recipe: Recipe) -> PositionLogprobs:
    codec = recipe.codec
    return {
        id_: Logprob(value, rank, codec.token_text(id_) if codec else None) for id_, value, rank in entries
    }
