"""LoRA adapters as models of the catalog: those of --lora-modules, and those that clients load."""

import itertools
import os
from http import HTTPStatus
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Depends
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel, Field

from engine.errors import OptionError
from engine.plugin import LoRARequest
from engine.server.catalog import Catalog, Variant
from engine.server.errors import ApiError
from engine.server.guards import JsonRoute
from engine.server.options import ServerOptions
from engine.server.service import TheService

# A new id makes the engine read the path again.
_ids = itertools.count(1)


def list_adapters(catalog: Catalog, options: ServerOptions) -> list[LoRARequest] | None:
    """Put those of the options into the catalog. None means that no adapter will ever be asked for."""
    adapters = [LoRARequest(module.name, next(_ids), module.path) for module in options.lora_modules]
    for adapter in adapters:
        if adapter.lora_name in catalog.names:
            raise OptionError(f"Two models are named {adapter.lora_name!r}. Rename one in --lora-modules.")
        _enter(catalog, adapter)
    return adapters if adapters or options.lora_dir else None


def _enter(catalog: Catalog, adapter: LoRARequest) -> None:
    catalog.variants[adapter.lora_name] = Variant(str(adapter.lora_path), {"lora_request": adapter})


async def _get_folder(service: TheService) -> Path:
    if service.options.lora_dir is None:
        message = "Clients may not change this server's adapters. Start it with --lora-dir."
        raise ApiError(message, HTTPStatus.NOT_FOUND)
    return Path(service.options.lora_dir)


router = APIRouter(
    route_class=JsonRoute, default_response_class=PlainTextResponse, dependencies=[Depends(_get_folder)]
)


class UnloadBody(BaseModel):
    lora_name: Annotated[str, Field(min_length=1, max_length=256)]


class LoadBody(UnloadBody):
    lora_path: Annotated[str, Field(min_length=1, max_length=4096)]
    load_inplace: bool = False


@router.post("/v1/load_lora_adapter")
async def load_adapter(
    body: LoadBody, service: TheService, folder: Annotated[Path, Depends(_get_folder)]
) -> str:
    """Requests under way keep the adapter that they began with. So does the name, if the new one is bad."""
    _check_name(service.catalog, body)
    adapter = LoRARequest(body.lora_name, next(_ids), _find_inside(folder, body.lora_path))
    await service.llm.add_lora(adapter)
    # Another client may have taken the name meanwhile.
    _check_name(service.catalog, body)
    _enter(service.catalog, adapter)
    return f"Success: {body.lora_name!r} is loaded."


@router.post("/v1/unload_lora_adapter")
async def unload_adapter(body: UnloadBody, service: TheService) -> str:
    if service.catalog.variants.pop(body.lora_name, None) is None:
        raise ApiError(f"No adapter is named {body.lora_name!r}.", HTTPStatus.NOT_FOUND, "lora_name")
    return f"Success: {body.lora_name!r} is unloaded."


def _check_name(catalog: Catalog, body: LoadBody) -> None:
    if (name := body.lora_name) in catalog.base_names:
        raise ApiError(f"{name!r} is the base model. Choose another name.", param="lora_name")
    if name in catalog.variants and not body.load_inplace:
        raise ApiError(f"{name!r} is loaded already. To replace it, set load_inplace.", param="lora_name")


def _find_inside(folder: Path, path: str) -> str:
    """A client's path, if it lies inside the folder once all links are followed."""
    if path.isprintable():
        for start in (folder, Path()):
            found = Path(os.path.realpath(start / path))
            if found.is_relative_to(folder) and os.path.exists(found):  # noqa: PTH110
                return str(found)
    # One answer for all, so that it tells nothing of other files.
    message = f"There is no {path!r:.200} inside --lora-dir. Put the adapter there."
    raise ApiError(message, HTTPStatus.NOT_FOUND, "lora_path")
