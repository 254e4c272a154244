"""`engine bench serve`: a table on stderr, and the same as JSON on stdout."""

import argparse
import asyncio
import json
import sys
from typing import Any

from pydantic import ValidationError

from engine.bench.traffic import Traffic
from engine.cli import flags
from engine.errors import OptionError
from engine.plugin.discovery import is_importable
from engine.plugin.host import PluginHost
from engine.plugin.options import explain


def configure(parser: argparse.ArgumentParser, host: PluginHost) -> None:
    flags.add_option_flags(parser, "traffic", Traffic)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    try:
        traffic = Traffic(**flags.given_options(arguments))
    except ValidationError as error:
        raise OptionError(explain(error, secret=["api_key"])) from None
    if not is_importable("aiohttp"):
        raise OptionError("This command needs aiohttp: pip install 'engine[serve]'")

    from engine.bench.serving import drive

    report = asyncio.run(drive(traffic))
    print(*tabulate(report), sep="\n", file=sys.stderr)
    print(json.dumps(report, indent=2))
    return 1 if report["errors"] else 0


def tabulate(report: dict[str, Any]) -> list[str]:
    lines = [
        f"{report['completed']:,} requests in {report['seconds']:.1f} s: "
        f"{report['requests_per_second']:,.1f} requests/s, "
        f"{report['output_tokens_per_second']:,.1f} output tokens/s"
    ]
    for name, figures in report["latency_ms"].items():
        cells = "".join(f"{label:>7}{value:10,.1f}" for label, value in figures.items())
        lines.append(f"{name.replace('_', ' ') + ', ms':<21}{cells}")
    return lines + [f"{count:,} failed: {error!r}" for error, count in report["errors"].items()]
