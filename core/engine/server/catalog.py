"""The names that clients may give as `model`: the base model's, and those of its variants."""

import time
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any, NamedTuple

from engine.errors import abridge
from engine.server.errors import ApiError


class Variant(NamedTuple):
    """The base model, as a plugin changes it."""

    root: str
    plugin_arguments: Mapping[str, Any]


class Catalog:
    def __init__(self, model: str, served_names: Sequence[str]) -> None:
        self.base_names = served_names or [model]
        self.variants: dict[str, Variant] = {}
        self._root, self._created = model, int(time.time())

    @property
    def names(self) -> list[str]:
        return [*self.base_names, *self.variants]

    def find(self, name: str | None) -> Mapping[str, Any]:
        """The plugin arguments that a request for this model is submitted with."""
        if not name or name in self.base_names:
            return {}
        if name not in self.variants:
            known = abridge(list(map(repr, self.names)))
            message = f"The model {name!r:.200} does not exist. This server has {known}."
            raise ApiError(message, HTTPStatus.NOT_FOUND, "model")
        return self.variants[name].plugin_arguments

    def list_cards(self, max_model_len: int) -> list[dict[str, Any]]:
        shared = {"object": "model", "created": self._created, "owned_by": "engine"}
        shared["max_model_len"] = max_model_len
        return [{"id": name, **shared, "root": self._root, "parent": None} for name in self.base_names] + [
            {"id": name, **shared, "root": variant.root, "parent": self.base_names[0]}
            for name, variant in self.variants.items()
        ]
