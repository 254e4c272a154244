"""Gives out the slots of layers that keep one state for a whole sequence, and leaves snapshots in them.

Such a state cannot be rewound, so a prefix is reusable only where one was kept. Keeping one copies nothing:
a chunk ends there, and the next chunk reads that slot and writes another.

Slots are few, so a conversation gives up first the snapshots that it has outgrown. It keeps its latest, and
the one before a tool loop: templates drop a loop's reasoning once the user speaks again.
"""

from collections.abc import Iterable

from engine.scheduling.block_pool import Block, BlockPool
from engine.scheduling.sequence import Sequence, StateTrail, Turn

LEAST_SNAPSHOT_BLOCKS = 4
"""A snapshot takes a slot and a step, so it must save computing this many."""
NO_STATE = -1


class StateKeeper:
    """A snapshot has the key of the block that it follows."""

    def __init__(self, num_slots: int, block_size: int, takes_snapshots: bool) -> None:
        self.pool = BlockPool(num_slots)
        self._block_size, self._takes_snapshots = block_size, takes_snapshots
        self._turns: list[Turn | None] = [None] * num_slots

    def has_room(self, sequence: Sequence, start: int) -> bool:
        snapshot = self._snapshot_at(sequence, start)
        return self.pool.num_available > (snapshot is not None and not snapshot.num_users)

    def admit(self, sequence: Sequence, start: int, fork: int) -> None:
        """Up to `fork`, an earlier sequence had the same tokens."""
        if snapshot := self._snapshot_at(sequence, start):
            self.pool.share(snapshot)
        stops = self._choose_stops(sequence, start, fork) if self._takes_snapshots else {}
        tokens, before = sequence.token_ids, self._turns[snapshot.pages[0]] if snapshot else None
        keeps_cue = before is not None and tokens[start : start + len(before.cue)] == before.cue
        # A prompt's last token may merge with what follows it.
        turns = {stop: Turn(tokens[stop:-1], keeps_cue) for stop, is_own in stops.items() if is_own}
        outgrown = snapshot if before and (before.is_provisional or not keeps_cue) else None
        held = {start: snapshot} if snapshot else {}
        sequence.trail = StateTrail(snapshot, self._allocate(), list(stops), held, turns, outgrown)

    def advance(self, trail: StateTrail, end: int) -> tuple[int, int, int]:
        """Where a chunk that could reach `end` does end, the slot that it reads, and the one it writes."""
        source, target = trail.source, trail.target
        trail.source = target
        while trail.stops and trail.stops[0] <= end:
            stop = trail.stops.pop(0)
            # The last stop saves the most, so earlier ones leave it a slot.
            if self.pool.num_available > bool(trail.stops):
                end, trail.snapshots[stop], trail.target = stop, target, self._allocate()
        return end, source.pages[0] if source else NO_STATE, target.pages[0]

    def record(self, sequence: Sequence, trail: StateTrail, num_written_tokens: int) -> None:
        for position in [each for each in trail.snapshots if each < num_written_tokens]:
            passed = trail.snapshots.pop(position)
            has_successor = bool(trail.snapshots or trail.stops)
            self.pool.release(passed, expendable=passed is trail.outgrown and has_successor)
        if snapshot := trail.snapshots.get(num_written_tokens):
            self._turns[snapshot.pages[0]] = trail.turns.get(num_written_tokens)
            self.pool.publish(snapshot, self._key_at(sequence, num_written_tokens))

    def release(self, trail: StateTrail) -> None:
        for block in (*trail.snapshots.values(), trail.target):
            self.pool.release(block)

    def _choose_stops(self, sequence: Sequence, start: int, fork: int) -> dict[int, bool]:
        """Positions, and whether each is of use to this conversation alone.

        Others share the first message, and this one's next turn all but the reply. Templates rewrite a
        reply, dropping its reasoning for one, and so no snapshot is taken within it.
        """
        tokens, size = sequence.token_ids, self._block_size

        def find_message_end(positions: Iterable[int]) -> int:
            return next((each + 1 for each in positions if tokens[each] in sequence.message_end_ids), 0)

        # The last token is always computed.
        last, least = len(tokens) - 1, LEAST_SNAPSHOT_BLOCKS * size
        first_end = find_message_end(range(least - 1, last))
        last_end = find_message_end(reversed(range(start, last)))
        shared, stops = [first_end // size * size, fork], [start]
        for position in sorted([*shared, last_end // size * size, last // size * size]):
            if position >= stops[-1] + least:
                stops.append(position)
        return {stop: stop not in shared for stop in stops[1:]}

    def _snapshot_at(self, sequence: Sequence, position: int) -> Block | None:
        return self.pool.find(self._key_at(sequence, position)) if position else None

    def _key_at(self, sequence: Sequence, position: int) -> bytes:
        return sequence.block_keys[position // self._block_size - 1]

    def _allocate(self) -> Block:
        return self.pool.allocate(1, 1)[0]
