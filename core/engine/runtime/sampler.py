"""From hidden states to tokens and logprobs, without waiting for the device."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from engine.plugin import Batch, Model, Target
from engine.plugin.core_options import LogprobsMode
from engine.runtime.masking import MaskTable
from engine.runtime.messages import Edits, Sampled, Sampling, Scoring
from engine.runtime.scoring import PendingScores
from engine.runtime.transfer import upload


@dataclass
class PendingSamples:
    """A step's results on their way to the host."""

    token_ids: Tensor | None = None
    sample_scores: PendingScores | None = None
    prompt_scores: PendingScores | None = None
    arrival: torch.cuda.Event | None = None

    def wait(self) -> Sampled:
        if self.arrival is not None:
            self.arrival.synchronize()
        return Sampled(
            [] if self.token_ids is None else self.token_ids.tolist(),
            self.sample_scores.result() if self.sample_scores else None,
            self.prompt_scores.result() if self.prompt_scores else None,
        )


class Sampler:
    def __init__(
        self, model: Model, target: Target, logprobs_mode: LogprobsMode, max_num_samples: int
    ) -> None:
        self._model, self._target = model, target
        self._scores_raw = logprobs_mode.startswith("raw")
        self._normalizes = logprobs_mode.endswith("logprobs")
        self._masks = MaskTable(max_num_samples, model.vocab_size, target)

    def sample(
        self, hidden: Tensor, batch: Batch, sampling: Sampling
    ) -> tuple[Tensor | None, PendingSamples]:
        """The drawn tokens on the device, if any, and everything that the front will get."""
        token_ids, pending = None, PendingSamples()
        if len(sampling.rows):
            token_ids, pending.sample_scores = self._draw(hidden, batch, sampling)
            pending.token_ids = token_ids.to("cpu", non_blocking=True)
        if sampling.prompt_scoring:
            pending.prompt_scores = self._score_prompts(hidden, batch, sampling.prompt_scoring)
        if self._target.device.type == "cuda":
            pending.arrival = torch.cuda.Event()
            pending.arrival.record()
        return token_ids, pending

    def _draw(self, hidden: Tensor, batch: Batch, sampling: Sampling) -> tuple[Tensor, PendingScores | None]:
        kernels, device = self._target.kernels, self._target.device
        knobs, scoring = sampling.knobs, sampling.sample_scoring
        rows, temperature, cutoffs, noise_keys, *masks = upload(
            device,
            sampling.rows,
            knobs["temperature"],
            np.full(len(knobs), -np.inf, np.float32),
            knobs["noise_key"].copy().view(np.int32).reshape(-1, 2),
            *(sampling.masks.arrays if sampling.masks else ()),
        )
        raw = logits = self._logits(hidden, batch, rows)
        if (sampling.edits or masks) and scoring and self._scores_raw:
            logits = raw.clone()
        if sampling.edits:
            _edit(logits, sampling.edits)
        if masks:
            self._masks.apply(logits, *masks)

        uses_top_k, uses_top_p = knobs["top_k"].any(), knobs["top_p"].min() < 1
        if uses_top_k or uses_top_p or knobs["min_p"].any():
            min_p, top_k, top_p = upload(device, knobs["min_p"], knobs["top_k"], knobs["top_p"])
            cutoffs = kernels.cutoffs(
                logits, temperature, min_p, top_k if uses_top_k else None, top_p if uses_top_p else None
            )
        # Ranks that drew different tokens, for a sum rounded otherwise, would go on to corrupt the cache.
        token_ids = batch.peers.follow_first(kernels.draw(logits, temperature, cutoffs, noise_keys))
        if scoring is None:
            return token_ids, None

        scored, scored_ids = upload(device, scoring.rows, scoring.token_ids)
        scored_ids[:, 0] = token_ids[scored].clamp(min=0)

        def logits_of(chunk: slice) -> Tensor:
            samples = scored[chunk]
            if self._scores_raw:
                return raw[samples]
            edited, divisor = logits[samples], temperature[samples, None]
            kept = edited.masked_fill(edited < cutoffs[samples, None], -torch.inf)
            return kept / divisor.where(divisor > 0, 1)

        vocab_size = self._model.vocab_size
        return token_ids, PendingScores(logits_of, scored_ids, scoring.num_top, vocab_size, self._normalizes)

    def _score_prompts(self, hidden: Tensor, batch: Batch, scoring: Scoring) -> PendingScores:
        rows, token_ids = upload(self._target.device, scoring.rows, scoring.token_ids)

        def logits_of(chunk: slice) -> Tensor:
            return self._logits(hidden, batch, rows[chunk])

        return PendingScores(logits_of, token_ids, scoring.num_top, self._model.vocab_size, self._normalizes)

    def _logits(self, hidden: Tensor, batch: Batch, rows: Tensor) -> Tensor:
        return self._model.logits(hidden.index_select(0, rows), replace(batch, output_rows=rows)).float()


def _edit(logits: Tensor, edits: Edits) -> None:
    cells, device = logits.view(-1), logits.device
    if len(edits.allowed):
        samples, allowed = upload(device, edits.restricted_samples, edits.allowed)
        kept = cells[allowed]
        logits.index_fill_(0, samples, -torch.inf)
        cells.index_copy_(0, allowed, kept)
    if len(edits.biases.indices):
        cells.index_add_(0, *upload(device, edits.biases.indices, edits.biases.values))
    if len((repeated := edits.repetition_penalties).indices):
        indices, penalties = upload(device, repeated.indices, repeated.values)
        seen = cells[indices]
        cells.index_copy_(0, indices, torch.where(seen < 0, seen * penalties, seen / penalties))
    if len(edits.offsets.indices):
        cells.index_add_(0, *upload(device, edits.offsets.indices, edits.offsets.values))
