"""Adapters as PEFT saves them: a config, and one file of tensors."""

from os.path import isfile
from pathlib import Path

from engine.plugin import Adapter, CheckpointError, Outline
from engine.plugin.files import Files, UnreachableError, locate
from engine.plugin.options import user_path
from engine.plugin.weight_files import read_whole
from engine_lora.peft.config import CONFIG, PeftConfig
from engine_lora.peft.tensors import interpret

_WEIGHT_FILES = "adapter_model.safetensors", "adapter_model.bin"


def read_adapter(reference: str, outline: Outline, download_dir: str | None) -> Adapter:
    if (path := user_path(reference)).name in (CONFIG, *_WEIGHT_FILES) and isfile(path):
        reference = str(path.absolute().parent)
    files = locate(reference, None, download_dir, CONFIG)
    if (entries := files.read_json(CONFIG)) is None:
        raise CheckpointError(f"{files.name} has no {CONFIG}. Give the folder that save_pretrained wrote.")
    config = PeftConfig.read(entries)
    return interpret(read_whole(_find_weights(files)), config, outline)


def _find_weights(files: Files) -> Path:
    failure = CheckpointError(f"{files.name} has no {' or '.join(_WEIGHT_FILES)}. Save the adapter again.")
    for name in _WEIGHT_FILES:
        try:
            if path := files.find(name):
                return path
        except UnreachableError as error:
            # Offline, whichever is cached will do.
            failure = error
    raise failure
