"""docs/messages.md quotes only messages that the source has, and lacks no note or warning.

The page quotes a message in bold, with ``…`` for a part that varies. The source is read as text, and is not imported.
"""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
VARIES = "\0"
# Calls whose argument is a note or a warning.
TELLS = re.compile(r".*\b(note|notes\.append|warnings\.append|warnings\.warn|_logger\.warning)")
# Files, or functions in them, in which every sentence is a note or a reason why a time is extrapolated.
ONLY_NOTES = {
    "notes.py": ["NoteKind"],
    "caveats.py": ["_NOT_MEASURED", "why_unlike_measured"],
    "predict/speed/evidence.py": ["why_links", "why_extrapolated", "_why_gpu"],
    "cli/models/flash/uses.py": ["Use"],
    "measure/stage.py": ["caveats"],
    "render/several/words.py": ["_own_notes"],
    "spreading.py": ["notes_on_layout"],
}


def strings_in(node):
    """Every string but the docstrings, with a mark for each field of an f-string."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif isinstance(node, ast.JoinedStr):
        yield "".join(part.value if isinstance(part, ast.Constant) else VARIES for part in node.values)
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from strings_in(child)


def name_of(node):
    return ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else getattr(node, "name", None)


def is_quoted(message, quote):
    """Whether the message has the quote's fixed parts, in their order."""
    position = 0
    for part in quote.split("…"):
        if (position := message.find(part.strip(), position)) < 0:
            return False
        position += len(part.strip())
    return True


@pytest.fixture(scope="module")
def quotes():
    page = (ROOT / "docs" / "messages.md").read_text(encoding="utf-8")
    return re.findall(r"\*\*(.+?)\*\*", page)


@pytest.fixture(scope="module")
def trees():
    package = ROOT / "analyzer"
    return {path.relative_to(package).as_posix(): ast.parse(path.read_bytes()) for path in package.rglob("*.py")}


def unexplained(nodes, quotes):
    """A quote of few words, such as "cannot read …", is too general to stand for a note."""
    specific = [quote for quote in quotes if len(quote.replace("…", "").split()) >= 3]
    sentences = {text for node in nodes for text in strings_in(node) if len(text.replace(VARIES, "").split()) >= 3}
    assert sentences
    return sorted(text for text in sentences if not any(is_quoted(text, quote) for quote in specific))


def test_each_quoted_message_is_in_the_source(quotes, trees):
    messages = {text for tree in trees.values() for text in strings_in(tree) if " " in text}
    assert quotes
    assert [quote for quote in quotes if not any(is_quoted(message, quote) for message in messages)] == []


@pytest.mark.parametrize("file", ONLY_NOTES)
def test_each_kind_of_note_is_on_the_page(file, quotes, trees):
    nodes = [node for node in ast.walk(trees[file]) if name_of(node) in ONLY_NOTES[file]]
    assert sorted(map(name_of, nodes)) == sorted(ONLY_NOTES[file])
    assert unexplained(nodes, quotes) == []


def test_each_note_or_warning_that_is_worded_where_it_is_given_is_on_the_page(quotes, trees):
    calls = (node for tree in trees.values() for node in ast.walk(tree) if isinstance(node, ast.Call) and node.args)
    told = [
        call.args[0]
        for call in calls
        if isinstance(call.args[0], (ast.Constant, ast.JoinedStr)) and TELLS.fullmatch(ast.unparse(call.func))
    ]
    assert unexplained(told, quotes) == []
