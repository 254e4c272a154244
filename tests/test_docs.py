import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(
        re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    )
}


@pytest.mark.hub
@pytest.mark.parametrize("name", EXAMPLES)
def test_examples_run(name, tmp_path):
    (script := tmp_path / "example.py").write_text(EXAMPLES[name], encoding="utf-8")
    assert subprocess.run([sys.executable, script], check=True, stdout=subprocess.PIPE).stdout.strip()


def test_the_files_that_the_architecture_page_names_exist():
    named = re.findall(r"`(\w+/\w+\.py)`", (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8"))
    assert named
    assert [name for name in named if not (ROOT / "core" / "engine" / name).exists()] == []
