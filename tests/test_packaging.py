"""Each way of installing gives an engine that runs outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.paths import python_path_with

ROOT = Path(__file__).parent.parent


def call(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, **options).stdout.decode(
        errors="replace"
    )


@pytest.fixture
def checkout(tmp_path):
    pytest.importorskip("hatchling")
    for name in ("core", "plugins"):
        shutil.copytree(
            ROOT / name, tmp_path / "checkout" / name, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path / "checkout")
    return tmp_path / "checkout"


def from_folder(checkout):
    return f"{checkout}[all]"


def from_wheel(checkout):
    # Built from the source distribution, so that this is tested too.
    call(sys.executable, "-m", "build", "--no-isolation", checkout)
    return next((checkout / "dist").glob("*.whl"))


def from_git(checkout):
    if not shutil.which("git"):
        pytest.skip("needs git")
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for words in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        call("git", *identity, *words, cwd=checkout)
    return f"engine[all] @ git+file://localhost{checkout}"


@pytest.mark.parametrize("source", [from_folder, from_wheel, from_git])
def test_an_installed_engine_runs_outside_the_checkout(source, checkout, tiny, tmp_path):
    site = tmp_path / "site"
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile"]
    call(sys.executable, "-m", "pip", "install", *offline, "--target", site, source(checkout))
    shutil.rmtree(checkout)
    assert (site / "engine" / "py.typed").exists()
    assert list(site.glob("engine-*.dist-info/licenses/LICENSE"))

    elsewhere = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": python_path_with(site)}}
    packages = ["engine", *(path.name for path in ROOT.glob("plugins/*/engine_*"))]
    script = "".join(f"import {package}; print({package}.__file__)\n" for package in packages)
    origins = call(sys.executable, "-c", script, **elsewhere).splitlines()
    assert origins == [str(site / package / "__init__.py") for package in packages]
    for source_file in [*ROOT.glob("core/**/*.cu*"), *ROOT.glob("plugins/**/*.cu*")]:
        assert list(site.rglob(source_file.name))
    flags = ["--device", "cpu", "--kernels", "torch", "--json", "--ignore-eos", "--max-tokens", "3"]
    assert '"finish_reason": "length"' in call(
        site / "bin" / "engine", "generate", tiny.path, "-p", "the", *flags, **elsewhere
    )
