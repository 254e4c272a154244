"""Where an event loop's work on text runs, so that a large piece delays neither streams nor small pieces."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
# In characters or tokens. The first takes less time than handing it to a thread.
_SMALL, _LARGE = 2000, 100_000
# What a dict or a list counts for, beside its content.
_CONTAINER = 50
# One at a time, because tokenizing takes over a hundred bytes for each character.
_large_chores = ThreadPoolExecutor(1, thread_name_prefix="engine-text")


async def run_chore(size: int, work: Callable[[], T]) -> T:
    if size < _SMALL:
        return work()
    return await asyncio.get_running_loop().run_in_executor(_large_chores if size >= _LARGE else None, work)


def size_of(value: object) -> int:
    """Roughly, of prompts or messages. It stops counting once they are large."""
    size, pending = 0, [value]
    while pending and size < _LARGE:
        if isinstance(item := pending.pop(), str):
            size += len(item)
        elif isinstance(item, Mapping | list | tuple):
            size += _CONTAINER + len(item)
            parts: Iterable[object] = item.values() if isinstance(item, Mapping) else item
            is_token_ids = not isinstance(item, Mapping) and item and isinstance(item[0], int)
            if size < _LARGE and not is_token_ids:
                pending += parts
    return size
