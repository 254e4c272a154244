"""One stream of tokens, as the scheduler sees it."""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from engine.scheduling.block_pool import Block
from engine.scheduling.cache_group import CacheGroup


@dataclass(eq=False, slots=True)
class BlockTable:
    """A sequence's blocks in one cache group, from block number `first` on."""

    group: CacheGroup
    first: int
    blocks: list[Block] = field(default_factory=list)
    pages: "array[int]" = field(default_factory=lambda: array("i"))
    """Those blocks' pages, end to end, ready to be sent with a step."""

    @property
    def end(self) -> int:
        return self.first + len(self.blocks)

    def extend(self, blocks: list[Block]) -> None:
        self.blocks += blocks
        self.pages.fromlist([page for block in blocks for page in block.pages])

    def drop_before(self, first: int) -> list[Block]:
        dropped = self.blocks[: first - self.first]
        del self.blocks[: len(dropped)], self.pages[: len(dropped) * self.group.pages_per_block]
        self.first = first
        return dropped


class Turn(NamedTuple):
    """What is known of a snapshot near a prompt's end."""

    cue: list[int]
    """The rest of that prompt."""
    is_provisional: bool
    """The prompt kept the cue of the turn before, as a tool loop does. A template may later rewrite both."""


@dataclass(eq=False, slots=True)
class StateTrail:
    """A sequence's slots, in a model whose layers keep states."""

    source: Block | None
    """What its next chunk reads, unless that is the first."""
    target: Block
    stops: list[int]
    """The positions ahead at which it would leave a snapshot."""
    snapshots: dict[int, Block]
    """By position, those that a step has yet to write or to read."""
    turns: dict[int, Turn]
    """By position. Other stops are for the sake of other conversations."""
    outgrown: Block | None
    """The snapshot that it starts from, if its own will take that one's place."""


@dataclass(eq=False, slots=True)
class Sequence:
    """A sequence has tokens known and tokens computed, and each step spends its budget closing that gap."""

    token_ids: list[int]
    """The prompt and the confirmed output."""
    max_len: int
    salt: bytes = b""
    """Whatever changes the KV cache besides the tokens. Only equal salts share prefixes."""
    reuses_prefix: bool = True
    message_end_ids: frozenset[int] = frozenset()

    num_scheduled_tokens: int = 0
    """Computed, or in a step that is in flight."""
    num_cached_tokens: int | None = None
    """What the prefix cache supplied when the sequence first ran."""
    pending_sample: int | None = None
    """While its next token is known only to the worker: its place among that step's samples."""
    num_steps_in_flight: int = 0
    finished: bool = False

    tables: tuple[BlockTable, ...] = ()
    """While it holds blocks, one for each cache group."""
    trail: StateTrail | None = None
    num_mapped_tokens: int = 0
    """The position up to which all its tables reach."""
    block_keys: list[bytes] = field(default_factory=list)
    num_published_blocks: int = 0
    num_shareable_blocks: int = 0
    forks: tuple[int, ...] = ()
    """Positions at which other sequences are likely to part from this one."""

    def forget_cache(self) -> None:
        """The pool is gone, and so are the steps in flight."""
        self.tables, self.trail, self.pending_sample = (), None, None
        self.num_steps_in_flight = self.num_scheduled_tokens = 0

    @property
    def num_known_tokens(self) -> int:
        return len(self.token_ids) + (self.pending_sample is not None)
