"""Which loops share a kernel: those of the same size, where one reads what the other writes or both read the same."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from analyzer.predict.fusion.inlining import Loop
from analyzer.predict.fusion.steps import Access, Kind, Value

_MOST_LOOPS = 64  # in a kernel; it is also how far apart two loops may be that only read the same
_RECENT_READERS = 8  # of a value, that are tried
# Sums down the columns share a kernel with sums along the rows only in a matrix that is this large and tall.
_MIXED_ELEMENTS, _MIXED_ROWS, _MIXED_COLUMNS = 5 * 2**20, 4096, 16384


@dataclass(eq=False, slots=True)
class Group:
    """One kernel. It runs after the groups that it ``needs``, whose positions are lower."""

    loops: list[Loop]
    position: int
    elements: int
    rows: int  # the results of each of its reductions; 0 without any
    is_rowwise: bool
    needs: set[Group] = field(default_factory=set)
    feeds: set[Group] = field(default_factory=set)


def groups_of(loops: list[Loop]) -> list[Group]:
    """In the order in which they run."""
    group_of: dict[Loop, Group] = {}
    writer: dict[Value, Loop] = {}
    readers: dict[tuple[Value, int], list[Loop]] = defaultdict(list)  # by where they start in the value
    for position, loop in enumerate(loops):
        step = loop.step
        rows = step.outputs[0].elements if step.kind is Kind.REDUCTION else 0
        group = group_of[loop] = Group([loop], position, step.elements, rows, step.is_rowwise)
        for load in loop.loads:
            if load.value in writer:
                needed = group_of[writer[load.value]]
                group.needs.add(needed)
                needed.feeds.add(group)
        writer.update(dict.fromkeys(step.outputs, loop))
        if not loop.steps:
            continue
        for load in sorted(loop.loads, key=lambda load: -load.elements):
            partners = [writer[load.value]] if load.value in writer else []
            if load.access is not Access.BROADCAST and load.elements:
                partners += readers[load.value, load.place.offset][-_RECENT_READERS:]
                readers[load.value, load.place.offset].append(loop)
            for partner in partners:
                other = group_of[partner]
                if other is not group and partner.steps and partner.step.graph == step.graph:
                    first, second = (other, group) if other.position < group.position else (group, other)
                    if _merge(first, second):
                        group = first
                        group_of.update(dict.fromkeys(second.loops, first))
    return sorted(dict.fromkeys(group_of.values()), key=lambda group: group.position)


def _merge(first: Group, second: Group) -> bool:
    """Put the second group into the first, if they can be one kernel."""
    if len(first.loops) + len(second.loops) > _MOST_LOOPS or not _have_one_shape(first, second):
        return False
    if first in second.needs:
        if not _is_at_hand(first, second):
            return False
    elif second.position - first.position > _MOST_LOOPS:
        return False
    if any(group.position > first.position for group in second.needs):
        if any(group.position < second.position for group in first.feeds):
            return False
        first.position = second.position
    if second.rows and (not first.rows or second.is_rowwise):
        first.elements, first.rows, first.is_rowwise = second.elements, second.rows, second.is_rowwise
    first.loops += second.loops
    for group in second.needs:
        group.feeds.remove(second)
        group.feeds.add(first)
    for group in second.feeds:
        group.needs.remove(second)
        group.needs.add(first)
    first.needs = (first.needs | second.needs) - {first}
    first.feeds = (first.feeds | second.feeds) - {first}
    return True


def _have_one_shape(first: Group, second: Group) -> bool:
    if not first.rows and not second.rows:
        return first.elements == second.elements
    if first.rows and second.rows:
        if first.elements != second.elements:
            return False
        if first.is_rowwise == second.is_rowwise:
            return first.rows == second.rows
        return first not in second.needs and _is_tall(first if first.is_rowwise else second)
    reduction, other = (first, second) if first.rows else (second, first)
    is_staged = not reduction.is_rowwise and any(loop.step.is_partial for loop in reduction.loops)
    return other.elements == reduction.rows or (other.elements == reduction.elements and not is_staged)


def _is_tall(group: Group) -> bool:
    columns = group.elements // group.rows
    return (
        group.elements >= _MIXED_ELEMENTS and group.rows >= max(_MIXED_ROWS, 2 * columns) and columns <= _MIXED_COLUMNS
    )


def _is_at_hand(first: Group, second: Group) -> bool:
    """Whether each thread of the second group has itself computed all that it reads from the first."""
    written = {loop.step.outputs[0]: loop.step for loop in first.loops}
    for loop in second.loops:
        for value, _, _, access in loop.loads:
            if (step := written.get(value)) is None:
                continue
            is_of_its_row = first.is_rowwise and value.elements == first.rows
            if step.kind is Kind.UPDATE or access > (Access.BROADCAST if is_of_its_row else Access.ALIGNED):
                return False
            if step.kind is Kind.REDUCTION and value.elements != first.rows:  # a partial sum down the columns
                return False
    return True
