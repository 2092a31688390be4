"""Memory from the lifetimes of storages."""

from __future__ import annotations

import operator

from analyzer.analysis.counts import Memory, Moment
from analyzer.analysis.rollup import charged_modules
from analyzer.graph import Graph

# Tensors of a parameter's size and dtype that each optimizer keeps for it.
OPTIMIZER_STATES = {"sgd": 0, "sgd-momentum": 1, "adam": 2, "adamw": 2}
_TIMELINE_POINTS = 512
_level = operator.itemgetter(0)


def timeline_of(graph: Graph, levels: list[tuple[int, int, str]]) -> tuple[Moment, ...]:
    """From (bytes, call, phase). A long curve is thinned to the highest level of each stretch, which keeps the peak."""
    charged = charged_modules(graph.modules, graph.calls)
    stretch = -(-len(levels) // _TIMELINE_POINTS)
    if stretch > 1:
        levels = [max(levels[start : start + stretch], key=_level) for start in range(0, len(levels), stretch)]
    return tuple([tuple.__new__(Moment, (level, charged[call], phase)) for level, call, phase in levels])


def memory_of(graph: Graph, optimizer: str | None) -> Memory:
    lifetimes = graph.lifetimes
    state = OPTIMIZER_STATES[optimizer] * sum(spec.nbytes for spec in lifetimes.trained) if optimizer else 0
    alive = lifetimes.params + lifetimes.buffers + lifetimes.inputs + state
    levels = [(alive, 0, "forward")]
    for nbytes, _, node in lifetimes.events:
        alive += nbytes
        if nbytes > 0 and node >= 0:
            levels.append((alive, *lifetimes.nodes[node][1:3]))
    timeline = timeline_of(graph, levels)
    peak = max(timeline, key=_level)
    return Memory(
        params=lifetimes.params,
        buffers=lifetimes.buffers,
        inputs=lifetimes.inputs,
        outputs=lifetimes.outputs,
        saved=sum(lifetimes.saved.values()),
        gradients=lifetimes.gradients,
        optimizer=state,
        peak=peak.bytes,
        peak_module=graph.modules[peak.module].name,
        device=lifetimes.device,
        timeline=timeline,
        cache=lifetimes.cache,
        cache_overlap=lifetimes.cache_overlap,
    )
