"""The KV blocks, with their reference counts and the index of those that hold a reusable prefix."""

from collections import OrderedDict
from collections.abc import Iterable


class BlockPool:
    """A block is in use, free, or cached: unused but still in the index, until its space is needed."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        # Blocks from here up have never been used. They go last, so that their memory stays untouched.
        self._next_fresh = 0
        self._recycled: list[int] = []
        self._num_users: dict[int, int] = {}
        # Least recently used first. A hit takes a block out of the middle, which must take constant time.
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def num_available(self) -> int:
        return self.num_blocks - len(self._num_users)

    def census(self) -> tuple[int, int, int]:
        """The blocks in use, cached and free, each counted where it is kept."""
        return (
            len(self._num_users),
            len(self._cached),
            len(self._recycled) + self.num_blocks - self._next_fresh,
        )

    def allocate(self) -> int:
        if self._recycled:
            block = self._recycled.pop()
        elif self._next_fresh < self.num_blocks:
            block = self._next_fresh
            self._next_fresh += 1
        else:
            block, _ = self._cached.popitem(last=False)
            del self._block_of[self._key_of.pop(block)]
        self._num_users[block] = 1
        return block

    def find(self, key: bytes) -> int | None:
        return self._block_of.get(key)

    def is_in_use(self, block: int) -> bool:
        return block in self._num_users

    def share(self, block: int) -> None:
        self._cached.pop(block, None)
        self._num_users[block] = self._num_users.get(block, 0) + 1

    def publish(self, block: int, key: bytes) -> None:
        if self._block_of.setdefault(key, block) == block:
            self._key_of[block] = key

    def release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if num_others := self._num_users.pop(block) - 1:
                self._num_users[block] = num_others
            elif block in self._key_of:
                self._cached[block] = None
            else:
                self._recycled.append(block)

    def forget_prefixes(self) -> None:
        self._recycled.extend(self._cached)
        self._cached.clear()
        self._block_of.clear()
        self._key_of.clear()
