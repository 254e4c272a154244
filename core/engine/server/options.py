"""The server's own options. Importing this needs none of the `serve` extra."""

import os
import re
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, PositiveInt, field_validator

from engine.plugin.options import AnyCase, Bytes, JsonObject, Options, Text, decode_json, user_path

_KEY_VARIABLES = "ENGINE_API_KEY", "VLLM_API_KEY"


def _as_list(value: object) -> object:
    """A list comes as one value, as several, or as JSON."""
    items = value if isinstance(value, list) else [value]
    is_json = len(items) == 1 and isinstance(items[0], str) and items[0].startswith("[")
    return decode_json(items[0]) if is_json else items


def _as_adapter(value: object) -> object:
    if not isinstance(value, str) or value.startswith("{"):
        return decode_json(value)
    name, _, path = value.partition("=")
    if not (name and path):
        raise ValueError("should be NAME=PATH")
    return {"name": name, "path": path}


def _find_folder(path: str) -> str:
    if not os.path.isdir(folder := os.path.realpath(user_path(path))):
        raise ValueError("is not a folder. Create it, or name another")
    return folder


def _check_origin(origin: str) -> str:
    if not re.fullmatch(r"\*|null|[\w+.-]+://[^\s/,*]*/?", origin):
        raise ValueError("should each be * or like https://chat.example:3000, with spaces between them")
    return origin.lower().rstrip("/")


def _keys_in_environment() -> list[str]:
    return [os.environ[name] for name in _KEY_VARIABLES if os.environ.get(name)][:1]


class NamedAdapter(BaseModel):
    name: Text
    path: Text


_AsList = BeforeValidator(_as_list)


class ServerOptions(Options):
    host: Text = "127.0.0.1"
    """The address to listen on. 0.0.0.0 lets other machines in."""
    port: int = Field(8000, ge=0, le=65535)
    """0 takes a free one, and logs it."""
    served_model_name: Annotated[list[Text], _AsList] = Field(default_factory=list)
    """What clients call the model. Unset, as it is named here."""
    api_key: Annotated[list[str], _AsList] = Field(
        default_factory=_keys_in_environment, validate_default=True, repr=False
    )
    """Clients must send one of these. Unset, that of ENGINE_API_KEY or VLLM_API_KEY, if any."""
    allowed_origins: Annotated[list[Annotated[str, AfterValidator(_check_origin)]], _AsList] | None = None
    """The web pages that may call the server, or '*'. Unset, all if there is a key, else this machine's."""

    lora_modules: Annotated[list[Annotated[NamedAdapter, BeforeValidator(_as_adapter)]], _AsList] = Field(
        default_factory=list
    )
    """Adapters to serve, each as NAME=PATH. Enables LoRA."""
    lora_dir: Annotated[Text, AfterValidator(_find_folder)] | None = None
    """Let clients load and replace adapters from inside this folder. Enables LoRA."""

    default_chat_template_kwargs: JsonObject = Field(default_factory=dict)
    """Variables for the chat template, which a request's chat_template_kwargs override."""
    tool_call_parser: Annotated[Text, AnyCase] = "auto"
    """The form of the model's tool calls: hermes, qwen3_xml, none and others. "auto" goes by the template."""
    enable_auto_tool_choice: bool = True
    """Let the model decide whether to call a tool."""

    max_body_size: Bytes = 16 * 2**20
    """The largest request, in bytes or as in 64MiB."""
    max_num_queued_reqs: PositiveInt = 16384
    """The most completions that may be waiting or running. Further requests get status 429."""
    shutdown_timeout: float = Field(60, ge=0)
    """Seconds that open requests get to finish, after SIGTERM or Ctrl-C."""
    enable_log_requests: bool = False
    """Log each request, with its prompt."""

    @field_validator("api_key")
    @classmethod
    def _check_keys(cls, keys: list[str]) -> list[str]:
        if not all(re.fullmatch("[ -~]+", key.strip()) for key in keys):
            raise ValueError("should be printable ASCII, and not empty")
        return [key.strip() for key in keys]
