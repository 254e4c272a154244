"""Rewrites the snapshot."""

from pathlib import Path

from tests.surface.parts import PARTS

for name, list_lines in PARTS.items():
    text = "".join(f"{line}\n" for line in list_lines())
    Path(__file__).with_name(f"{name}.txt").write_text(text, encoding="utf-8")
