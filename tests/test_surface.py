"""What users and plugins rely on stays as tests/surface/*.txt records it."""

import ast
import difflib
from pathlib import Path

import pytest

from tests.surface.parts import PARTS, public_modules

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("part", PARTS)
def test_the_surface_is_as_recorded(part):
    name = f"tests/surface/{part}.txt"
    recorded, found = (ROOT / name).read_text(encoding="utf-8").splitlines(), list(PARTS[part]())
    diff = difflib.unified_diff(recorded, found, n=0)
    if changes := [line for line in list(diff)[2:] if not line.startswith("@@")]:
        pytest.fail(
            f"The public surface differs from {name}:\n\n" + "\n".join(changes) + "\n\n"
            "Removing or changing a line (-) breaks users' scripts, command lines, dashboards or plugins. "
            "Keep the old form working.\nWhat is added (+) has to be kept from then on. "
            "To record it, run: python -m tests.surface",
            pytrace=False,
        )


def test_the_built_in_plugins_and_the_examples_need_only_public_names():
    public = {module.__name__: module.__all__ for module in public_modules()}
    imported = {
        (node.module, each.name)
        for pattern in ("plugins/*/engine_*/**/*.py", "examples/*/engine_*/**/*.py")
        for path in ROOT.glob(pattern)
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("engine.plugin")
        for each in node.names
    }
    assert ("engine.plugin", "hookimpl") in imported
    assert sorted(f"{module}.{name}" for module, name in imported if name not in public.get(module, ())) == []
