"""The cheapest set of vertices that separates two others in a directed graph without cycles."""

from __future__ import annotations

from collections import deque
from collections.abc import Container, Iterable, Mapping
from math import inf


def cheapest_cut(
    weights: Mapping[int, int], edges: Mapping[int, Iterable[int]], starts: Iterable[int], ends: Container[int]
) -> set[int]:
    """The lightest set that meets every path from ``starts`` to ``ends``. Of equals, the one nearest the starts.

    >>> cheapest_cut({0: 5, 1: 5, 2: 7, 3: 9}, {0: [2], 1: [2], 2: [3], 3: []}, starts=[0, 1], ends={3})
    {2}

    It pushes a maximum flow, from one start at a time. What a search reaches without finding an end can never lead to
    one, and is not searched again. So the time is linear where the paths are short.
    """
    # Vertex v is entered at 2v and left at 2v + 1.
    room: dict[int, dict[int, float]] = {}
    for vertex, weight in weights.items():
        room[2 * vertex], room[2 * vertex + 1] = {2 * vertex + 1: weight}, {2 * vertex: 0}
    for vertex, successors in edges.items():
        for successor in successors:
            room[2 * vertex + 1][2 * successor], room[2 * successor][2 * vertex + 1] = inf, 0
    cut_off: set[int] = set()
    for start in starts:
        while path := _path(room, 2 * start, ends, cut_off):
            amount = min(room[here][there] for here, there in path)
            for here, there in path:
                room[here][there] -= amount
                room[there][here] += amount
    return {vertex for vertex in weights if 2 * vertex in cut_off and 2 * vertex + 1 not in cut_off}


def _path(
    room: dict[int, dict[int, float]], start: int, ends: Container[int], cut_off: set[int]
) -> list[tuple[int, int]]:
    """The edges of a shortest path with room left. If there is none, all that was reached is added to ``cut_off``."""
    came_from, queue = {start: start}, deque([start])
    while queue:
        here = queue.popleft()
        if here % 2 and here // 2 in ends:
            path = []
            while here != start:
                path.append((came_from[here], here))
                here = came_from[here]
            return path
        for there, left in room[here].items():
            if left and there not in came_from and there not in cut_off:
                came_from[there] = here
                queue.append(there)
    cut_off.update(came_from)
    return []
