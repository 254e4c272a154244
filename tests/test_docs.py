"""The manual's examples run, its other command lines parse, and its links lead somewhere.

A `python` block is run, and a `py` block is not. A command is run if it needs no model but SmolLM2.
All of them share this process, because a new one would spend most of its time on imports.
"""

import io
import re
import runpy
import shlex
import subprocess
from pathlib import Path

import pytest

from engine.cli.main import main
from engine.cli.parser import parse
from tests.support.server import Server

ROOT = Path(__file__).resolve().parent.parent
PAGES = {
    page: page.read_text(encoding="utf-8") for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}
MODEL, ADDRESS = "HuggingFaceTB/SmolLM2-135M-Instruct", "http://127.0.0.1:8000"
FENCED = re.compile(r"^```(\w*)[^\n]*\n(.*?)^```", re.DOTALL | re.MULTILINE)


def blocks_of(text, *languages):
    return [code for language, code in FENCED.findall(text) if language in languages]


def lines_of(text, program):
    code = "".join(blocks_of(text, "sh", "console")).replace("\\\n", "")
    return re.findall(rf"^(?:\$ )?({program} .*)", code, re.MULTILINE)


def arguments_of(command):
    return shlex.split(command, comments=True)[1:]


def anchors_of(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", PAGES[page]), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


SCRIPTS = {
    f"{page.stem}-{number}": code
    for page, text in PAGES.items()
    for number, code in enumerate(blocks_of(text, "python"))
}
COMMANDS = [line for text in PAGES.values() for line in lines_of(text, "engine")]
RUNNABLE = [line for line in COMMANDS if re.match(rf"engine (plugins|matrix|(?!serve)\w+ {MODEL})", line)]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def assert_prints(code, folder, capsys):
    (script := folder / "example.py").write_text(code, encoding="utf-8")
    runpy.run_path(str(script), run_name="__main__")
    assert capsys.readouterr().out.strip()


@pytest.mark.hub
@pytest.mark.parametrize("name", [name for name, code in SCRIPTS.items() if ADDRESS not in code])
def test_a_script_runs(name, tmp_path, capsys):
    assert_prints(SCRIPTS[name], tmp_path, capsys)


@pytest.mark.hub
@pytest.mark.parametrize("command", RUNNABLE)
def test_a_command_runs(command, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Say hello.\n"))
    assert main(arguments_of(command)) == 0
    assert capsys.readouterr().out.strip()


@pytest.mark.hub
def test_the_server_answers_the_clients(tmp_path, capsys):
    """It takes a free port, and they are sent there."""
    page = PAGES[ROOT / "docs" / "serving.md"]
    _, model, *flags = arguments_of(lines_of(page, "engine")[0])
    curls = [line for line in lines_of(page, "curl") if '"smol"' in line]
    scripts = [code for code in SCRIPTS.values() if ADDRESS in code]
    assert model == MODEL and curls and scripts
    with Server(model, tmp_path, *flags, with_hazards=False) as server:
        url = server.wait_ready().url
        for curl in curls:
            assert ADDRESS in curl
            words = ["curl", "--fail", "--noproxy", "*", *arguments_of(curl.replace(ADDRESS, url))]
            assert b'"finish_reason"' in subprocess.run(words, check=True, capture_output=True).stdout
        for code in scripts:
            assert_prints(code.replace(ADDRESS, url), tmp_path, capsys)


@each_page
def test_every_command_line_parses(page, capsys):
    quoted = re.findall(r"`(engine [^`]+)`", FENCED.sub("", PAGES[page]))
    for command in {*quoted, *lines_of(PAGES[page], "engine")}:
        try:
            parse(arguments_of(command))
        except SystemExit as ended:
            assert ended.code == 0, f"{command}\n{capsys.readouterr().err}"


@each_page
def test_every_link_leads_somewhere(page):
    def leads_somewhere(link):
        path, _, anchor = link.partition("#")
        target = (page.parent / path).resolve() if path else page
        return target.exists() and (not anchor or anchor in anchors_of(target))

    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", FENCED.sub("", PAGES[page]))
    assert [link for link in links if not leads_somewhere(link)] == []


@each_page
def test_the_files_that_a_page_names_exist(page):
    """A path may leave out its first folders, which the text then gives."""
    folders = "core", "plugins", "tests", "examples", "benchmarks"
    files = "".join(f"{path.as_posix()}\n" for folder in folders for path in (ROOT / folder).rglob("*.*"))
    named = re.findall(r"`([\w/]+\.(?:py|cuh?))`", PAGES[page])
    assert named or page.name != "architecture.md"
    assert [name for name in named if f"/{name}\n" not in files and name != "convert_lora_to_gguf.py"] == []


def test_the_manual_lists_every_page_and_links_every_example():
    readme, manual = PAGES[ROOT / "README.md"], "".join(PAGES.values())
    assert [page.name for page in ROOT.glob("docs/*.md") if f"](docs/{page.name})" not in readme] == []
    scripts = [*ROOT.glob("examples/*.py"), *ROOT.glob("examples/*.sh")]
    assert [each.name for each in scripts if f"examples/{each.name})" not in manual] == []
