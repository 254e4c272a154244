"""The example plugin's own tests run beside these. Here: its Triton function, its size and its tutorial."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.lib import NumpyVersion

from engine.plugin import hooks, traits

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "rounded"


@pytest.mark.slow
def test_its_tile_decoder_passes_the_kit_in_tritons_interpreter():
    # Triton 3.6's interpreter fails with a recent NumPy.
    pytest.importorskip("triton", minversion="3.7" if NumpyVersion(np.__version__) >= "2.4.0" else None)
    chosen = "cpu-triton and (padding_rows or serve_as_experts)"
    command = [sys.executable, "-m", "pytest", "-q", EXAMPLE, "-k", chosen]
    result = subprocess.run(
        command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert result.returncode == 0 and "2 passed" in result.stdout, result.stdout


def test_it_is_under_100_lines():
    assert sum(len(path.read_text().splitlines()) for path in EXAMPLE.glob("engine_rounded/*.py")) < 100


def test_the_tutorial_quotes_the_examples_as_they_are():
    page = (ROOT / "docs" / "plugins.md").read_text(encoding="utf-8")
    quotes = re.findall(r"```\w+ title=(\S+)\n(.*?)```", page, re.DOTALL)
    assert len(quotes) >= 5
    for name, quote in quotes:
        assert any(quote in path.read_text() for path in ROOT.glob(f"examples/*/{name}")), name


def test_the_page_on_plugins_lists_every_hook_and_trait():
    page = (ROOT / "docs" / "plugins.md").read_text(encoding="utf-8")
    names = [name for name in vars(hooks) if name.startswith("engine_")]
    names += [f"traits.{name}" for name in vars(traits) if name.isupper()]
    assert [name for name in names if f"| `{name}`" not in page] == []
