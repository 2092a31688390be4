"""Read ``--arg NAME=VALUE``."""

from __future__ import annotations

import ast
import re
import warnings
from typing import Any, NamedTuple

from analyzer.errors import AnalysisError

_WORDS = {"true": True, "false": False, "null": None}  # not "none", which many builders take as text


class Setting(NamedTuple):
    name: str
    value: Any


class _BareWords(ast.NodeTransformer):
    """A shell strips quotes, so a word that names no constant is text."""

    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(_WORDS.get(node.id.lower(), node.id))


def parse_setting(text: str) -> Setting:
    """The value is written as in Python or JSON. Anything else is text.

    >>> [parse_setting(text).value for text in ("n=10", "bias=false", "widths=16,32", "model=yolov8n.yaml")]
    [10, False, (16, 32), 'yolov8n.yaml']
    """
    name, named, value = (part.strip() for part in text.partition("="))
    if not named or not value or not all(part.isidentifier() for part in name.split(".")):
        raise AnalysisError(f"cannot read {text!r}; write it as NAME=VALUE, like num_classes=10")
    if re.fullmatch(r"\d{1,3}(,\d{3})+", value) and ",0" in value:
        raise AnalysisError(f"cannot read {value!r}; write a number without commas, or a list in brackets")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python's, about text such as 1if that is nearly code
            return Setting(name, ast.literal_eval(_BareWords().visit(ast.parse(value, mode="eval"))))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        if value[0] in "([{'\"":
            raise AnalysisError(f"cannot read the value {value!r}; write it as in Python, like [16, 32]") from None
        return Setting(name, value)
