"""Components provide traits and require them of one another; no component names another."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from engine.plugin.traits import PLACES_WEIGHTS, RELOCATABLE

if TYPE_CHECKING:
    from engine.plugin.settings import Settings

Kind = Literal["device", "dtype", "model", "layer", "format", "feature"]


@dataclass(frozen=True)
class Requirement:
    """Every other component of the kinds in `of` must have `trait`. With `of=None`, any one must."""

    trait: str
    of: tuple[Kind, ...] | None
    reason: str


@dataclass(frozen=True, kw_only=True)
class Component:
    """One part of an engine. A trait that it does not list is one that it does not support."""

    kind: Kind
    name: str
    traits: frozenset[str] = frozenset()
    requires: tuple[Requirement, ...] = ()
    way_out: str = ""
    """How a user does without it, as the end of a sentence: "set enforce_eager=True"."""

    def __str__(self) -> str:
        return f"{self.kind} {self.name!r}"


@dataclass(frozen=True, kw_only=True)
class Format(Component):
    """A way of storing weights. `quantization=` and a config's `quant_method` may also use an alias."""

    kind: Kind = "format"
    traits: frozenset[str] = frozenset({RELOCATABLE})
    way_out: str = "use a checkpoint in another format"
    aliases: tuple[str, ...] = ()

    def goes_by(self, spelling: object) -> bool:
        return str(spelling).lower() in map(str.lower, (self.name, *self.aliases))


@dataclass(frozen=True, kw_only=True)
class Feature(Component):
    """Something that settings switch on. An optional one only adds speed, so a conflict switches it off."""

    kind: Kind = "feature"
    wanted: Callable[[Settings], bool]
    optional: bool = False


@dataclass(frozen=True)
class Conflict:
    """A requirement that `lacking`, or with None the whole engine, does not meet."""

    demanding: Component
    requirement: Requirement
    lacking: Component | None

    @property
    def parties(self) -> list[Component]:
        return [self.demanding] if self.lacking is None else [self.demanding, self.lacking]

    @property
    def optional_parties(self) -> list[Component]:
        return [party for party in self.parties if isinstance(party, Feature) and party.optional]

    def __str__(self) -> str:
        problem = "nothing provides" if self.lacking is None else f"{self.lacking} lacks"
        return f"{self.demanding} needs {self.requirement.trait}, which {problem}: {self.requirement.reason}"

    def with_fix(self) -> str:
        ways_out = [party.way_out for party in self.parties if party.way_out]
        return f"{self}. To run, {' or '.join(ways_out)}." if ways_out else f"{self}."


class Rivalry(Conflict):
    """Both parties have a trait that only one may have."""

    def __str__(self) -> str:
        trait, reason = self.requirement.trait, self.requirement.reason
        return f"{self.demanding} and {self.lacking} both have {trait}: {reason}"


@dataclass(frozen=True)
class Agreement:
    """What stays on, what was switched off and why, and what cannot be settled."""

    active: list[Component]
    fallbacks: dict[str, Conflict]
    refusals: list[Conflict]


def negotiate(components: Iterable[Component]) -> Agreement:
    """Switch optional features off, one at a time, until no conflict that is left involves one."""
    active = sorted(set(components), key=str)
    fallbacks: dict[str, Conflict] = {}
    while True:
        conflicts = list(find_conflicts(active))
        settleable = [conflict for conflict in conflicts if conflict.optional_parties]
        if not settleable:
            return Agreement(active, fallbacks, conflicts)
        # A conflict between two optional features waits: one of them may have to go for another reason.
        conflict = min(settleable, key=lambda conflict: len(conflict.optional_parties))
        loser = conflict.optional_parties[0]
        active.remove(loser)
        fallbacks[loser.name] = conflict


def find_conflicts(components: Sequence[Component]) -> Iterator[Conflict]:
    for first, second in itertools.combinations(
        (part for part in components if PLACES_WEIGHTS in part.traits), 2
    ):
        yield Rivalry(first, Requirement(PLACES_WEIGHTS, None, "an engine has one placement backend"), second)
    for demanding in components:
        others = [other for other in components if other is not demanding]
        for requirement in demanding.requires:
            if requirement.of is None:
                if not any(requirement.trait in other.traits for other in others):
                    yield Conflict(demanding, requirement, None)
                continue
            for other in others:
                if other.kind in requirement.of and requirement.trait not in other.traits:
                    yield Conflict(demanding, requirement, other)
