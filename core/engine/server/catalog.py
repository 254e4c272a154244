"""The names that clients may give as `model`: the base model's, and the adapters'."""

import itertools
import os
import time
from http import HTTPStatus
from pathlib import Path
from typing import Any

from engine.errors import OptionError, abridge
from engine.plugin import LoRARequest
from engine.plugin.options import user_path
from engine.server.errors import ApiError
from engine.server.options import ServerOptions


class Catalog:
    def __init__(self, model: str, options: ServerOptions) -> None:
        self.base_names = options.served_model_name or [model]
        self.adapters: dict[str, LoRARequest] = {}
        self._root, self._created = model, int(time.time())
        # A new id makes the engine read the path again.
        self._ids = itertools.count(1)
        for module in options.lora_modules:
            if module.name in self.base_names or module.name in self.adapters:
                raise OptionError(f"Two models are named {module.name!r}. Rename one in --lora-modules.")
            self.adapters[module.name] = LoRARequest(module.name, next(self._ids), module.path)
        self._folder = user_path(options.lora_dir).resolve() if options.lora_dir else None
        if self._folder and not os.path.isdir(self._folder):
            raise OptionError(f"--lora-dir {self._folder} is not a folder. Create it, or name another.")

    def find(self, name: str | None) -> LoRARequest | None:
        """None stands for the base model."""
        if not name or name in self.base_names:
            return None
        if name not in self.adapters:
            known = abridge([repr(each) for each in (*self.base_names, *self.adapters)])
            message = f"The model {name!r:.200} does not exist. This server has {known}."
            raise ApiError(message, HTTPStatus.NOT_FOUND, "model")
        return self.adapters[name]

    def list_cards(self, max_model_len: int) -> list[dict[str, Any]]:
        shared = {"object": "model", "created": self._created, "owned_by": "engine"}
        shared["max_model_len"] = max_model_len
        return [{"id": name, **shared, "root": self._root, "parent": None} for name in self.base_names] + [
            {"id": name, **shared, "root": str(adapter.lora_path), "parent": self.base_names[0]}
            for name, adapter in self.adapters.items()
        ]

    def propose(self, name: str, path: str) -> LoRARequest:
        """An adapter that a client asks for, if it lies inside the folder once all links are followed."""
        assert self._folder
        if path.isprintable():
            for start in (self._folder, Path()):
                found = Path(os.path.realpath(start / path))
                if found.is_relative_to(self._folder) and os.path.exists(found):  # noqa: PTH110
                    return LoRARequest(name, next(self._ids), str(found))
        # One answer for all, so that it tells nothing of other files.
        message = f"There is no {path!r:.200} inside --lora-dir. Put the adapter there."
        raise ApiError(message, HTTPStatus.NOT_FOUND, "lora_path")

    def check_free(self, name: str, may_replace: bool) -> None:
        if name in self.base_names:
            raise ApiError(f"{name!r} is the base model. Choose another name.", param="lora_name")
        if name in self.adapters and not may_replace:
            raise ApiError(f"{name!r} is loaded already. To replace it, set load_inplace.", param="lora_name")
