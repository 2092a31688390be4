"""Write docs/operators.md from the registry. Run from the repository's root: ``python -m docs.make_operators``."""

from __future__ import annotations

from pathlib import Path
from types import ModuleType

from handles.registry import BY_TAG, FAMILIES
from handles.table import Rule, Table

PAGE = Path(__file__).with_name("operators.md")

_INTRODUCTION = """\
# Operators

Look up an operator here to see how its MACs and flops are counted. [What is counted](counting.md) explains where the
constants come from, and gives the `fvcore` and `thop` terms.

- A name without a prefix is in torch's `aten` namespace, so `mm` is `aten::mm`.
- A name covers all the operator's overloads and its in-place form, so `add` covers `add_`.
- Several rows may share a formula, and "Here:" then gives the constants for that row. For example, "`each` flops per
  element. Here: `each` = 5." means 5 flops per element.

If an operator is not listed, it may still be counted [by its tags](#by-tag), or as the sum of the operators that torch
builds it from. Otherwise it is unknown, and is left out of the totals until you [write a handle](handles.md) for it.

`python -m docs.make_operators` writes this page from the built-in handles. Each section is one of their source files.
"""

_SHOWN = {
    "each": "`each` = {}",
    "last": "`last` = {}",
    "taps": "`taps` = {}",
    "thirds": "`thirds` = {}",
    "fused": "{} more per output",
}


def _summary(documented: object) -> str:
    return " ".join((documented.__doc__ or "").split())


def _cost(rule: Rule) -> str:
    constants = [text.format(rule.bound[name]) for name, text in _SHOWN.items() if name in rule.bound]
    if "cell" in rule.bound:
        cell = rule.bound["cell"]
        constants.append(f"{cell.forward} flops per hidden unit forward, {cell.backward} backward")
    return _summary(rule.formula) + (f" Here: {', '.join(constants)}." if constants else "")


def _in_source_order(table: Table) -> list[tuple[str, Rule]]:
    # Stacked decorators are applied from the bottom up, and the usual spellings are at the top.
    rules = list(table.values())
    formulas = [rule.formula for rule in rules]
    return sorted(table.items(), key=lambda item: (formulas.index(item[1].formula), -rules.index(item[1])))


def _section(family: ModuleType) -> str:
    rows: dict[str, list[str]] = {}
    for name, rule in _in_source_order(family.HANDLES):
        rows.setdefault(_cost(rule), []).append(f"`{name.removeprefix('aten::')}`")
    lines = [f"| {', '.join(names)} | {cost} |" for cost, names in rows.items()]
    head = [f"## handles/{family.__name__.rpartition('.')[2]}.py", "", _summary(family), ""]
    return "\n".join([*head, "| operators | cost |", "|---|---|", *lines, ""])


def page() -> str:
    tags = [f"| `{tag}` | {_cost(rule)} |" for tag, rule in BY_TAG.items()]
    by_tag = [
        "## By tag",
        "",
        "torch tags its operators by kind. An `aten` operator that is not listed above is counted by its tag.",
        "",
        "| tag | cost |",
        "|---|---|",
    ]
    return "\n".join([_INTRODUCTION, *map(_section, FAMILIES), *by_tag, *tags, ""])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
