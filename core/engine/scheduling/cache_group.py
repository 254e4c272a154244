"""The layers whose caches keep the same positions."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CacheGroup:
    """A *block* holds `block_size` positions for all of a group's layers, and is made of *pages*.

    Pages are equal in size, so groups share one pool, and each takes what the traffic calls for.
    """

    num_layers: int
    window: int | None
    """How many keys a token sees, its own included. None for all."""
    block_size: int
    pages_per_block: int

    def first_block(self, position: int) -> int:
        """The earliest block that the token at this position reads."""
        return max(position - self.window + 1, 0) // self.block_size if self.window else 0

    def most_blocks(self, num_tokens: int, chunk_tokens: int) -> int:
        """The most that a sequence of this length needs at once, if it runs in chunks of this size."""
        if self.window:
            # The first key that a chunk sees may be the last of its block.
            num_tokens = min(num_tokens, self.block_size - 1 + self.window - 1 + chunk_tokens)
        return -(-num_tokens // self.block_size)
