"""Which values go to memory. Any other is a formula, which is computed anew inside each loop that uses it."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from analyzer.predict.fusion.dataflow import dense
from analyzer.predict.fusion.steps import Access, Kind, Read, Step, Value
from handles import TensorSpec

# Inductor stores a formula that exceeds these.
_MOST_READS, _MOST_READS_IF_SHARED, _MOST_OPERATIONS = 8, 4, 30
_MOST_PARTS = 8  # of a concatenation that is a formula
# A reduction with too few results to occupy a GPU is done in stages. The figures are Inductor's, for about 128 SMs.
_ENOUGH_ROWS, _ROW_PER_BLOCK, _BLOCKS_FOR_ROWS = 256, 8192, 512
_ENOUGH_COLUMNS, _TILE, _BLOCKS_FOR_COLUMNS = 8192, 128, 1024


class Formula(NamedTuple):
    loads: dict[Hashable, Read]  # by the value and the part of it
    steps: dict[Step, None]


@dataclass(eq=False, slots=True)
class Loop:
    """A step whose results go to memory. Its ``loads`` are from memory too, and its ``steps`` include the inlined."""

    step: Step
    loads: list[Read]
    steps: Iterable[Step] = ()  # none for a library's kernel, and for parts that are joined where they lie


def loops_of(steps: list[Step]) -> list[Loop]:
    inliner = _Inliner()
    for step in steps:
        inliner.add(step)
    return inliner.loops


class _Inliner:
    def __init__(self) -> None:
        self.loops: list[Loop] = []
        self._formulas: dict[Value, Formula] = {}

    def add(self, step: Step) -> None:
        if step.kind is Kind.LIBRARY:
            self.loops.append(Loop(step, step.reads))
        elif step.kind is Kind.CONCAT and not self._is_formula(step):
            self._add_parts(step)
        elif step.kind is Kind.REDUCTION and (stages := _stages(step)):
            self._store(stages[0], self._formula(stages[0]))
            self.add(stages[1])
        elif _is_stored(step, formula := self._formula(step)):
            self._store(step, formula)
        else:
            self._formulas[step.outputs[0]] = formula

    def _store(self, step: Step, formula: Formula) -> None:
        self.loops.append(Loop(step, list(formula.loads.values()), formula.steps))

    def _formula(self, step: Step) -> Formula:
        loads: dict[Hashable, Read] = {}
        steps: dict[Step, None] = {}
        for read in step.reads:
            inner, part = self._formulas.get(read.value), (read.place.offset, read.elements)
            if inner is None:
                _include(loads, (read.value, part), read)
                continue
            steps.update(inner.steps)
            is_whole = read.elements == read.value.elements
            for key, load in inner.loads.items():
                if not is_whole:
                    key, load = (key, part), load._replace(elements=_share(load, read))
                _include(loads, key, load if load.access >= read.access else Read(*load[:3], read.access))
        steps[step] = None
        return Formula(loads, steps)

    def _is_formula(self, concat: Step) -> bool:
        """Otherwise each part is written into the result by a loop of its own."""
        parts = [read.value for read in concat.reads]
        if len(parts) > _MOST_PARTS or any(self._is_shared(part, concat) for part in parts):
            return False
        are_copied = [not self._can_move(read) for read in concat.reads]
        if all(user.kind in (Kind.POINTWISE, Kind.CONCAT) and not user.is_window for user in concat.outputs[0].users):
            return any(are_copied)
        loads = (load for part in parts if part in self._formulas for load in self._formulas[part].loads.values())
        return all(are_copied) and not any(
            load.value.maker and load.value.maker.kind is Kind.REDUCTION for load in loads
        )

    def _is_shared(self, part: Value, concat: Step) -> bool:
        others = [user for user in part.users if user is not concat and user.graph == concat.graph]
        is_sliced = any(read.value is part and read.elements < part.elements for read in concat.reads)
        return not is_sliced and any(part in self._formulas or user.kind is Kind.POINTWISE for user in others)

    def _can_move(self, read: Read) -> bool:
        """Whether the loop that stores this value can be made to write it anywhere."""
        value, maker = read.value, read.value.maker
        is_generated = maker is not None and maker.kind is not Kind.LIBRARY and value not in self._formulas
        is_whole = read.elements == value.elements == read.place.spec.numel
        return is_generated and is_whole and value.home is None and not value.is_output

    def _add_parts(self, concat: Step) -> None:
        (joined,), parts = concat.outputs, []
        for read in concat.reads:
            part, spec = read.value, TensorSpec(read.place.spec.shape, joined.place.spec.dtype)
            if not self._can_move(read) or part.maker is None or part.maker.graph != concat.graph:
                access = Access.ALIGNED if read.elements == part.elements == spec.numel else Access.SCATTERED
                copy = replace(
                    concat, kind=Kind.POINTWISE, reads=[read._replace(access=access)], elements=spec.numel, cost=1
                )
                part = Value(dense(spec, joined.place), spec.numel, spec.nbytes, copy)
                copy.outputs = [part]
                self._store(copy, self._formula(copy))
            part.home = joined
            parts.append(Read(part, part.place, 0, Access.SCATTERED))
        self.loops.append(Loop(concat, parts))


def _include(loads: dict[Hashable, Read], key: Hashable, load: Read) -> None:
    if key not in loads or loads[key].access < load.access:
        loads[key] = load


def _share(load: Read, read: Read) -> int:
    """How much of a load goes into the part of a formula's value that is read."""
    if load.access is Access.BROADCAST:
        return min(load.elements, read.elements)
    return -(-load.elements * read.elements // read.value.elements)


def _is_stored(step: Step, formula: Formula) -> bool:
    (value,), reads = step.outputs, len(formula.loads)
    if step.kind in (Kind.REDUCTION, Kind.UPDATE) or step.is_stored or value.is_output:
        return True
    for user in value.users:
        if user.needs_in_memory(value) or user.graph != step.graph or (user.is_window and reads > 1):
            return True
    if reads > (_MOST_READS_IF_SHARED if len(value.users) > 1 or step.is_shared else _MOST_READS):
        return True
    return reads + sum(member.cost for member in formula.steps) > _MOST_OPERATIONS


def _stages(step: Step) -> tuple[Step, Step] | None:
    """A reduction to partial results, and the reduction of those; or None if one stage will do."""
    (result,) = step.outputs
    results, length = result.elements, step.elements // result.elements
    if step.is_inner:
        pieces = min(-(-length // _ROW_PER_BLOCK), -(-_BLOCKS_FOR_ROWS // results)) if results < _ENOUGH_ROWS else 1
    else:
        blocks = -(-results // _TILE)
        pieces = min(-(-length // _TILE), -(-_BLOCKS_FOR_COLUMNS // blocks)) if results < _ENOUGH_COLUMNS else 1
    if pieces <= 1:
        return None
    spec, first = TensorSpec((results, pieces)), replace(step, is_rowwise=False, is_partial=True)
    partial = Value(dense(spec, result.place), spec.numel, spec.nbytes, first)
    first.outputs, reads = [partial], [Read(partial, partial.place, spec.numel, Access.SCATTERED)]
    result.maker = replace(step, reads=reads, elements=spec.numel, is_inner=True, is_rowwise=False)
    return first, result.maker
