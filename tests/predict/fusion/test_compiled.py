"""What holds for the compiled pass of any program."""

import copy

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from analyzer.graph import Event, Kernel, Lifetimes, Node, Placement
from analyzer.predict.fusion import FUSED, compiled_pass
from handles import Op, TensorSpec
from tests.predict.fusion.passes import floats, kernels, traced, traffic


def overwrite_a_row(a, b):
    a = a.clone()
    a[0] = b[1]
    return a


# Each takes two matrices of one shape, and gives a third.
MOVES = [
    lambda a, b: a + b,
    lambda a, b: (a * b).relu_(),
    lambda a, b: F.gelu(a),
    lambda a, b: a @ b,
    lambda a, b: a.T.contiguous(),
    lambda a, b: a.softmax(1),
    lambda a, b: F.layer_norm(a, [12], b[0]),
    lambda a, b: a - b.mean(0),
    lambda a, b: F.dropout(a, 0.5),
    lambda a, b: torch.cat([a[:, 4:], b[:, :4]], 1),
    lambda a, b: torch.cat([part.exp() for part in a.split(1)]),
    lambda a, b: a.index_add(0, torch.arange(12, device=a.device), b),
    lambda a, b: a.cumsum(0),
    lambda a, b: a.cpu().sin().cuda(),
    lambda a, b: checkpoint(lambda x: (x.sin() @ x).exp(), a, use_reentrant=False),
    overwrite_a_row,
]
programs = st.lists(st.tuples(st.sampled_from(range(len(MOVES))), st.integers(1, 4)), min_size=1, max_size=8)


def survivors(lifetimes):
    """Checks on the way that each storage ends only after it began, and with its size."""
    alive = {}
    for nbytes, storage, _ in lifetimes.events:
        if nbytes > 0:
            assert storage not in alive
            alive[storage] = nbytes
        elif nbytes < 0:
            assert alive.pop(storage) == -nbytes
    return alive


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(programs, st.booleans())
def test_any_program(program, backward):
    def run(*values):
        for move, back in program:
            values = (*values, MOVES[move](values[-1], values[-min(back, len(values))]))
        return values[-1]

    eager = traced(run, floats(12, 12), floats(12, 12), backward=backward).lifetimes
    before = {name: copy.copy(value) for name, value in vars(eager).items()}
    fused = compiled_pass(eager)
    assert vars(eager) == before
    assert traffic(compiled_pass(eager)) == traffic(fused)
    assert [node[:-1] for node in fused.nodes] == [node[:-1] for node in eager.nodes]
    assert traffic(fused).count("aten::mm") == traffic(eager).count("aten::mm")
    assert sorted(survivors(fused).values()) == sorted(survivors(eager).values())
    assert {gradient.storage for gradient in fused.stored} <= survivors(fused).keys()
    written, made = set(), {event.storage for event in fused.events}
    for op, inputs, outputs in kernels(fused):
        assert {place.storage for place in inputs} & made <= written
        assert outputs or op.name != FUSED
        written.update(place.storage for place in outputs)


def test_an_unknown_operator_keeps_its_operands_and_its_workspace():
    spec = TensorSpec((3, 5))
    x, y, z = (Placement(spec, (5, 1), 0, "cuda:0", storage) for storage in (-1, 0, 1))
    ops = Op("aten::exp", (spec,), (spec,), tags=frozenset({"pointwise"})), Op("mine::kernel", (spec,), (spec,))
    nodes = [Node(ops[0], 0, kernels=(Kernel(ops[0], (x,), (y,)),)), Node(Op("aten::view"), 0)]
    nodes.append(Node(ops[1], 0, kernels=(Kernel(ops[1], (y,), (z,)),)))
    events = [Event(60, 0, 0), Event(60, 1, 2), Event(700, 2, 2), Event(-700, 2, 2), Event(-60, 0, 0)]
    fused = compiled_pass(Lifetimes("cuda", nodes=nodes, events=events))
    first, second = kernels(fused)
    assert (first.op.name, second.op, second.inputs) == (FUSED, ops[1], first.outputs)
    assert [event.nbytes for event in fused.events] == [60, 60, 700, -700, -60]


def test_an_empty_pass():
    assert compiled_pass(Lifetimes("cuda")) == Lifetimes("cuda")
