"""The two kinds of file that hold a Hugging Face model's weights: safetensors, and torch's pickles."""

import errno
import itertools
import json
import mmap
import os
import pickle
import zipfile
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import ClassVar, NoReturn

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from engine.errors import CheckpointError, first_line
from engine.plugin.checkpoint import Index, TensorInfo

__all__ = ["read_whole"]

_LFS_POINTER, _ZIP, _PICKLE = b"version https://git-lfs", b"PK", b"\x80"
_RESAVE = "Save the model again with save_pretrained."
# A safetensors file starts with its header's length. Most headers come with the first read.
_LENGTH_BYTES, _FIRST_READ_BYTES, _MOST_HEADER_BYTES = 8, 2**17, 10**8
_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
}


class WeightFile(ABC):
    """An open file. Dropping it and its views closes it."""

    usual_name: ClassVar[str]
    name_pattern: ClassVar[str]
    is_mapped = True
    """As a whole, so that the pages which were read stay until it is closed."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @abstractmethod
    def list_tensors(self) -> list[TensorInfo]: ...

    @abstractmethod
    def view(self, name: str, index: Index) -> Tensor:
        """It may share the file's memory."""


class SafetensorsFile(WeightFile):
    usual_name, name_pattern = "model.safetensors", "*.safetensors"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        try:
            try:
                self._file = safe_open(path, "pt")
            except RuntimeError:
                # Linux refuses torch's kind of mapping for a file that is larger than the memory.
                self._file, self.is_mapped = safe_open(path, "pt", backend="pread"), False
        except SafetensorError as error:
            _fail(path, error)
        except OSError as error:
            raise CheckpointError(f"{path} cannot be read: {error}.") from error

    def list_tensors(self) -> list[TensorInfo]:
        parts = {name: self._file.get_slice(name) for name in self._file.offset_keys()}
        return [_describe(name, part.get_shape(), part.get_dtype()) for name, part in parts.items()]

    def view(self, name: str, index: Index) -> Tensor:
        if not self.is_mapped:
            return self._map_alone(name)[index]
        try:
            tensor: Tensor = self._file.get_slice(name)[index] if index else self._file.get_tensor(name)
        except SafetensorError as error:
            _fail(self.path, error)
        return tensor

    def _map_alone(self, name: str) -> Tensor:
        """The library would read all of it for each slice, such as all experts for each one."""
        info, start = self._places[name]
        if not info.nbytes:
            return torch.empty(info.shape, dtype=info.dtype, device="cpu")
        lead = start % mmap.ALLOCATIONGRANULARITY
        with self.path.open("rb") as file:
            pages = mmap.mmap(file.fileno(), lead + info.nbytes, access=mmap.ACCESS_COPY, offset=start - lead)
        return torch.frombuffer(pages, dtype=info.dtype, offset=lead).view(info.shape)

    @cached_property
    def _places(self) -> dict[str, tuple[TensorInfo, int]]:
        """The library has checked that the tensors fill the end of the file, without holes."""
        infos = self.list_tensors()
        sizes = [info.nbytes for info in infos]
        starts = itertools.accumulate(sizes, initial=self.path.stat().st_size - sum(sizes))
        return {info.name: (info, start) for info, start in zip(infos, starts, strict=False)}


class PickleFile(WeightFile):
    usual_name, name_pattern = "pytorch_model.bin", "*model*.bin"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        try:
            self.is_mapped = _is_plain_zip(path)
        except Exception as error:
            _fail(path, error)
        self._tensors = _load_pickle(path, self.is_mapped)

    def list_tensors(self) -> list[TensorInfo]:
        return [TensorInfo(name, tuple(tensor.shape), tensor.dtype) for name, tensor in self._tensors.items()]

    def view(self, name: str, index: Index) -> Tensor:
        return self._tensors[name][index]

    def shared_names(self) -> set[str]:
        """Of tensors that the file lists under several names, as it does a tied embedding."""
        places = {name: (each.data_ptr(), each.shape, each.stride()) for name, each in self._tensors.items()}
        counts = Counter(places.values())
        return {name for name, place in places.items() if counts[place] > 1}


def read_whole(path: Path) -> Mapping[str, Tensor]:
    """For a file of either kind that someone may be saving over. Mapped, that would kill the process."""
    if not path.match(SafetensorsFile.name_pattern):
        return _load_pickle(path, is_mapped=False)
    try:
        return safetensors.torch.load(path.read_bytes())
    except (OSError, SafetensorError) as error:
        _fail(path, error)
    except KeyError as error:
        raise CheckpointError(f"{path} holds a tensor of the unsupported dtype {error}.") from error


def parse_safetensors_header(read_start: Callable[[int], bytes]) -> list[TensorInfo] | None:
    """Of a file that is elsewhere, or None if it has none. Its offsets are checked once it is here."""
    start = read_start(_FIRST_READ_BYTES)
    if (length := int.from_bytes(start[:_LENGTH_BYTES], "little")) > _MOST_HEADER_BYTES:
        return None
    if (end := _LENGTH_BYTES + length) > len(start):
        start = read_start(end)
    try:
        header = json.loads(start[_LENGTH_BYTES:end])
        entries = [
            (name, list(map(int, entry["shape"])), str(entry["dtype"]))
            for name, entry in header.items()
            if name != "__metadata__"
        ]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return None
    return list(itertools.starmap(_describe, entries))


def refuse_lfs_pointer(path: Path) -> None:
    if _starts_with(path, _LFS_POINTER):
        raise CheckpointError(f"{path} is a Git LFS pointer. Run `git lfs pull` there.") from None


def _describe(name: str, shape: list[int], dtype: str) -> TensorInfo:
    if dtype not in _DTYPES:
        raise CheckpointError(
            f"Tensor {name} has the unsupported dtype {dtype}. Use another export of the model."
        )
    return TensorInfo(name, tuple(shape), _DTYPES[dtype])


def _load_pickle(path: Path, is_mapped: bool) -> Mapping[str, Tensor]:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=is_mapped)
    except pickle.UnpicklingError:
        # torch's own message advises loading it unchecked.
        if not _starts_with(path, _ZIP, _PICKLE):
            _fail(path, ValueError("it is no pickle"))
        raise CheckpointError(
            f"{path} cannot be loaded as weights only: it holds other Python objects, which could run "
            "any code, or has a newer pickle protocol than torch's. If you trust it, load it yourself. "
            f"{_RESAVE}"
        ) from None
    except Exception as error:
        _fail(path, error)
    if not isinstance(content, Mapping) or not all(map(_is_plain_entry, content.items())):
        raise CheckpointError(f"{path} is not a plain state dict of dense tensors with data. {_RESAVE}")
    return {name: tensor.detach() for name, tensor in content.items()}


def _starts_with(path: Path, *marks: bytes) -> bool:
    with suppress(OSError, ValueError), path.open("rb") as file:
        return file.read(max(map(len, marks))).startswith(marks)
    return False


def _fail(path: Path, error: Exception) -> NoReturn:
    if isinstance(error, PermissionError | FileNotFoundError):
        raise CheckpointError(f"{path} cannot be read: {error}.") from error
    if os.strerror(errno.ENOMEM) in str(error):
        raise CheckpointError(f"{path} does not fit the host's memory. {_RESAVE}") from error
    refuse_lfs_pointer(path)
    raise CheckpointError(
        f"{path} is truncated or damaged ({first_line(error)}). Download it again."
    ) from error


def _is_plain_zip(path: Path) -> bool:
    """torch would also map a compressed archive, and take its bytes for weights."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return all(entry.compress_type == zipfile.ZIP_STORED for entry in archive.infolist())


def _is_plain_entry(entry: tuple[object, object]) -> bool:
    name, value = entry
    return (
        isinstance(name, str) and isinstance(value, Tensor) and value.layout == torch.strided and value.is_cpu
    )
