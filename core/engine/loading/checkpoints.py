"""Checkpoints in the Hugging Face layout: safetensors files, or random weights for a config."""

import logging
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import PreTrainedTokenizerBase

from engine.errors import CheckpointError, OptionError
from engine.loading.config import read_config
from engine.loading.files import (
    Files,
    Folder,
    Header,
    HubRepository,
    UnreachableError,
    locate,
    read_local_header,
)
from engine.loading.tokenizers import load_tokenizer
from engine.plugin import Checkpoint, CoreOptions, TensorInfo

logger = logging.getLogger(__name__)
_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_PARALLEL_REQUESTS = 8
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
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
}


def open_checkpoint(options: CoreOptions) -> Checkpoint:
    if options.load_format not in ("auto", "hf", "safetensors", "dummy"):
        raise OptionError(
            f"No installed plugin reads load_format {options.load_format!r}. Use auto, safetensors or dummy."
        )
    files = locate(options.model, options.revision, options.download_dir)
    return (DummyCheckpoint if options.load_format == "dummy" else SafetensorsCheckpoint)(files, options)


class _HuggingFaceCheckpoint(Checkpoint):
    def __init__(self, files: Files, options: CoreOptions) -> None:
        self._files, self._options = files, options
        self._infos: dict[str, TensorInfo] = {}
        super().__init__(files.name, read_config(files, options.hf_overrides or {}), self._infos)

    def read_json(self, filename: str) -> dict[str, Any] | None:
        try:
            return self._files.read_json(filename)
        except UnreachableError:
            logger.warning(
                "%s is not cached and the hub cannot be reached, so it is taken as absent.", filename
            )
            return None

    def load_tokenizer(self) -> PreTrainedTokenizerBase:
        return load_tokenizer(
            self.name,
            trust_remote_code=self._options.trust_remote_code,
            cache_dir=self._options.download_dir,
            revision=self._files.revision if isinstance(self._files, HubRepository) else None,
            config=self.config,
        )


class SafetensorsCheckpoint(_HuggingFaceCheckpoint):
    def __init__(self, files: Files, options: CoreOptions) -> None:
        super().__init__(files, options)
        self._filename_of: dict[str, str] = {}
        for filename, header in _read_headers(files).items():
            for name, (shape, dtype) in header.items():
                if self._filename_of.setdefault(name, filename) != filename:
                    raise CheckpointError(
                        f"{self.name} has tensor {name} in both {self._filename_of[name]} and {filename}. "
                        "Remove the file that does not belong."
                    )
                if dtype not in _DTYPES:
                    raise CheckpointError(f"Tensor {name} of {self.name} has the unsupported dtype {dtype}.")
                self._infos[name] = TensorInfo(name, shape, _DTYPES[dtype])

    def fetch(self) -> None:
        for filename in sorted(set(self._filename_of.values())):
            read_local_header(self._files.require(filename))

    def read(self, name: str, device: torch.device) -> torch.Tensor:
        path = self._files.require(self._filename_of[name])
        try:
            # Opened for each tensor, so that pages already read do not stay mapped.
            with safe_open(path, "pt") as file:
                tensor: torch.Tensor = file.get_tensor(name).to(device, copy=True)
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"Tensor {name} cannot be read from {path}: {error}.") from error
        return tensor


class DummyCheckpoint(_HuggingFaceCheckpoint):
    """Has whatever tensors a format expects, filled with random values that depend only on their names."""

    def expect(self, name: str, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> TensorInfo:
        stated = self.config.dtype if isinstance(self.config.dtype, torch.dtype) else torch.float32
        self._infos.setdefault(name, TensorInfo(name, shape, dtype or stated))
        return super().expect(name, shape, dtype)

    def read(self, name: str, device: torch.device) -> torch.Tensor:
        info = self._infos[name]
        generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        tensor = torch.empty(info.shape, dtype=info.dtype, device=device)
        if not info.dtype.is_floating_point:
            tensor.view(torch.uint8).random_(generator=generator)
            return tensor
        # About the size of trained values, so that activations neither vanish nor overflow.
        middle = 1.0 if name.endswith("norm.weight") else 0.0
        return tensor.uniform_(middle - 0.03, middle + 0.03, generator=generator)


def _read_headers(files: Files) -> Mapping[str, Header]:
    try:
        index = files.read_json(_INDEX)
    except UnreachableError:
        # Offline, a cached single file will do; without one, the next line tells of the connection.
        index = None
    if index is not None:
        filenames = _shard_names(files, index)
    elif (header := files.read_header(_SINGLE_FILE)) is not None:
        return {_SINGLE_FILE: header}
    else:
        paths = sorted(files.path.iterdir()) if isinstance(files, Folder) else []
        filenames = [p.name for p in paths if p.suffix.lower() == ".safetensors" and p.name[0] != "."]
    if not filenames:
        raise CheckpointError(
            f"{files.name} has no safetensors weights. Save the model again with save_pretrained, "
            "or pass load_format='dummy' for random weights."
        )

    def read(filename: str) -> Header:
        return files.read_header(filename) or read_local_header(files.require(filename))

    with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
        return dict(zip(filenames, pool.map(read, filenames), strict=True))


def _shard_names(files: Files, index: Mapping[str, Any]) -> list[str]:
    weight_map = index.get("weight_map")
    if not isinstance(weight_map, dict) or not all(map(_stays_inside, weight_map.values())):
        raise CheckpointError(
            f"The {_INDEX} of {files.name} should have a weight_map that names files inside the model's "
            "folder. Download it again."
        )
    return sorted(set(weight_map.values()))


def _stays_inside(filename: object) -> bool:
    return isinstance(filename, str) and not {"/", ".."} & set(PurePosixPath(filename).parts)
