"""What the forward pass keeps for the backward pass, and what that computes again, as AOTAutograd chooses.

It keeps the values that cost the least memory traffic, among those from which cheap steps lead to all that is needed.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace

from analyzer.graph import Node
from analyzer.predict.fusion.min_cut import cheapest_cut
from analyzer.predict.fusion.steps import Kind, Step, Value

_DEARER_EACH_STEP = 1.1  # so that of two equal choices, the one that leaves less to compute again is taken
_FARTHEST = 100


def partitioned(steps: list[Step], nodes: Sequence[Node], backward_from: int) -> list[Step]:
    """The steps of the forward pass, and then those of the backward pass with copies of the ones that it repeats."""
    forward = [step for step in steps if step.node < backward_from]
    backward = steps[len(forward) :]
    if not backward:
        return steps
    bound = _bound_to_backward(backward, nodes)
    needed = dict.fromkeys(read.value for step in bound for read in step.reads if read.value.maker not in bound)
    kept = _values_to_keep(list(needed), _unrepeatable(forward, bound, nodes))
    return _with_early_steps(forward, backward, kept) + _with_repeats(list(bound), kept)


def _bound_to_backward(backward: list[Step], nodes: Sequence[Node]) -> dict[Step, None]:
    """The others, such as the mask for a ReLU's gradient, could be computed in either pass."""
    bound = {backward[0]: None}  # the gradient of the loss
    for step in backward:
        is_free = step.is_repeatable and nodes[step.node].phase != "recompute" and not step.outputs[0].is_result
        if not is_free or any(read.value.maker in bound for read in step.reads):
            bound[step] = None
    return bound


def _is_fusible(step: Step) -> bool:
    return step.is_repeatable or step.kind is Kind.REDUCTION or (step.kind is Kind.POINTWISE and not step.reads)


def _unrepeatable(forward: list[Step], bound: dict[Step, None], nodes: Sequence[Node]) -> set[Step]:
    """Besides the costly steps, those that would not fuse with their users if they were repeated."""
    found = {step for step in forward if not step.is_repeatable}
    order = {step: position for position, step in enumerate(forward)}
    barrier: dict[Step, int] = {}  # the first step downstream that cannot share a kernel with this one
    for step in reversed(forward):
        barrier[step] = len(forward)
        for value in step.outputs:
            users = [user for user in value.users if user in order]
            first = min((barrier[user] for user in users), default=len(forward))
            found.update(user for user in users if order[user] > first)  # as a residual connection's sum is
            stops = (order[user] for user in users if not (_is_fusible(step) and _is_fusible(user)))
            barrier[step] = min(barrier[step], first, *stops)
            # A checkpoint keeps its inputs, and so does a graph after a break.
            later = (user for user in value.users if user in bound or user.graph != step.graph)
            if any(user.needs_in_memory(value) or nodes[user.node].phase != "backward" for user in later):
                found.add(step)
    return found


def _values_to_keep(needed: list[Value], unrepeatable: set[Step]) -> set[Value]:
    numbers = {value: number for number, value in enumerate(needed)}
    queue = deque((value, 1) for value in needed)
    weights, edges, ends = {}, {}, set()
    while queue:
        value, distance = queue.popleft()
        number, maker = numbers[value], value.maker
        # What is not in memory anyway has to be written as well as read.
        is_stored = value.is_output or not all(_is_fusible(user) for user in value.users)
        is_stored = is_stored or maker is None or not _is_fusible(maker)
        weights[number] = int(value.nbytes * _DEARER_EACH_STEP ** min(distance, _FARTHEST)) * (1 if is_stored else 2)
        if maker is None or maker in unrepeatable:
            ends.add(number)
            continue
        for read in maker.reads:
            if read.value not in numbers:
                numbers[read.value] = len(numbers)
                queue.append((read.value, distance + 1))
        edges[number] = [numbers[read.value] for read in maker.reads]
    cut = cheapest_cut(weights, edges, range(len(needed)), ends)
    return {value for value, number in numbers.items() if number in cut}


def _with_early_steps(forward: list[Step], backward: list[Step], kept: set[Value]) -> list[Step]:
    """A step of the backward pass whose result is kept moves to just after its operands."""
    wanted, early = set(kept), []
    for step in reversed(backward):
        if not wanted.isdisjoint(step.outputs):
            early.append(step)
            wanted.update(read.value for read in step.reads)
    if not early or not forward:
        return forward + early[::-1]
    order = {step: position for position, step in enumerate(forward)}
    following = defaultdict(list)
    for step in reversed(early):
        order[step] = max((order[read.value.maker] for read in step.reads if read.value.maker), default=0)
        step.node, step.graph = forward[order[step]].node, forward[order[step]].graph
        following[order[step]].append(step)
    return [each for position, step in enumerate(forward) for each in (step, *following.get(position, ()))]


def _with_repeats(bound: list[Step], kept: set[Value]) -> list[Step]:
    """Each value that was not kept is computed just before its first use."""
    available = {value: value for value in (*kept, *(value for step in bound for value in step.outputs))}
    steps = []
    for step in bound:
        missing = [read.value for read in step.reads if read.value not in available]
        while missing:
            value = missing[-1]
            maker = value.maker
            assert maker is not None  # the cut lies on every path to an input
            if value in available:
                missing.pop()
            elif operands := [read.value for read in maker.reads if read.value not in available]:
                missing += operands
            else:
                reads = [read._replace(value=available[read.value]) for read in maker.reads]
                repeat = replace(maker, node=step.node, graph=step.graph, reads=reads)
                available[value] = Value(value.place, value.elements, value.nbytes, repeat)
                repeat.outputs = [available[value]]
                steps.append(repeat)
        step.reads = [
            read if read.value is available[read.value] else read._replace(value=available[read.value])
            for read in step.reads
        ]
        for value in step.outputs:
            value.home = value.home and available.get(value.home, value.home)
        steps.append(step)
    return steps
