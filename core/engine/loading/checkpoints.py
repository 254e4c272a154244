"""Checkpoints in the Hugging Face layout: a config, a tokenizer and files of weights."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import PurePosixPath
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from engine.errors import CheckpointError
from engine.loading.tokenizers import load_tokenizer
from engine.plugin import Checkpoint, CoreOptions, Index, TensorInfo
from engine.plugin.files import Files, HubRepository, UnreachableError
from engine.plugin.weight_files import PickleFile, SafetensorsFile, WeightFile

logger = logging.getLogger(__name__)
_PARALLEL_REQUESTS = 8
# Pages that were read stay mapped until their file is closed, but opening it for each expert would be slow.
_BYTES_PER_OPENING = 128 * 2**20
FILE_KINDS: dict[str, Sequence[type[WeightFile]]] = {
    "auto": (SafetensorsFile, PickleFile),
    "hf": (SafetensorsFile, PickleFile),
    "safetensors": (SafetensorsFile,),
    "pt": (PickleFile,),
}


class HuggingFaceCheckpoint(Checkpoint):
    def __init__(self, files: Files, options: CoreOptions) -> None:
        self._files, self._options = files, options
        self.commit = files.revision if isinstance(files, HubRepository) else None
        super().__init__(files.name)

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
            revision=self.commit,
            config=self.config,
            only_cached=isinstance(self._files, HubRepository) and bool(self._files.outage),
        )


class StoredCheckpoint(HuggingFaceCheckpoint):
    def __init__(self, files: Files, options: CoreOptions) -> None:
        super().__init__(files, options)
        self._kind: type[WeightFile] = SafetensorsFile
        self._filename_of: dict[str, str] = {}
        self._open: tuple[str, WeightFile] | None = None
        self._bytes_read = 0

    def list_tensors(self) -> dict[str, TensorInfo]:
        self._kind, filenames = _find_weights(self._files, FILE_KINDS[self._options.load_format])
        with ThreadPoolExecutor(_PARALLEL_REQUESTS if self._kind is SafetensorsFile else 1) as pool:
            listings = list(pool.map(self._list_file, filenames))
        for filename, listing in zip(filenames, listings, strict=True):
            for info in listing:
                if (other := self._filename_of.setdefault(info.name, filename)) != filename:
                    raise CheckpointError(
                        f"{self.name} has tensor {info.name} in both {other} and {filename}. "
                        "Remove the file that does not belong."
                    )
        return {info.name: info for listing in listings for info in listing}

    def fetch(self) -> None:
        # A pickle had to be there to be listed.
        if self._kind is SafetensorsFile:
            for filename in sorted(set(self._filename_of.values())):
                SafetensorsFile(self._files.require(filename))

    def read_part(self, name: str, index: Index, device: torch.device) -> torch.Tensor:
        filename = self._filename_of[name]
        if self._open is None or self._open[0] != filename:
            self.close()
            self._open = filename, self._kind(self._files.require(filename))
        file = self._open[1]
        tensor = file.view(name, index).to(device, copy=True, memory_format=torch.contiguous_format)
        self._bytes_read += tensor.nbytes
        if file.is_mapped and self._bytes_read > _BYTES_PER_OPENING:
            self.close()
        return tensor

    def close(self) -> None:
        self._open, self._bytes_read = None, 0

    def _list_file(self, filename: str) -> list[TensorInfo]:
        if self._kind is SafetensorsFile:
            return self._files.list_safetensors(filename)
        file = PickleFile(self._files.require(filename))
        # A tied head would otherwise be loaded as a second copy of the embedding.
        repeated = file.shared_names() if getattr(self.config, "tie_word_embeddings", False) else ()
        return [
            info
            for info in file.list_tensors()
            if not (info.name in repeated and info.name.endswith("lm_head.weight"))
        ]


def _find_weights(files: Files, kinds: Sequence[type[WeightFile]]) -> tuple[type[WeightFile], list[str]]:
    """The usual names come first, because folders also hold adapters and copies in other layouts."""
    unreachable: list[UnreachableError] = []
    for kind in kinds:
        shards: list[str] = []
        # Offline, whichever is cached will do.
        with suppress(UnreachableError):
            shards = _read_index(files, f"{kind.usual_name}.index.json")
        try:
            if kind.usual_name not in shards and files.exists(kind.usual_name):
                # Exporters copy the original model's index, and saving in shards leaves an older whole file.
                if not (shards and files.exists(shards[0])):
                    return kind, [kind.usual_name]
                logger.warning("%s has shards too, so its %s is not read.", files.name, kind.usual_name)
        except UnreachableError as error:
            unreachable.append(error)
        if shards:
            return kind, shards
    # Quantizers have names of their own, such as model-4bit-128g.safetensors.
    names = [name for name in files.list_names() if not name.startswith((".", "adapter_"))]
    for kind in kinds:
        if filenames := sorted(name for name in names if fnmatch(name.lower(), kind.name_pattern)):
            return kind, filenames
    if unreachable:
        raise unreachable[0]
    raise CheckpointError(
        f"{files.name} has no weights: no {' or '.join(kind.usual_name for kind in kinds)}, and no index of "
        "shards. Save the model again with save_pretrained, or pass load_format='dummy' for random weights."
    )


def _read_index(files: Files, index_name: str) -> list[str]:
    """The shards' names, or none if there is no index."""
    if (index := files.read_json(index_name)) is None:
        return []
    weight_map = index.get("weight_map")
    if not (isinstance(weight_map, dict) and weight_map and all(map(_stays_inside, weight_map.values()))):
        raise CheckpointError(
            f"The {index_name} of {files.name} should have a weight_map that names files inside the model's "
            "folder. Download it again."
        )
    return sorted(set(weight_map.values()))


def _stays_inside(filename: object) -> bool:
    return isinstance(filename, str) and not {"/", ".."} & set(PurePosixPath(filename).parts)
