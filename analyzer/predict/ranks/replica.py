"""One traced pass, divided into the units that sharding and a pipeline work on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

from analyzer.errors import AnalysisError
from analyzer.graph import Graph
from analyzer.predict.gpu import Gpu
from analyzer.predict.loop_time import Batch
from handles import Cost, Op


@dataclass(frozen=True, eq=False)
class Replica:
    """One micro-batch of the whole model, or of one rank of its tensor-parallel group, as on CUDA and with kernels.

    Its *units* are in the order of the forward pass: 0 is all before the first repeated block, then come the blocks,
    and the last is all after them. Work between two blocks goes with the earlier one. Only ``graph.lifetimes`` has the
    nodes; a search for plans traces nothing else.
    """

    graph: Graph
    gpu: Gpu
    blocks: Sequence[int]  # the modules that are repeated, if there are any
    compiled: bool  # the lifetimes are then fused already
    batch: Batch
    cost_of: Callable[[Op], Cost | None]
    # Places in ``lifetimes.weights`` of float32 weights that FSDP gathers in half precision, as which they were traced.
    narrowed: frozenset[int] = frozenset()

    @cached_property
    def called_blocks(self) -> list[int]:
        """The block of each unit from 1 on."""
        blocks = set(self.blocks)
        return list(dict.fromkeys(call.module for call in self.graph.calls if call.module in blocks))

    @property
    def units(self) -> int:
        return len(self.called_blocks) + 2

    @cached_property
    def unit_of_call(self) -> list[int | None]:
        """None for a call around the blocks, such as the root's, whose own operators are in several units."""
        numbers = {module: unit for unit, module in enumerate(self.called_blocks, 1)}
        calls, around, latest = self.graph.calls, set[int](), 0
        for call in calls:
            caller = call.parent if call.module in numbers else -1
            while caller >= 0 and caller not in around:
                around.add(caller)
                caller = calls[caller].parent
        units: list[int | None] = []
        for index, (module, caller) in enumerate(calls):
            latest = numbers.get(module, latest)
            outside = latest + 1 if latest == len(numbers) and numbers else latest
            inherited = units[caller] if caller >= 0 else None
            units.append(None if index in around else numbers.get(module, outside if inherited is None else inherited))
        return units

    @cached_property
    def unit_of_node(self) -> list[int]:
        """For ``graph.lifetimes.nodes``. An operator around the blocks goes with the one before it, or the ends."""
        units, latest, last = [], 0, self.units - 1
        for node in self.graph.lifetimes.nodes:
            if (own := self.unit_of_call[node.call]) is not None:
                latest = own
            elif latest == last - 1 and node.phase == "forward" and self.called_blocks:
                latest = last
            units.append(latest)
        return units

    @cached_property
    def unit_of_module(self) -> list[int]:
        """Where a module's own weights are: in its first call's unit, or if it has none, with its parent's."""
        first: dict[int, int] = {}
        for call, unit in zip(self.graph.calls, self.unit_of_call):
            if unit is not None:
                first.setdefault(call.module, unit)
        units: list[int] = []
        for index, module in enumerate(self.graph.modules):
            units.append(first.get(index, units[module.parent] if module.parent >= 0 else 0))
        return units

    def stages(self, count: int) -> list[range]:
        """The units of each stage of a pipeline. The blocks are dealt out so that the stages' MACs are most alike."""
        blocks = len(self.called_blocks)
        if count > 1 and count > blocks:
            raise AnalysisError(
                f"a pipeline of {count} stages needs as many repeated blocks, and the model has {blocks}"
            )
        ends, cuts = self._macs_until, [0]
        for stage in range(1, count):
            # What is left is shared evenly among the stages that are left, and each of them must get a block.
            begun = ends[cuts[-1]]
            target = begun + (ends[-1] - begun) / (count - stage + 1)
            possible = range(max(cuts[-1], 1) + 1, blocks + 2 - (count - stage))
            cuts.append(min(possible, key=lambda cut, target=target: abs(ends[cut] - target)))  # type: ignore[misc]
        return [range(start, stop) for start, stop in pairwise([*cuts, self.units])]

    @cached_property
    def _macs_until(self) -> list[int]:
        """Before each unit, and after the last."""
        macs: Counter[int] = Counter()
        for (op, unit), calls in Counter(
            zip((node.op for node in self.graph.lifetimes.nodes), self.unit_of_node)
        ).items():
            macs[unit] += calls * cost.macs if (cost := self.cost_of(op)) else 0
        return list(accumulate((macs[unit] for unit in range(self.units)), initial=0))
