"""Runs the stages, and writes the result as a pass like the traced one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from analyzer.graph import Kernel, Lifetimes, Placement
from analyzer.predict.fusion.buffers import Buffers
from analyzer.predict.fusion.dataflow import Dataflow, dense
from analyzer.predict.fusion.decomposition import decomposed
from analyzer.predict.fusion.grouping import groups_of
from analyzer.predict.fusion.inlining import loops_of
from analyzer.predict.fusion.outputs import add_unused_gradient
from analyzer.predict.fusion.partition import partitioned
from analyzer.predict.fusion.steps import Kind, Read, connect
from analyzer.predict.fusion.traffic import Launch, launches_of
from handles import Op, TensorSpec

FUSED = "inductor::fused"


def compiled_pass(lifetimes: Lifetimes, blocks: Sequence[int] | None = None) -> Lifetimes:
    """The same nodes with the kernels that would run for them, and the storages of that run.

    ``lifetimes`` must have been traced with ``detail``, as on CUDA. Each generated kernel is a ``FUSED`` one. Its
    arguments are the ``operators`` that it stands for, whether it ``reduces``, and the ``elements`` of its loop.

    With ``blocks``, each block is compiled by itself. It has a block's number for each node, or 0 where that is eager.
    """
    nodes = lifetimes.nodes
    backward_from = max((index + 1 for index, node in enumerate(nodes) if node.phase == "forward"), default=0)
    flow = decomposed(lifetimes, backward_from, blocks)
    ended = {storage for nbytes, storage, _ in lifetimes.events if nbytes < 0}
    for nbytes, storage, _ in lifetimes.events:
        if nbytes > 0 and storage not in ended and storage in flow.values:
            flow.values[storage].is_result = True
    if blocks is None:
        add_unused_gradient(flow, lifetimes, backward_from)
    steps = connect(flow.steps)
    if backward_from < len(nodes):
        steps = connect(partitioned(steps, nodes, backward_from))
    launches = launches_of(groups_of(loops_of(steps)))
    made = {storage for storage, value in flow.values.items() if value.owner.maker is not None}
    buffers = Buffers(launches, lifetimes, _untouched(lifetimes, flow, ended), backward_from)
    kernels: list[list[Kernel]] = [[] for _ in nodes]
    for launch in launches:
        if launch.is_generated:
            kernels[launch.node].append(_fused(launch, buffers))
        elif launch.step.has_effect:
            kernels[launch.node].append(_library(launch, buffers))
    # One call computes all the gradients, and they are stored when it returns.
    stored = [
        gradient._replace(
            storage=buffers.storage_of(flow.values[gradient.storage]) if gradient.storage in made else gradient.storage,
            stored_at=len(buffers.events),
        )
        for gradient in lifetimes.stored
    ]
    return replace(
        lifetimes,
        nodes=[node._replace(kernels=tuple(own)) if own or node.kernels else node for node, own in zip(nodes, kernels)],
        events=buffers.events,
        saved=dict(buffers.saved),
        overwrites=buffers.overwrites,
        stored=stored,
    )


def _untouched(lifetimes: Lifetimes, flow: Dataflow, ended: set[int]) -> set[int]:
    """The storages that no kernel gives: the workspace of the kernels that stay, and what is made without a kernel.

    What a convolution takes for itself are copies in another layout, which it no longer needs.
    """
    calls = {step.node for step in flow.steps if step.kind is Kind.LIBRARY and "convolution" not in step.source.op.name}
    found = set()
    for nbytes, storage, node in lifetimes.events:
        if nbytes <= 0 or node < 0:
            continue
        if storage in flow.values:
            if flow.values[storage].owner.maker is None:
                found.add(storage)
        elif (
            storage not in ended
            or (node in calls and len(lifetimes.nodes[node].kernels) == 1)
            or not lifetimes.nodes[node].kernels
        ):
            found.add(storage)
    return found


def _library(launch: Launch, buffers: Buffers) -> Kernel:
    inputs = tuple(read.place._replace(storage=buffers.storage_of(read.value)) for read in launch.reads)
    outputs = tuple(value.place._replace(storage=buffers.storage_of(value)) for value in launch.writes)
    return Kernel(launch.step.source.op, inputs, outputs)


def _fused(launch: Launch, buffers: Buffers) -> Kernel:
    group = launch.group
    inputs = tuple(
        _part(read)._replace(storage=buffers.storage_of(read.value)) for read in launch.reads if read.elements
    )
    outputs = tuple(value.place._replace(storage=buffers.storage_of(value)) for value in launch.writes)
    sources = {id(step.source): step.source for loop in group.loops for step in loop.steps}
    names = tuple(kernel.op.name for kernel in sources.values())
    args = {"operators": names, "reduces": group.rows > 0, "elements": group.elements}
    return Kernel(
        Op(FUSED, tuple(place.spec for place in inputs), tuple(place.spec for place in outputs), args), inputs, outputs
    )


def _part(read: Read) -> Placement:
    """A tensor of just the elements that are read."""
    place, dtype = read.place, read.value.place.spec.dtype
    if place.spec.numel == read.elements and place.spec.dtype == dtype:
        return place
    return dense(TensorSpec((read.elements,), dtype), place)
