"""Options from a YAML file, meaning what they would as flags."""

from typing import Any

import yaml

from engine.errors import OptionError
from engine.plugin.options import user_path


def read_config(filename: str) -> dict[str, Any]:
    try:
        # Given bytes, the parser recognizes byte order marks and UTF-16.
        content = user_path(filename).read_bytes()
        typed, spelled = yaml.safe_load(content) or {}, yaml.load(content, yaml.BaseLoader)
    except OSError as error:
        raise OptionError(f"--config {filename} cannot be read: {error.strerror}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        # The parser's own words may quote the API key.
        mark = getattr(error, "problem_mark", None)
        where = f"at line {mark.line + 1}" if mark else "in UTF-8"
        raise OptionError(
            f"--config {filename} is not valid YAML {where}. Check its indents, and quote odd values."
        ) from None
    if not isinstance(typed, dict):
        raise OptionError(f"--config {filename} should hold lines such as 'port: 8000'.")
    options = {}
    for key, value in typed.items():
        name = str(key).lower().lstrip("-").replace("-", "_")
        if name == "api_key" and value in (None, []):
            raise OptionError(f"{key} in {filename} is empty. Give the key in quotes, or leave the line out.")
        if value is not None:
            options[name] = _as_spelled(value, spelled.get(key, value))
    return options


def _as_spelled(value: object, spelled: Any) -> object:
    """YAML would make numbers of a key such as 012345 and a name such as 3.10."""
    if isinstance(value, list):
        return list(map(_as_spelled, value, spelled))
    return value if isinstance(value, bool | dict) else spelled
