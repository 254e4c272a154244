"""`engine serve`: the flags and the config file. The server itself is `engine.server`."""

import argparse
import logging
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from engine.cli import flags
from engine.cli.config_file import read_config
from engine.errors import OptionError, suggest
from engine.loading.core_plugin import create_host
from engine.plugin import CoreOptions, Options
from engine.plugin.core_options import IGNORED_OPTIONS
from engine.plugin.discovery import is_importable
from engine.plugin.host import PluginHost
from engine.plugin.options import explain
from engine.server.options import ServerOptions
from engine.server.signals import StopRequests

_NEEDED_MODULES = "fastapi", "prometheus_client", "uvicorn"


def configure(parser: argparse.ArgumentParser, host: PluginHost) -> None:
    parser.add_argument("--config", metavar="FILE", help="A YAML file of options. Flags override it.")
    flags.add_option_flags(parser, "server options", ServerOptions)
    flags.add_engine_flags(parser, host)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    configured = read_config(arguments.config) if arguments.config else {}
    named = configured.pop("plugins", [])
    plugins = [*map(str, named if isinstance(named, list) else str(named).split(",")), *arguments.plugins]
    values = flags.engine_options(arguments, configured)
    host: PluginHost = create_host(plugins) if named else arguments.host
    options = _take_server_options(values, host)
    if missing := [module for module in _NEEDED_MODULES if not is_importable(module)]:
        raise OptionError(f"The server needs {', '.join(missing)}: pip install 'engine[serve]'")

    logging.basicConfig(format="%(asctime)s engine: %(message)s", force=True)
    logging.getLogger("engine").setLevel(logging.INFO)
    with StopRequests() as stop_requests, suppress(KeyboardInterrupt):
        from engine.server.lifecycle import serve

        serve(options, values, plugins, host.list_tool_parsers(), stop_requests)
    return 0


def _take_server_options(values: dict[str, Any], host: PluginHost) -> ServerOptions:
    declared: list[type[Options]] = [ServerOptions, CoreOptions, *host.options]
    known = {*IGNORED_OPTIONS, *(name for each in declared for name in each.model_fields)}
    for name in values.keys() - known:
        # The engine would refuse it, but without knowing these names.
        if hint := suggest(name, ServerOptions.model_fields, closeness=0.85):
            raise OptionError(f"Unknown option {name!r}.{hint}")
    own = {name: values.pop(name) for name in ServerOptions.model_fields if name in values}
    try:
        return ServerOptions(**own)
    except ValidationError as error:
        raise OptionError(explain(error, secret=["api_key"])) from None
