"""Logprobs and ranks of given tokens, and of the most likely ones."""

from collections.abc import Callable

import torch
from torch import Tensor

from engine.runtime.messages import Scores

# Rows are scored in chunks, so that a long prompt's logits never exist all at once.
_CHUNK_LOGITS = 1 << 24


class PendingScores:
    """Scores on their way to the host."""

    def __init__(
        self,
        logits_of: Callable[[slice], Tensor],
        token_ids: Tensor,
        num_top: int,
        vocab_size: int,
        normalize: bool,
    ) -> None:
        self._chunks = []
        chunk_rows = max(1, _CHUNK_LOGITS // vocab_size)
        for start in range(0, len(token_ids), chunk_rows):
            rows = slice(start, start + chunk_rows)
            values = logits_of(rows).log_softmax(1) if normalize else logits_of(rows)
            parts = _score(values, token_ids[rows], num_top)
            self._chunks.append([part.to("cpu", non_blocking=True) for part in parts])

    def result(self) -> Scores:
        """Only once the device has caught up."""
        token_ids, values, ranks = (torch.cat(parts).numpy() for parts in zip(*self._chunks, strict=True))
        return Scores(token_ids, values, ranks)


def _score(values: Tensor, token_ids: Tensor, num_top: int) -> tuple[Tensor, Tensor, Tensor]:
    given = values.gather(1, token_ids.long())
    given_ranks = [
        (values > column[:, None]).sum(1, keepdim=True, dtype=torch.int32) + 1 for column in given.T
    ]
    top = values.topk(num_top)
    top_ranks = torch.arange(1, num_top + 1, dtype=torch.int32, device=values.device).expand(len(values), -1)
    return (
        torch.cat([token_ids, top.indices.int()], 1),
        torch.cat([given, top.values], 1),
        torch.cat([*given_ranks, top_ranks], 1),
    )
