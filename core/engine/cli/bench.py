"""`engine bench`: a line per measurement on stderr, and all of them as JSON on stdout."""

import argparse
import json
import sys

from engine.api.option_flags import flag_for
from engine.bench.workload import Workload
from engine.cli import flags
from engine.plugin.host import PluginHost


def configure(parser: argparse.ArgumentParser, host: PluginHost) -> None:
    defaults = Workload()
    for name, text in (
        ("prompt_tokens", "The length of each prompt."),
        ("output_tokens", "The tokens generated for each."),
        ("prefill_tokens", "The length of the one long prompt, or 0 to skip it."),
        ("offline_requests", "The requests sent at once, or 0 to skip them."),
        ("repeats", "Runs of each measurement; the median counts."),
    ):
        default = getattr(defaults, name)
        flag = flag_for(name)
        parser.add_argument(flag, type=int, default=default, metavar="N", help=f"{text} Default: {default}.")
    parser.add_argument(
        "--batch-sizes",
        type=int,
        nargs="*",
        default=defaults.batch_sizes,
        metavar="N",
        help=f"Sequences to decode at once. Default: {' '.join(map(str, defaults.batch_sizes))}.",
    )
    flags.add_engine_flags(parser, host, takes_shapes=True)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    options = flags.engine_options(arguments)
    workload = Workload(**{name: getattr(arguments, name) for name in vars(Workload())})

    from engine.bench.measure import benchmark

    results, report = benchmark(options, arguments.plugins, workload)
    print(*results, sep="\n", file=sys.stderr)
    print(json.dumps(report, indent=2))
    return 0
