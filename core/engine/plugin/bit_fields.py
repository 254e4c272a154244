"""Reads matrices of small integers that a checkpoint packs into 32-bit words, or keeps in bytes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor
from torch.nn import functional

from engine.plugin.checkpoint import Checkpoint
from engine.plugin.weights import Shard

# Whatever their width, this many fields end with a word.
_WHOLE_WORDS = 32
_FIELDS_AT_ONCE = {"cpu": 1 << 20, "cuda": 1 << 24}


def count_words(num_fields: int, bits: int) -> int:
    """Of 32 bits, across which fields may straddle."""
    return -(-num_fields * bits // 32)


def unpack_fields(words: Tensor, bits: int) -> Tensor:
    """Each row of int32 as a stream of fields, lowest bits first, in uint8. The last may be padding."""
    units, unit_bits = words.clone(memory_format=torch.contiguous_format).view(torch.uint8), 8
    if bits == 3:
        # Fields straddle bytes, but not threes of them.
        low, middle, high = (
            functional.pad(units, (0, -units.shape[1] % 3)).int().unflatten(1, (-1, 3)).unbind(2)
        )
        units, unit_bits = low | middle << 8 | high << 16, 24
    fields = [units.byte(), *((units >> shift).byte() for shift in range(bits, unit_bits, bits))]
    return torch.stack(fields, dim=2).flatten(1) & (1 << bits) - 1


@dataclass(frozen=True)
class PackedMatrix:
    """A matrix with a row for each output feature, as a tensor of the checkpoint."""

    name: str
    bits: int
    packed_along: Literal["rows", "columns"]
    """Whether a word holds fields of neighbouring rows or of neighbouring columns."""
    is_transposed: bool
    unpack: Callable[[Tensor, int], Tensor] = unpack_fields
    """Turns rows of words into rows of uint8, given the bits. By default the lowest come first."""

    def read(self, checkpoint: Checkpoint, shard: Shard, device: torch.device) -> Iterator[Tensor]:
        """The shard in uint8, some rows at a time, since that is several times its packed size."""
        rows, columns = shard.rows, shard.columns
        ranges = (self._words(rows), columns) if self.packed_along == "rows" else (rows, self._words(columns))
        words = checkpoint.read(self.name, device, *(reversed(ranges) if self.is_transposed else ranges))
        words = words.T if self.is_transposed else words
        step = _rows_at_once(shard, device)
        for first in range(0, len(rows), step):
            if self.packed_along == "columns":
                yield self._fields(words[first : first + step], columns)
            else:
                own = rows[first : first + step]
                span = self._words(own)
                yield self._fields(words.narrow(0, span.start - ranges[0].start, len(span)).T, own).T

    def _words(self, fields: range) -> range:
        return range(fields.start // _WHOLE_WORDS * self.bits, count_words(fields.stop, self.bits))

    def _fields(self, words: Tensor, fields: range) -> Tensor:
        return self.unpack(words, self.bits).narrow(1, fields.start % _WHOLE_WORDS, len(fields))


@dataclass(frozen=True)
class SignedMatrix:
    """Like a `PackedMatrix`, but with an int8 for each field, counted from the middle code."""

    name: str
    bits: int
    is_transposed: ClassVar = False

    def read(self, checkpoint: Checkpoint, shard: Shard, device: torch.device) -> Iterator[Tensor]:
        step = _rows_at_once(shard, device)
        for first in range(0, len(shard.rows), step):
            signed = checkpoint.read(self.name, device, shard.rows[first : first + step], shard.columns)
            yield signed.view(torch.uint8) + (1 << self.bits - 1)


def _rows_at_once(shard: Shard, device: torch.device) -> int:
    return max(1, _FIELDS_AT_ONCE[device.type] // len(shard.columns))
