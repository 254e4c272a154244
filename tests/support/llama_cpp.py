"""llama.cpp's programs and source, which `.ci/install-llama-cpp` puts in place. Tests skip without them."""

import shutil
import subprocess
from pathlib import Path

import pytest

_HOME = Path(__file__).parents[2] / ".llama.cpp"
_ADVICE = "is missing: run .ci/install-llama-cpp"


def source(path=""):
    """A file or folder of llama.cpp's source, such as `models/ggml-vocab-qwen2.gguf`."""
    if not (found := _HOME / "source" / path).exists():
        pytest.skip(f"llama.cpp's source {_ADVICE}")
    return found


def program(name):
    if not (found := shutil.which(name, path=_HOME / "programs" / "bin") or shutil.which(name)):
        pytest.skip(f"{name} {_ADVICE}")
    return Path(found)


def run(name, *arguments):
    """Returns the finished process, with its output as text."""
    command = [program(name), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr[-2000:]
    return done
