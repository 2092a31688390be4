"""Notes that follow from the operators in a graph, whichever tracer gave it."""

from __future__ import annotations

from collections.abc import Iterator

from analyzer.graph import Graph, Node
from analyzer.notes import Note, NoteKind
from handles import Op, spectral

_SOFTMAXES = frozenset({"aten::softmax", "aten::_softmax", "aten::special_softmax"})
_PRODUCTS = frozenset({"aten::matmul", "aten::bmm", "aten::baddbmm", "aten::mm", "aten::einsum"})


def notes_on_operators(graph: Graph) -> Iterator[Note]:
    names = {node[0].name for node in graph.nodes}
    if not names.isdisjoint(spectral.HANDLES):
        node = next(node for node in graph.nodes if node.op.name in spectral.HANDLES)
        yield Note(NoteKind.TEXTBOOK_COUNT, graph.calls[node.call].module, node.op.name)
    has_note = any(note.kind is NoteKind.UNFUSED_ATTENTION for note in graph.notes)
    if not has_note and not names.isdisjoint(_SOFTMAXES) and (scores := _written_out_attention(graph.nodes)):
        yield Note(NoteKind.WRITTEN_OUT_ATTENTION, graph.calls[scores.call].module)


def _written_out_attention(nodes: list[Node]) -> Node | None:
    """The first product whose result goes through a softmax and into the next product, going by their sizes."""
    scores, is_normalised = None, False
    for node in nodes:
        op = node.op
        if op.name in _SOFTMAXES and scores is not None:
            given, made = op.inputs[0], scores.op.outputs[0]
            extra = given.numel - made.numel  # a model may add a column of scores, as a sink for attention
            is_normalised = is_normalised or (made.numel > 0 and extra in (0, given.numel // given.shape[-1]))
        elif op.name in _PRODUCTS and op.outputs:
            if is_normalised and scores and _weighs_values(scores.op, op):
                return scores
            scores, is_normalised = node, False
    return None


def _weighs_values(first: Op, second: Op) -> bool:
    """A gate over experts is a softmax between products too, but its first product is with a layer's matrix."""
    has_no_batch = all(len(spec.shape) == 2 for spec in (*first.inputs, *second.inputs))
    is_between_batches = all(len(spec.shape) > 2 for spec in first.inputs[-2:])
    return (has_no_batch or is_between_batches) and any(spec.numel == first.outputs[0].numel for spec in second.inputs)
