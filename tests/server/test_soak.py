import subprocess
import sys

from tests.support.server import ROOT


def test_a_short_soak():
    sizes = [
        "--calls",
        "200",
        "--clients",
        "16",
        "--shortest",
        "40",
        "--longest",
        "300",
        "--kv-tokens",
        "1200",
    ]
    command = [sys.executable, "-m", "benchmarks.soak", "--device", "cpu", "--dtype", "float32", *sizes]
    result = subprocess.run([*command, "--faults", "kill"], cwd=ROOT, capture_output=True, text=True)
    assert "All checks hold." in result.stdout, result.stdout + result.stderr
