"""Draws docs/performance.svg from the first table of docs/performance.md. It needs matplotlib."""

import re
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
_OURS, _PEER, _BAR_HEIGHT = "#1f6fb4", "#b5b5b5", 0.38


class Row(NamedTuple):
    label: str
    ours: float
    peer: float
    limit: float


def read_rows() -> list[Row]:
    """Those that have a peer and a limit. A row without a model continues the one above."""
    table = re.search(r"(?m)(^\|.*\n)+", PAGE.read_text(encoding="utf-8"))[0]
    rows, model = [], ""
    for line in table.splitlines()[2:]:
        name, case, *figures = (cell.strip() for cell in line.strip("|").split("|"))
        model, (ours, peer, limit) = name or model, map(read_number, figures[:3])
        if peer and limit:
            rows.append(Row(f"{model}: {case[0].lower()}{case[1:]}", ours, peer, limit))
    return rows


def read_number(cell: str) -> float | None:
    found = re.match(r"[\d,.]+", cell)
    return float(found[0].replace(",", "")) if found else None


def draw(rows: list[Row]) -> None:
    # Text stays text, and the same figures give the same file.
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "engine", "font.size": 9})
    figure, axes = plt.subplots(figsize=(9, 0.34 * len(rows) + 0.9), layout="constrained")
    for side, (name, label, color) in enumerate([("ours", "engine", _OURS), ("peer", "peer", _PEER)]):
        places = [place + (side - 0.5) * _BAR_HEIGHT for place in range(len(rows))]
        shares = [100 * getattr(row, name) / row.limit for row in rows]
        bars = axes.barh(places, shares, _BAR_HEIGHT, color=color, label=label)
        axes.bar_label(bars, [f"{getattr(row, name):,g}" for row in rows], padding=3, fontsize=7.5)
    axes.axvline(100, color=_PEER, linewidth=0.8, zorder=0)
    axes.set(
        yticks=range(len(rows)),
        yticklabels=[row.label for row in rows],
        ylim=(len(rows) - 0.4, -0.6),
        xlim=(0, 112),
    )
    axes.set_xlabel("Percent of the machine's limit. The labels are tokens/s.")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw(read_rows())
