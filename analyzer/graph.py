"""The plain graph that every tracer gives: which operators ran, and in which call of which module."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple

from analyzer.notes import Note
from handles import Op, TensorSpec

PHASES = ("forward", "backward", "recompute")
STAGES = ("prefill", "decode")  # of the forward phase, where the model generates tokens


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
    other_parents: tuple[int, ...] = ()  # the modules that hold it under a later name
    tied: tuple[tuple[str, int], ...] = ()  # per parameter that an earlier module holds too: that module, the elements

    @property
    def place(self) -> str:
        """The module as an error or a note names it."""
        return f"module {self.name!r} ({self.kind})" if self.name else f"the root module ({self.kind})"


class Call(NamedTuple):
    """One entry into a module. Callers come first; call 0 is the root's, which covers the whole analysis."""

    module: int
    parent: int  # the call that it was made from; -1 for call 0


class Placement(NamedTuple):
    """A tensor and where it lies. Tensors that share memory have the same ``storage``, which gives the dataflow.

    Storages are numbered within one pass. A training step has two, so its dataflow is read from ``Lifetimes.nodes``.
    """

    spec: TensorSpec
    strides: tuple[int, ...] | None  # in elements, like the offset; None for a sparse, nested or quantized tensor
    offset: int
    device: str
    storage: int


class Kernel(NamedTuple):
    """An operator that torch does not take further apart, such as the cast or the ``bmm`` inside an einsum.

    Copies that it makes for itself, as a norm does of an input that is not contiguous, show only in the strides. A
    temporary that has no events of its own has a negative storage number, like a tensor from before the pass.
    """

    op: Op
    inputs: tuple[Placement, ...]
    outputs: tuple[Placement, ...]


class Node(NamedTuple):
    """One operator that ran, as the model called it."""

    op: Op
    call: int
    phase: str = "forward"
    category: str | None = None  # set where the operator is a piece of a larger one, such as a recurrent cell
    copied: int = 0  # bytes moved by copies that the operator's shapes do not show, as in a reshape that is no view
    kernels: tuple[Kernel, ...] = ()  # only in ``Lifetimes.nodes``, and where the job asked for ``detail``


class Site(NamedTuple):
    """A TorchScript node and the ``nodes[start:stop]`` that stand for it, for handles that read jit values.

    Sites are in the order of ``start``. A ``prim::PythonOp.*`` site comes before the sites of its body, and spans them.
    """

    kind: str
    call: int
    start: int
    stop: int
    values: Callable[[], tuple[list[Any], list[Any]]]  # the node's jit inputs and outputs


class Event(NamedTuple):
    """A storage began (``nbytes`` > 0) or ended (< 0)."""

    nbytes: int
    storage: int
    node: int  # the one in ``Lifetimes.nodes`` that made the storage; -1 for an input


class Gradient(NamedTuple):
    """A parameter's gradient. The backward pass stores it in ``.grad``, or adds it to one that is there."""

    spec: TensorSpec
    storage: int
    stored_at: int  # how many of ``Lifetimes.events`` came before that


class Weight(NamedTuple):
    """A parameter as this GPU holds it. Under tensor parallelism that is its own part."""

    modules: tuple[int, ...]  # that hold it; several if it is tied
    spec: TensorSpec
    nbytes: int  # as it is stored
    gradient: int | None  # its place in ``Lifetimes.stored``, if it got one


class Span(NamedTuple):
    """A stretch of a pass, such as one step of decoding. It counts ``times`` times, for the steps left out."""

    nodes: slice  # of ``Graph.nodes``, and likewise of ``Lifetimes.nodes``
    calls: slice  # of ``Graph.calls``
    stage: str = ""  # one of STAGES, or empty
    times: int = 1


class Generation(NamedTuple):
    """What ``generate`` made. Over several calls, the sequences are summed, and the lengths are rounded means."""

    sequences: int  # that it returns
    prompt_tokens: int  # in each sequence, as the decoder gets them
    new_tokens: int  # for each sequence; the first comes from the prefill


WHOLE_PASS = (Span(slice(None), slice(None)),)


@dataclass
class Lifetimes:
    """Storages over one run, in bytes. ``events`` cover all but the parameters, buffers and inputs."""

    device: str = "cpu"
    params: int = 0
    buffers: int = 0
    inputs: int = 0
    gradients: int = 0
    outputs: int = 0  # what the model returned, a cache included
    returned: list[int] = field(default_factory=list)  # the storages of that which the run made
    trained: list[TensorSpec] = field(default_factory=list)  # the parameters that got a gradient
    saved: dict[int, int] = field(default_factory=dict)  # node -> bytes made there and kept for backward
    nodes: list[Node] = field(default_factory=list)  # in the order of the run; a training step has its own forward
    repeats: dict[int, int] = field(default_factory=dict)  # a call that a checkpoint made again -> the first
    events: list[Event] = field(default_factory=list)
    autocast: str | None = None  # the dtype of CUDA's autocast around the model
    tf32: frozenset[str] = frozenset()  # which of "matmul", "conv" and "rnn" torch's flags allow to run float32 in TF32
    differs_from_cpu: bool = False  # its backward kernels are not those that ``Graph.nodes`` counts
    cache: int = 0  # the KV cache or recurrent state, at its size after the call
    cache_overlap: tuple[int, int, int] = (0, 0, 0)  # how much of ``buffers``, ``inputs`` and ``outputs`` is cache
    active: dict[tuple[str, str], Fraction] = field(default_factory=dict)  # (module, parameter) -> a token's share
    # The rest is listed only on CUDA, whose allocator takes each storage by itself.
    resident: list[tuple[str, int]] = field(default_factory=list)  # ("parameters", "buffers" or "inputs", bytes)
    overwrites: dict[int, int] = field(default_factory=dict)  # a storage -> the one that ends to make room for it
    stored: list[Gradient] = field(default_factory=list)  # in the order of ``trained``, which is the model's
    weights: list[Weight] = field(default_factory=list)  # likewise


@dataclass
class Graph:
    tracer: str
    modules: list[Module]
    calls: list[Call]
    nodes: list[Node]
    inputs: tuple[TensorSpec, ...] = ()
    outputs: dict[int, tuple[TensorSpec, ...]] = field(default_factory=dict)  # module -> what its first call gave
    notes: list[Note] = field(default_factory=list)
    lifetimes: Lifetimes = field(default_factory=Lifetimes)
    formulas: dict[Op, Callable[[Op], Any]] = field(default_factory=dict)  # handles that apply to one Op alone
    mode: str = ""  # "train", "eval", "mixed" or "exported"
    sites: list[Site] | None = None  # from the jit tracer only
    tracer_warnings: list[tuple[type[Warning], str]] = field(default_factory=list)
    spans: tuple[Span, ...] = WHOLE_PASS  # in order; each node and each call is in exactly one
    generation: Generation | None = None
    decoding_steps: int = 0  # over all calls of generate
    compiles_decoding: bool = False  # transformers does, for a static cache on a GPU
    rank: tuple[int, int] | None = None  # this process's and how many there are, if the model is spread over several

    def add_note(self, note: Note) -> None:
        """A graph has one note of each kind."""
        if all(other.kind is not note.kind for other in self.notes):
            self.notes.append(note)

    def worded_notes(self) -> tuple[str, ...]:
        return tuple(note.text(self.modules[note.module].place) for note in self.notes)
