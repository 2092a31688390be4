"""The examples in the README and the manual run, and print what is shown.

A ``python`` block is executed. A ``console`` block is run if a ``text`` block follows it. Otherwise only its options
are read, since its model may be on a hub. In a ``text`` block, ``...`` stands for whatever is left out.

A prediction follows the kernels of the installed torch. So a page's predictions are compared only on the pinned one.
"""

import doctest
import importlib
import re
import shlex
import sys
from importlib import metadata
from pathlib import Path

import pytest

from analyzer.cli import main
from analyzer.cli.app import _COMMANDS
from analyzer.trace.torch_internals.fake_mesh import why_no_fake_mesh

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|console)\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.S | re.M)
PROGRAM = re.compile(r"^(?:flop-analyzer|scripts/run|python -m analyzer) (.*)", re.M)
FILE_NAME = re.compile(r"# ([\w-]+\.py)\n")
PREDICTS = re.compile(r"\b(estimate|plan|largest_batch)\b|--gpu")
SPLITS_TENSORS = re.compile(r"\btensor=|--tensor")
IS_PINNED = f"torch=={metadata.version('torch').partition('+')[0]}" in (ROOT / "constraints.txt").read_text().split()


def text_of(page):
    return page.read_text(encoding="utf-8")


def prose_of(page):
    return re.sub(r"```.*?```", "", text_of(page), flags=re.S)


def pages_with(text):
    return pytest.mark.parametrize("page", [p for p in PAGES if text in text_of(p)], ids=lambda page: page.name)


def commands_in(block):
    return [shlex.split(line, comments=True) for line in PROGRAM.findall(block.replace("\\\n", " "))]


def tidy(text):
    return "".join(line.rstrip() + "\n" for line in text.strip("\n").splitlines())


def assert_shows(shown, printed):
    shown, printed = tidy(shown), tidy(printed)
    if not doctest.OutputChecker().check_output(re.sub(r"(?m)^ *\.\.\.\n", "...", shown), printed, doctest.ELLIPSIS):
        assert printed == shown


@pytest.mark.filterwarnings("ignore")
@pages_with("```")
def test_examples(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setattr(sys, "path", sys.path[:])
    namespace, is_exact = {"__name__": "example"}, True
    for language, code, shown in BLOCK.findall(text_of(page)):
        if language == "python" or shown:
            is_exact = is_exact and (IS_PINNED or not PREDICTS.search(code))
            if SPLITS_TENSORS.search(code) and (reason := why_no_fake_mesh()):
                pytest.skip(reason)
        capsys.readouterr()
        if language == "python":
            if named := FILE_NAME.match(code):  # a file that the page's commands go on to use
                Path(named[1]).write_text(code, encoding="utf-8")
            exec(compile(code, page.name, "exec"), namespace)
        elif shown:
            for words in commands_in(code):
                main(words)
        out, err = capsys.readouterr()
        if shown and not is_exact:
            assert (out or err) and ("flop-analyzer: error:" in err) == ("flop-analyzer: error:" in shown), err
        elif shown:
            assert_shows(shown, err + out if re.search(r"(?m)^flop-analyzer: ", shown) else out)


@pages_with("```console")
def test_commands_have_the_options_shown(page, monkeypatch, capsys):
    for name in ("count", *_COMMANDS):
        monkeypatch.setattr(importlib.import_module(f"analyzer.cli.{name}"), "run", lambda args: 0)
    for language, code, shown in BLOCK.findall(text_of(page)):
        for words in commands_in(code) if language == "console" and not shown else []:
            assert main(words) == 0, capsys.readouterr().err


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pages_with("](")
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`\n]*`", "", prose_of(page)))
    targets = [(page.parent / (name or page.name), anchor) for name, anchor in links]
    assert [path.name for path, _ in targets if not path.exists()] == []
    assert [f"{path.name}#{anchor}" for path, anchor in targets if anchor and anchor not in anchors_of(path)] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in text_of(PAGES[0])] == []
