"""Adapters as PEFT saves them: a config, and one file of tensors."""

from os.path import isfile

from engine.plugin import Adapter, CheckpointError, Outline
from engine.plugin.files import Files, UnreachableError, locate
from engine.plugin.options import user_path
from engine.plugin.weight_files import PickleFile, SafetensorsFile, WeightFile
from engine_lora.peft.config import CONFIG, PeftConfig
from engine_lora.peft.tensors import interpret

_WEIGHT_FILES: dict[str, type[WeightFile]] = {
    "adapter_model.safetensors": SafetensorsFile,
    "adapter_model.bin": PickleFile,
}


def read_adapter(reference: str, outline: Outline, download_dir: str | None) -> Adapter:
    if (path := user_path(reference)).name in (CONFIG, *_WEIGHT_FILES) and isfile(path):
        reference = str(path.absolute().parent)
    files = locate(reference, None, download_dir, CONFIG)
    if (entries := files.read_json(CONFIG)) is None:
        raise CheckpointError(f"{files.name} has no {CONFIG}. Give the folder that save_pretrained wrote.")
    config, file = PeftConfig.read(entries), _open_weights(files)
    return interpret({info.name: file.view(info.name, ()) for info in file.list_tensors()}, config, outline)


def _open_weights(files: Files) -> WeightFile:
    failure = CheckpointError(f"{files.name} has no {' or '.join(_WEIGHT_FILES)}. Save the adapter again.")
    for name, kind in _WEIGHT_FILES.items():
        try:
            if path := files.find(name):
                return kind(path)
        except UnreachableError as error:
            # Offline, whichever is cached will do.
            failure = error
    raise failure
