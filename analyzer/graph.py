"""The plain graph that every tracer gives: which operators ran, and in which call of which module."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from handles import Op, TensorSpec

PHASES = ("forward", "backward", "recompute")


class Parameter(NamedTuple):
    name: str
    spec: TensorSpec
    trainable: bool


class Module(NamedTuple):
    """A module of the model. Modules are listed once, under their first name, parents first; the root is number 0."""

    name: str
    parent: int  # the owner; -1 for the root
    kind: str  # the class name
    parameters: tuple[Parameter, ...]  # its own, less those that an earlier module holds too


class Call(NamedTuple):
    """One entry into a module. Callers come first; call 0 is the root's, which covers the whole analysis."""

    module: int
    parent: int  # the call that it was made from; -1 for call 0


def first_calls(calls: list[Call]) -> dict[int, int]:
    """For each module that was entered, its first call."""
    return {module: call for call, (module, _) in reversed(list(enumerate(calls)))}


class Node(NamedTuple):
    """One operator that ran."""

    op: Op
    call: int
    phase: str = "forward"
    category: str | None = None  # set where the operator is a piece of a larger one, such as a recurrent cell


class Site(NamedTuple):
    """A TorchScript node and the ``nodes[start:stop]`` that stand for it, for handles that read jit values.

    Sites are in the order of ``start``. A ``prim::PythonOp.*`` site comes before the sites of its body, and spans them.
    """

    kind: str
    call: int
    start: int
    stop: int
    values: Callable[[], tuple[list[Any], list[Any]]]  # the node's jit inputs and outputs


# A storage came to life (bytes > 0) or was freed (< 0), with the call and the phase that made it.
Event = tuple[int, int, str]


@dataclass
class Lifetimes:
    """Storages over one run, in bytes. ``events`` cover all but the parameters, buffers and inputs."""

    device: str = "cpu"
    params: int = 0
    buffers: int = 0
    inputs: int = 0
    gradients: int = 0
    outputs: int = 0  # what the model returned, a cache included
    trained: list[TensorSpec] = field(default_factory=list)  # the parameters that got a gradient
    saved: dict[int, int] = field(default_factory=dict)  # module -> bytes made there and kept for backward
    events: list[Event] = field(default_factory=list)


@dataclass
class Graph:
    tracer: str
    modules: list[Module]
    calls: list[Call]
    nodes: list[Node]
    inputs: tuple[TensorSpec, ...] = ()
    outputs: dict[int, tuple[TensorSpec, ...]] = field(default_factory=dict)  # module -> what its first call gave
    notes: list[str] = field(default_factory=list)
    lifetimes: Lifetimes = field(default_factory=Lifetimes)
    formulas: dict[Op, Callable[[Op], Any]] = field(default_factory=dict)  # handles that apply to one Op alone
    sites: list[Site] | None = None  # from the jit tracer only
    tracer_warnings: list[tuple[type[Warning], str]] = field(default_factory=list)
