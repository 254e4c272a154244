"""The KV pool's pages, the blocks made of them, and the index of those that hold a reusable prefix."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass


@dataclass(eq=False, slots=True)
class Block:
    pages: tuple[int, ...]
    num_users: int = 1
    key: Hashable | None = None


class BlockPool:
    """A page is in use, free, or cached: unused but still in the index, until its space is needed."""

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self.num_available = num_pages
        # Pages from here up have never been used. They go last, so that their memory stays untouched.
        self._next_fresh = 0
        self._recycled: list[int] = []
        # Least recently used first. A hit takes a block out of the middle, which must take constant time.
        self._cached: OrderedDict[Block, None] = OrderedDict()
        self._expendable: OrderedDict[Block, None] = OrderedDict()
        self._index: dict[Hashable, Block] = {}

    def census(self) -> tuple[int, int, int]:
        """The pages in use, cached and free, each counted where it is kept."""
        return (
            self.num_pages - self.num_available,
            sum(len(block.pages) for block in (*self._cached, *self._expendable)),
            len(self._recycled) + self.num_pages - self._next_fresh,
        )

    def allocate(self, num_blocks: int, pages_per_block: int) -> list[Block]:
        recycled, num_pages = self._recycled, num_blocks * pages_per_block
        if (num_fresh := min(num_pages - len(recycled), self.num_pages - self._next_fresh)) > 0:
            recycled += range(self._next_fresh, self._next_fresh + num_fresh)
            self._next_fresh += num_fresh
        while len(recycled) < num_pages:
            self._evict((self._expendable or self._cached).popitem(last=False)[0])
        num_left = len(recycled) - num_pages
        pages = iter(recycled[num_left:])
        del recycled[num_left:]
        self.num_available -= num_pages
        return list(map(Block, zip(*[pages] * pages_per_block, strict=True)))

    def find(self, key: Hashable) -> Block | None:
        return self._index.get(key)

    def share(self, block: Block) -> None:
        if not block.num_users:
            self._take_out(block)
            self.num_available -= len(block.pages)
        block.num_users += 1

    def publish(self, block: Block, key: Hashable) -> None:
        if (twin := self._index.get(key)) is not None:
            if twin.num_users:
                return
            # The block in use will outlast the one that has been waiting for its eviction.
            self._take_out(twin)
            self._evict(twin)
        self._index[key], block.key = block, key

    def release(self, block: Block, expendable: bool = False) -> None:
        """Expendable blocks are evicted before all others."""
        block.num_users -= 1
        if block.num_users:
            return
        self.num_available += len(block.pages)
        if block.key is None:
            self._recycled += block.pages
        else:
            (self._expendable if expendable else self._cached)[block] = None

    def forget_prefixes(self) -> None:
        for block in (*self._cached, *self._expendable):
            self._evict(block)
        self._cached.clear()
        self._expendable.clear()
        for block in self._index.values():
            block.key = None
        self._index.clear()

    def _evict(self, block: Block) -> None:
        del self._index[block.key]
        self._recycled += block.pages

    def _take_out(self, block: Block) -> None:
        del (self._cached if block in self._cached else self._expendable)[block]
