"""A file's metadata and its table of tensors. `gguf.GGUFReader` would take 11 s for a large vocabulary."""

import itertools
import math
import struct
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType

from engine.plugin import CheckpointError, UnsupportedError
from engine_gguf.container.files import MAGIC, File

# Each is several times what the largest known files have.
MOST_HEADER_BYTES, MOST_ENTRIES, MOST_ITEMS = 128 << 20, 1 << 16, 1 << 22
_MOST_AXES, _LONGEST_NAME = 4, (1 << 16) - 1
_FIRST_READ_BYTES = 1 << 20
_LENGTH = struct.Struct("<Q")
_STRING, _ARRAY = GGUFValueType.STRING, GGUFValueType.ARRAY
_NUMBERS: dict[int, str] = {
    GGUFValueType.BOOL: "?",
    **{
        each: np.dtype(each.name.lower()).newbyteorder("<").str
        for each in GGUFValueType
        if "INT" in each.name or "FLOAT" in each.name
    },
}


@dataclass(frozen=True)
class StoredTensor:
    name: str
    shape: tuple[int, ...]
    """In torch's order, which is the file's reversed."""
    type_name: str
    file: File
    offset: int

    @property
    def row_bytes(self) -> int:
        columns, num_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[self.type_name]]
        return self.shape[-1] // columns * num_bytes

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    """Plain numbers and strings, and lists of them."""
    tensors: list[StoredTensor]
    files: list[File]


def read_header(file: File) -> Header:
    """Checks that the tensors lie apart, and inside the file."""
    reader = _Reader(file)
    reader.check_signature()
    num_tensors, num_entries = reader.count("tensors", MOST_ENTRIES), reader.count("entries", MOST_ENTRIES)
    metadata: dict[str, Any] = {}
    for _ in range(num_entries):
        if (key := reader.name()) in metadata:
            reader.refuse(f"it has {key} twice")
        metadata[key] = reader.value(key)
    rows = [reader.tensor() for _ in range(num_tensors)]

    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment.bit_count() != 1 or alignment < 0:
        reader.refuse(f"its general.alignment is {alignment!r:.40}, not a power of two")
    start = reader.position + -reader.position % alignment
    tensors = [StoredTensor(name, shape, kind, file, start + offset) for name, shape, kind, offset in rows]
    for tensor in tensors:
        if (end := tensor.offset + tensor.nbytes) > file.size:
            reader.cut_short(f"tensor {tensor.name} ends at byte {end:,}")
        if tensor.offset % alignment:
            reader.refuse(f"tensor {tensor.name} is not aligned")
    for first, second in itertools.pairwise(sorted(tensors, key=lambda tensor: tensor.offset)):
        if first.offset + first.nbytes > second.offset:
            reader.refuse(f"tensors {first.name} and {second.name} overlap")
    return Header(metadata, tensors, [file])


class _Reader:
    def __init__(self, file: File) -> None:
        self._file, self._buffer, self._items_left = file, b"", MOST_ITEMS
        self.position = 0

    def check_signature(self) -> None:
        name = self._file.name
        self._fill(min(self._file.size, _FIRST_READ_BYTES))
        if self._buffer.startswith(b"version https://git-lfs"):
            raise CheckpointError(f"{name} is a Git LFS pointer, not the model. Run `git lfs pull`.")
        if self._take(len(MAGIC)) != MAGIC:
            raise CheckpointError(
                f"{name} is not a GGUF file: it starts with {self._buffer[:16]!r}. Download it again, or "
                "if it is in one of llama.cpp's older formats, convert it."
            )
        if (version := self._integer(4)) not in (2, 3):
            is_swapped = version in (2 << 24, 3 << 24)
            raise UnsupportedError(
                f"{name} is {'big-endian' if is_swapped else f'in version {version} of GGUF'}. "
                "Use a little-endian file in version 2 or 3."
            )

    def count(self, what: str, most: int, num_bytes: int = 8) -> int:
        if (count := self._integer(num_bytes)) > most:
            self.refuse(f"it claims {count:,} {what}, and the limit is {most:,}")
        return count

    def name(self) -> str:
        name = self._take(self.count("bytes for a name", _LONGEST_NAME)).decode(errors="replace")
        if not (name and name.isprintable()):
            self.refuse(f"it has the name {name!r:.60}")
        return name

    def value(self, key: str) -> Any:
        kind = self._integer(4)
        if is_array := kind == _ARRAY:
            kind, count = self._integer(4), self.count(f"more items for {key}", self._items_left)
            self._items_left -= count
        else:
            count = 1
        if kind == _STRING:
            return self._strings(count) if is_array else self._strings(1)[0]
        if kind == _ARRAY:
            raise UnsupportedError(
                f"{self._file.name} has lists within lists in {key}, which llama.cpp does not read either. "
                "Use another conversion of the model."
            )
        if kind not in _NUMBERS:
            self.refuse(f"{key} has values of the unknown type {kind}")
        dtype = np.dtype(_NUMBERS[kind])
        numbers = np.frombuffer(self._take(count * dtype.itemsize), dtype)
        if is_array:
            return numbers.tolist()
        # The shortest decimal that gives this float32 is what the converter was given.
        return float(str(numbers[0])) if dtype.kind == "f" else numbers[0].item()

    def tensor(self) -> tuple[str, tuple[int, ...], str, int]:
        name = self.name()
        sizes = [self._integer(8) for _ in range(self.count(f"axes for {name}", _MOST_AXES, 4))] or [1]
        number, offset = self._integer(4), self._integer(8)
        if number not in GGML_QUANT_SIZES:
            raise UnsupportedError(
                f"Tensor {name} of {self._file.name} has the unknown type {number}. Use another quantization "
                "of the model, such as Q4_K_M."
            )
        kind = GGMLQuantizationType(number)
        if not all(sizes) or sizes[0] % GGML_QUANT_SIZES[kind][0]:
            self.refuse(f"tensor {name} has the sizes {sizes}, which are not whole blocks of {kind.name}")
        return name, tuple(reversed(sizes)), kind.name, offset

    def refuse(self, reason: str) -> NoReturn:
        raise CheckpointError(f"{self._file.name} is damaged: {reason}. Download or convert it again.")

    def cut_short(self, reason: str) -> NoReturn:
        raise CheckpointError(
            f"{self._file.name} is truncated: {reason}, but it has {self._file.size:,} bytes. "
            "Download or convert it again."
        )

    def _strings(self, count: int) -> list[str]:
        """Vocabularies go through this loop, so it calls no method of ours while the buffer lasts."""
        strings, buffer, end = [], self._buffer, self.position
        for _ in range(count):
            if (start := end + _LENGTH.size) > len(buffer):
                buffer = self._fill(start)
            if (end := start + _LENGTH.unpack_from(buffer, end)[0]) > len(buffer):
                buffer = self._fill(end)
            strings.append(buffer[start:end].decode("utf-8", "replace"))
        self.position = end
        return strings

    def _integer(self, num_bytes: int) -> int:
        return int.from_bytes(self._take(num_bytes), "little")

    def _take(self, num_bytes: int) -> bytes:
        self.position += num_bytes
        return self._fill(self.position)[self.position - num_bytes : self.position]

    def _fill(self, end: int) -> bytes:
        if end > MOST_HEADER_BYTES:
            self.refuse(f"its header claims {end:,} bytes, and the limit is {MOST_HEADER_BYTES:,}")
        if end > self._file.size:
            self.cut_short(f"its header goes on to byte {end:,}")
        if end > (held := len(self._buffer)):
            more = bytearray(min(max(end, 4 * held), self._file.size, MOST_HEADER_BYTES) - held)
            self._file.read_into(memoryview(more), held)
            self._buffer += more
        return self._buffer
