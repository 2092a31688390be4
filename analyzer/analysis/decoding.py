"""Where a model's own code for decoding does far more than a serving engine would."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from math import prod

from analyzer.analysis.counts import Entry
from analyzer.graph import Graph
from analyzer.notes import Note, NoteKind

_LAYERS = ("aten::linear", "aten::addmm")
_ROWS_FOR_A_TOKEN = 16  # more than a layer takes for one token, even with a row for each expert that it visits
_MUCH = 0.1  # of the MACs of decoding


def notes_on_decoding(graph: Graph, entries: Sequence[Entry]) -> Iterator[Note]:
    """For a generation, and for a single step that is given a cache."""
    if graph.generation is not None and all(note.kind is not NoteKind.NO_CACHE for note in graph.notes):
        stage, steps = "decode", [span.nodes for span in graph.spans if span.stage == "decode"]
    elif graph.generation is None and graph.lifetimes.cache_overlap[1]:
        stage, steps = "", [slice(None)]
    else:
        return
    layers = {module for step in steps[-2:] for module in _layers_on_whole_cache(graph, step)}
    macs: Counter[int] = Counter()
    for entry in entries if layers else ():
        macs[entry.module] += entry.macs if entry.stage == stage else 0
    if (repeated := sum(macs[module] for module in layers)) > _MUCH * macs.total():
        percent = 100 * repeated // macs.total()
        yield Note(NoteKind.EXPANDS_CACHE, max(sorted(layers), key=macs.__getitem__), f"{percent}%")


def _layers_on_whole_cache(graph: Graph, step: slice) -> Iterator[int]:
    """Those with far more rows than the step has tokens, which its first lookup tells."""
    tokens = None
    for op, call, *_ in graph.nodes[step]:
        if tokens is None and op.name == "aten::embedding":
            tokens = op.args["indices"].numel
        elif tokens and op.name in _LAYERS and prod(op.outputs[0].shape[:-1]) > _ROWS_FOR_A_TOKEN * tokens:
            yield graph.calls[call].module
