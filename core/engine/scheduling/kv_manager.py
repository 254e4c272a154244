"""Gives sequences their blocks, sharing those of equal prefixes."""

from array import array
from hashlib import blake2b

from engine.scheduling.block_pool import BlockPool
from engine.scheduling.sequence import Sequence


class KVManager:
    def __init__(self, num_blocks: int, block_size: int, caches_prefixes: bool) -> None:
        self.pool = BlockPool(num_blocks)
        self.block_size = block_size
        self._caches_prefixes = caches_prefixes
        # Keys of prompt blocks that a running sequence has yet to write.
        self._promised: set[bytes] = set()

    def find_prefix(self, sequence: Sequence) -> list[int] | None:
        """The written blocks that a sequence can start from, or None if waiting will bring it more."""
        if not (self._caches_prefixes and sequence.reuses_prefix):
            return []
        # The last token is always computed, because its logits are needed.
        num_reusable = (len(sequence.token_ids) - 1) // self.block_size
        blocks: list[int] = []
        for key in self._keys(sequence, num_reusable)[:num_reusable]:
            if (block := self.pool.find(key)) is None:
                return None if key in self._promised else blocks
            blocks.append(block)
        return blocks

    def admit(self, sequence: Sequence, prefix: list[int], num_spare: int) -> bool:
        """Give a sequence room for all its known tokens, if that leaves `num_spare` blocks available."""
        num_new = -(-len(sequence.token_ids) // self.block_size) - len(prefix)
        num_revived = sum(not self.pool.is_in_use(block) for block in prefix)
        if num_new + num_revived + num_spare > self.pool.num_available:
            return False
        for block in prefix:
            self.pool.share(block)
        sequence.blocks.extend(prefix)
        sequence.blocks.extend(self.pool.allocate() for _ in range(num_new))
        sequence.num_published_blocks = len(prefix)
        sequence.num_scheduled_tokens = len(prefix) * self.block_size
        if self._caches_prefixes:
            keys = self._keys(sequence, len(sequence.token_ids) // self.block_size)
            self._promised.update(keys[len(prefix) :])
        return True

    def publish(self, sequence: Sequence, num_written_tokens: int) -> None:
        """Offer the blocks that are now full to other sequences."""
        num_full = num_written_tokens // self.block_size
        if self._caches_prefixes and num_full > sequence.num_published_blocks:
            keys = self._keys(sequence, num_full)
            for index in range(sequence.num_published_blocks, num_full):
                self.pool.publish(sequence.blocks[index], keys[index])
                self._promised.discard(keys[index])
            sequence.num_published_blocks = num_full

    def release(self, sequence: Sequence) -> None:
        self._promised.difference_update(sequence.block_keys[sequence.num_published_blocks :])
        # The tail is evicted first: it is of no use without the blocks before it.
        self.pool.release(reversed(sequence.blocks))
        del sequence.blocks[:]

    def _keys(self, sequence: Sequence, num_blocks: int) -> list[bytes]:
        """At least that many keys. Each covers its own block, all those before it, and the salt."""
        keys, size = sequence.block_keys, self.block_size
        for index in range(len(keys), num_blocks):
            parent = keys[-1] if keys else blake2b(sequence.salt, digest_size=16, person=b"salt").digest()
            tokens = array("i", sequence.token_ids[index * size : (index + 1) * size])
            keys.append(blake2b(parent + tokens.tobytes(), digest_size=16).digest())
        return keys
