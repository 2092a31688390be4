"""Sum a graph's collectives."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from analyzer.analysis.counts import Entry
from analyzer.graph import Graph
from handles.collectives import collective_of


def collective_entries(graph: Graph, modules: Sequence[int]) -> tuple[Entry, ...]:
    """``modules`` has the one that each call is charged to. A collective is entered under its kind."""
    nodes = [(node, span.stage, span.times) for span in graph.spans for node in graph.nodes[span.nodes]]
    if graph.lifetimes.differs_from_cpu:  # as with ``bytes``, the backward pass's are those that ran on the device
        nodes = [item for item in nodes if item[0].phase == "forward"]
        nodes += [(node, "", 1) for node in graph.lifetimes.nodes if node.phase != "forward"]
    calls: Counter[tuple[int, str, str, str, int]] = Counter()
    sizes = calls.copy()
    for node, stage, times in nodes:
        if times and (collective := collective_of(node.op)) and collective.nbytes:
            stage = stage if node.phase == "forward" else ""
            key = modules[node.call], collective.kind, node.phase, stage, collective.group_size
            calls[key] += times
            sizes[key] += times * collective.nbytes
    entries = []
    for key, count in calls.items():
        module, kind, phase, stage, group_size = key
        entries.append(Entry(module, kind, "other", phase, count, 0, 0, 0, 0, 0, 0, 0, stage, sizes[key], group_size))
    return tuple(entries)
