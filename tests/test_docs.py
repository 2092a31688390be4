"""The examples in the README and the manual run, and print what is shown."""

import re
import shlex
from pathlib import Path

import pytest

from analyzer.cli import main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.S | re.M)


def text_of(page):
    return page.read_text(encoding="utf-8")


def lines(text):
    return [line.rstrip() for line in text.strip("\n").splitlines()]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in text_of(page)], ids=lambda page: page.name)
def test_python_examples(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for code, shown in BLOCK.findall(text_of(page)):
        exec(compile(code, page.name, "exec"), namespace)
        printed = capsys.readouterr().out
        if shown:
            assert lines(printed) == lines(shown)


def test_the_readmes_first_command(capsys):
    command, shown = re.search(
        r"^scripts/run (.*?)\s*(?:#.*?)?\n.*?^```text\n(.*?)^```", text_of(PAGES[0]), re.S | re.M
    ).groups()
    assert main(shlex.split(command)) == 0
    assert lines(capsys.readouterr().out) == lines(shown)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", re.sub(r"```.*?```|`[^`\n]*`", "", text_of(page), flags=re.S))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in text_of(PAGES[0])] == []
