"""The layouts of mmengine and fvcore: rows of the complexity and parameter tables, and the architecture string."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence, Set
from typing import NamedTuple

from analyzer.render.text import printable
from analyzer.render.units import format_count

_LEGEND = (
    "N/A indicates a possibly missing statistic due to how the module was called. "
    "Missing values are still included in the parent's total."
)


class Item(NamedTuple):
    """A module or a parameter. A list of them starts at the root, and each is followed by all that it holds."""

    name: str
    parent: int  # -1 for the root
    params: int | None  # elements, those of descendants included; None for a module with no parameter in it
    shape: tuple[int, ...] | None = None  # None for a module


class Column(NamedTuple):
    """One count, by module name."""

    counts: Mapping[str, float]
    uncalled: Set[str] = frozenset()


class Layer(NamedTuple):
    """One place in the module tree, in the order in which ``print(model)`` shows them."""

    depth: int
    key: str  # the attribute that holds it
    name: str  # the whole path
    kind: str | None  # the class name; None for an empty slot
    settings: str = ""  # its extra_repr()


def short_count(value: float, decimals: int = 3) -> str:
    """A count as these layouts spell it."""
    return format_count(value, decimals=decimals, early=True)


def complexity_rows(
    items: Sequence[Item], columns: Sequence[Column], *, max_depth: int, show_shapes: bool
) -> list[list[str]]:
    """Name, parameters and one cell per column, for each item with a count in it, down to ``max_depth`` rows deep."""
    children = _children_shown(items, columns, show_shapes)
    rows = []
    shared = ""  # where the root folds into a descendant, that name is left off all the others
    pending = [(0, 0)]
    while pending:
        index, depth = pending.pop()
        counts = _counts(items[index], columns)
        while len(children[index]) == 1 and _same_row(items[index], counts, items[children[index][0]], columns):
            index = children[index][0]
            counts = [old if new is None else new for old, new in zip(counts, _counts(items[index], columns))]
        item, indent = items[index], " " * depth
        if depth == 0 and index:
            shared = item.name + "."
        row = [indent + (item.name.removeprefix(shared) or "model")]
        if item.shape is not None:
            row += [indent + str(item.shape), *[""] * len(columns)]
        else:
            row.append("" if item.params is None else indent + short_count(item.params))
            row += [indent if count is None else indent + short_count(count) for count in counts]
        rows.append(row)
        if depth < max_depth:
            pending += [(child, depth + 1) for child in reversed(children[index])]
    return rows


def _children_shown(items: Sequence[Item], columns: Sequence[Column], show_shapes: bool) -> list[list[int]]:
    """For each item, the children that have a count somewhere in them; those with parameters come first."""
    children: list[list[int]] = [[] for _ in items]
    for index in range(len(items) - 1, -1, -1):
        name, parent, params, shape = items[index]
        children[index].sort(key=lambda child: (items[child].params is None, child))
        if index == 0 or (shape is not None and not show_shapes):
            continue
        if params or children[index] or any(column.counts.get(name) for column in columns):
            children[parent].append(index)
    return children


def _counts(item: Item, columns: Sequence[Column]) -> list[float | None]:
    return [None if item.name in column.uncalled else column.counts.get(item.name, 0) for column in columns]


def _same_row(parent: Item, counts: Sequence[float | None], child: Item, columns: Sequence[Column]) -> bool:
    """Whether a module adds nothing to its only child. A blank count agrees with any other."""
    if child.shape is not None or child.params != parent.params:
        return False
    return all(a == b or a is None or b is None for a, b in zip(counts, _counts(child, columns)))


def parameter_rows(items: Sequence[Item], *, max_depth: int) -> list[list[str]]:
    """Name and size of each parameter, and of each module that holds any, down to ``max_depth``."""
    rows = []
    depths = {-1: -1}
    for index, (name, parent, params, shape) in enumerate(items):
        depth = depths[index] = depths[parent] + 1
        if index == 0 or (params is not None and depth <= max_depth):
            size = format_count(params or 0, decimals=1, early=True, trim=False, units="KMG")
            rows.append([" " * depth + (name or "model"), " " * depth + (size if shape is None else str(shape))])
    return rows


def architecture(layers: Sequence[Layer], params: Mapping[str, int], columns: Mapping[str, Column]) -> str:
    """The module tree as torch prints it, with a line of counts in each module that has any or was not called."""
    lines = [_LEGEND] if any(column.uncalled for column in columns.values()) else []
    still_open = 0
    for index, layer in enumerate(layers):
        lines += _closers(still_open, layer.depth)
        still_open = layer.depth
        indent = "  " * layer.depth
        opening = f"{indent}({printable(layer.key)}): " if layer.depth else ""
        if layer.kind is None:
            lines.append(f"{opening}None")
            continue
        opening += f"{printable(layer.kind)}("
        inside = [printable(line) for line in layer.settings.split("\n")] if layer.settings else []
        inside += _count_line(layer, params.get(layer.name, 0), columns)
        has_children = index + 1 < len(layers) and layers[index + 1].depth > layer.depth
        if has_children or len(inside) > 1:
            lines += [opening, *(f"{indent}  {line}" for line in inside)]
            still_open += 1
        else:
            lines.append(f"{opening}{''.join(inside)})")
    return "\n".join([*lines, *_closers(still_open, 0)])


def _closers(still_open: int, depth: int) -> Iterable[str]:
    return ("  " * level + ")" for level in range(still_open - 1, depth - 1, -1))


def _count_line(layer: Layer, params: int, columns: Mapping[str, Column]) -> list[str]:
    name = layer.name
    if layer.depth and not params and not any(c.counts.get(name) or name in c.uncalled for c in columns.values()):
        return []
    parts = [f"#params: {short_count(params, 2)}"]
    for label, column in columns.items():
        parts.append(f"{label}: {'N/A' if name in column.uncalled else short_count(column.counts.get(name, 0), 2)}")
    return [", ".join(parts)]
