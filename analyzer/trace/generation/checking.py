"""Whether the steps that a pass left out follow from those that it traced."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache

from analyzer.analysis.tally import tally
from analyzer.graph import WHOLE_PASS, Graph, Span
from analyzer.trace.generation.schedule import Schedule, around
from analyzer.trace.generation.watch import Loop
from handles.registry import HandleSet


def close_unsound_gaps(loops: Sequence[Loop], graph: Graph, handles: HandleSet, schedule: Schedule) -> bool:
    """Add to the schedule what the pass has shown it to lack. Gives whether there was anything."""
    amounts = cache(lambda place: _amounts_in(graph.spans[place], graph, handles))

    def is_straight(loop: Loop, lengths: Iterable[int]) -> bool:
        places = {length: loop.traced.get(length) for length in lengths}
        return None not in places.values() and _on_one_line([(x, amounts(place)) for x, place in places.items()])

    lacked = False
    for number, loop in enumerate(loops):
        for gap in loop.gaps:
            if not is_straight(loop, (gap.start - 2, gap.start - 1, gap.stop, gap.stop + 1)):
                schedule.look_inside(number, gap)
                lacked = True
        for probe, period in loop.stops.probes.items() if loop.stops else ():
            hides_multiple = any(-gap.start % period < len(gap) for gap in loop.gaps)
            if hides_multiple and probe in loop.traced and not is_straight(loop, around(probe)):
                schedule.trace_every(period, number, loop.steps)
                lacked = True
    return lacked


def close_fatal_gap(loops: Sequence[Loop], schedule: Schedule) -> bool:
    """The model failed. Gives whether that was just after a gap, which may then be the cause."""
    is_suspect = bool(loops and loops[-1].gaps) and loops[-1].length <= loops[-1].gaps[-1].stop + 1
    if is_suspect:
        schedule.look_inside(len(loops) - 1, loops[-1].gaps[-1])
    return is_suspect


def _amounts_in(span: Span, graph: Graph, handles: HandleSet) -> Counter[tuple]:
    """Every number that a step adds to a report."""
    entries, unknown = tally(replace(graph, nodes=graph.nodes[span.nodes], spans=WHOLE_PASS), handles)
    amounts: Counter[tuple] = Counter((call.module,) for call in graph.calls[span.calls])
    amounts.update({(item.module, item.operator): item.calls for item in unknown})
    amounts.update({(*entry[:4], at): n for entry in entries for at, n in enumerate(entry.amounts) if n})
    return amounts


def _on_one_line(points: Sequence[tuple[int, Counter[tuple]]]) -> bool:
    """The first two points are neighbours, and give the slope."""
    (start, first), (_, second), *others = points
    return all(
        amounts[key] == first[key] + (length - start) * (second[key] - first[key])
        for length, amounts in others
        for key in amounts.keys() | first.keys() | second.keys()
    )
