"""`engine plan`, `engine plugins` and `engine matrix`, each as text or as JSON."""

import argparse
import json
from collections.abc import Sequence
from dataclasses import replace

from engine.bench.shapes import model_for
from engine.cli import flags
from engine.plugin import Component, Settings
from engine.plugin.host import PluginHost
from engine.plugin.matrix import Cell, build_matrix

_KIND_ORDER = ("format", "feature", "layer", "model", "device", "dtype")
# The kinds in each table's rows, and in its columns.
_TABLES = (
    (("format",), ("feature", "layer", "device", "dtype")),
    (("feature", "layer"), ("feature", "device", "dtype")),
    (("model",), ("format", "feature", "device", "dtype")),
    (("device",), ("dtype",)),
)


def configure_plan(parser: argparse.ArgumentParser, host: PluginHost) -> None:
    _add_json_flag(parser)
    flags.add_engine_flags(parser, host, takes_shapes=True)
    parser.set_defaults(run=_show_plan)


def configure_plugins(parser: argparse.ArgumentParser, host: PluginHost) -> None:
    _add_json_flag(parser)
    parser.set_defaults(run=_show_plugins)


def configure_matrix(parser: argparse.ArgumentParser, host: PluginHost) -> None:
    _add_json_flag(parser)
    parser.set_defaults(run=_show_matrix)


def _add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="Write JSON.")


def _show_plan(arguments: argparse.Namespace) -> int:
    settings = Settings(flags.engine_options(arguments), arguments.host.options)

    from engine.api.front import request_handlers
    from engine.loading.planner import draw_up_ranks, plan_of

    with model_for(name := settings.core.model) as model:
        shape = {} if model == name else {"model": model, "load_format": "dummy"}
        blueprints = draw_up_ranks(arguments.host, settings.as_values() | shape, may_imagine=True)
        plan = replace(plan_of(blueprints), model=name) if shape else plan_of(blueprints)
        # Making them checks what the options name, such as an adapter.
        request_handlers(blueprints[0], plan)
    print(json.dumps(plan.as_dict(), indent=2) if arguments.json else plan)
    return 0


def _show_plugins(arguments: argparse.Namespace) -> int:
    host: PluginHost = arguments.host
    entries = [
        {
            "name": plugin.name,
            "status": "unavailable" if plugin.missing_modules else "ready",
            "detail": plugin.how_to_install if plugin.missing_modules else plugin.info.summary,
            "provides": [str(component) for component in plugin.info.provides],
            "options": list(plugin.info.options.model_fields) if plugin.info.options else [],
            "hooks": list(plugin.hooks),
        }
        for plugin in host.plugins
    ]
    entries += [{"name": name, "status": "broken", "detail": cause} for name, cause in host.broken.items()]
    rows = [[str(entry[column]) for column in ("name", "status", "detail")] for entry in entries]
    print(
        json.dumps(entries, indent=2) if arguments.json else _table([["Plugin", "Status", "Detail"], *rows])
    )
    return 0


def _show_matrix(arguments: argparse.Namespace) -> int:
    host: PluginHost = arguments.host
    components = sorted(
        [*host.components, *host.architectures], key=lambda part: _KIND_ORDER.index(part.kind)
    )
    cells = build_matrix(components)
    if arguments.json:
        print(json.dumps([_cell_as_json(cell) for cell in cells], indent=2))
    else:
        print(_matrix_as_text(components, cells))
    return 0


def _cell_as_json(cell: Cell) -> dict[str, object]:
    pair = [{"kind": part.kind, "name": part.name} for part in (cell.first, cell.second)]
    return {"pair": pair, "verdict": cell.verdict, "reason": cell.reason}


def _matrix_as_text(components: Sequence[Component], cells: Sequence[Cell]) -> str:
    """In Markdown. Every reason is listed, also of pairs outside the tables."""
    verdicts = {frozenset((cell.first, cell.second)): cell.verdict for cell in cells}
    tables = []
    for row_kinds, column_kinds in _TABLES:
        columns = [part for part in components if part.kind in column_kinds]
        rows = [
            [row.name, *(verdicts.get(frozenset((row, column)), "-") for column in columns)]
            for row in components
            if row.kind in row_kinds
        ]
        tables.append(_markdown_table([[row_kinds[0].title(), *(column.name for column in columns)], *rows]))
    reasons = [f"- {cell.verdict}: {cell.reason}" for cell in cells if cell.reason]
    return "\n\n".join([*tables, "\n".join(reasons)])


def _markdown_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    ruled = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in ruled)


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
