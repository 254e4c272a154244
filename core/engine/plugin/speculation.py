"""How a plugin proposes tokens: a `Speculation` in the plan, and its `Proposer` in the front.

The core verifies. After each token of a draft it draws the next one just as it would have without, and goes
on while that is the draft's. So no proposer can change the output.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeAlias, TypeVar

from engine.plugin.plan import Plan

TrackT = TypeVar("TrackT")
Proposal: TypeAlias = list[int] | int
"""A draft, or the length of one that the worker is to draw."""


@dataclass(frozen=True)
class DraftModel:
    options: Mapping[str, object]
    """The core's, such as `model` and `quantization`. The device and the dtype are the engine's."""
    context: int
    """How many tokens its own KV cache holds, for all sequences together."""


@dataclass(frozen=True, kw_only=True)
class Speculation(ABC):
    """Without a `draft_model`, the worker draws drafts from the engine's own model, in its own KV cache.

    The feature's `StepHandler` is then given True for those steps, so that its wrappers can cut corners.
    """

    feature: str
    source: str
    """For the plan: what follows "drafts from"."""
    max_tokens: int
    """Of one draft."""
    draft_model: DraftModel | None = None
    stand_in_bytes: Mapping[str, int] = field(default_factory=dict)
    """By name: what the feature holds on the device for a site, if that lives on the host.

    With any such entries, the feature is switched off unless one of those sites does.
    """
    leaner: Speculation | None = None
    """Taken instead if this one leaves too little memory. It has the same `max_tokens` and `draft_model`.

    `engine_handle_steps` is given the one that was taken.
    """

    @abstractmethod
    def open_proposer(self) -> Proposer[Any]:
        """In the front, for each replica."""

    def advise_on_memory(self, plan: Plan) -> Sequence[str]:
        """The plan does not fit. Ways for the feature to take less, each to follow "To run, "."""
        return ()


@dataclass(frozen=True, slots=True)
class Verdict:
    """How one sequence's draft fared."""

    num_drafted: int
    """Fewer than were proposed, if there was no room for more."""
    num_accepted: int
    is_rejected: bool
    """Whether the model drew something else after those, as opposed to the draft or the answer ending."""


@dataclass(frozen=True, slots=True)
class Outcome:
    """Of a step in which every sequence was decoding."""

    verdicts: Sequence[Verdict]
    """For each sequence, or empty if none had a draft."""
    seconds: float
    draft_seconds: float
    """The part of those in which the worker drew drafts."""
    has_caught_up: bool
    """Whether in that part, a draft model also read earlier tokens that it had not seen."""
    is_plain: bool
    """Whether it ran just as it would have without speculation."""


class Proposer(ABC, Generic[TrackT]):
    """It runs on whichever thread is stepping, and only for steps in which every sequence is decoding."""

    @abstractmethod
    def track(self, token_ids: Sequence[int], max_len: int) -> TrackT:
        """Its record of a sequence. The tokens grow in place, and no draft takes them past `max_len`."""

    @abstractmethod
    def propose(self, tracks: Sequence[TrackT], room: int) -> Sequence[Proposal]:
        """One for each track, of `room` tokens in all; or nothing, so that the step runs as usual.

        Where steps overlap, it is first asked before the last tokens are known. If it proposes anything then,
        the engine waits for them, and asks again.
        """

    def observe(self, tracks: Sequence[TrackT], outcome: Outcome) -> None:
        """Such a step has ended, with drafts or without."""
