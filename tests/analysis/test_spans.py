"""A span of a graph counts as many times as it says."""

import pytest

from analyzer.analysis.counts import Counts
from analyzer.analysis.memory import memory_of
from analyzer.analysis.tally import module_rows, tally
from analyzer.graph import Call, Graph, Module, Node, Span
from handles import Op, TensorSpec
from handles.registry import HandleSet


def product(rows):
    a, b = TensorSpec((rows, 7)), TensorSpec((7, 3))
    return Op("aten::mm", (a, b), (TensorSpec((rows, 3)),), {"self": a, "mat2": b})


@pytest.fixture
def counts():
    modules = [Module("", -1, "Net", ()), Module("head", 0, "Linear", ())]
    calls = [Call(0, -1), Call(1, 0), Call(1, 0), Call(1, 0)]
    nodes = [Node(product(5), 1), Node(product(1), 2), Node(Op("my::step"), 2), Node(Op("my::never"), 3)]
    graph = Graph("dispatch", modules, calls, nodes)
    graph.spans = (
        Span(slice(0, 1), slice(0, 2), "prefill"),
        Span(slice(1, 1), slice(2, 2), "decode", 4),
        Span(slice(1, 3), slice(2, 3), "decode", 11),
        Span(slice(3, None), slice(3, None), "decode", 0),
    )
    return Counts(module_rows(graph), *tally(graph, HandleSet(None)), (), memory_of(graph, None), (), "dispatch")


def test_the_stages_are_parts_of_the_forward_phase(counts):
    assert counts.total(phase="prefill") == 5 * 7 * 3
    assert counts.by_operator(phase="decode") == {"mm": 11 * 7 * 3}
    assert counts.by_phase() == {"forward": (5 + 11) * 7 * 3}
    assert counts.total(phase="forward") == counts.macs


def test_calls_and_unknown_operators_repeat_too(counts):
    assert [row.calls for row in counts.modules] == [1, 1 + 11]
    assert counts.unknown_ops == {"my::step": 11}
