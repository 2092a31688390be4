"""Sum a graph's costs by module, operator and phase."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

from analyzer.analysis.communication import collective_entries
from analyzer.analysis.counts import Entry, ModuleRow, Tie, Unknown
from analyzer.analysis.pricing import price
from analyzer.analysis.rollup import ancestors, charged_modules, roll_up
from analyzer.graph import WHOLE_PASS, Graph, Lifetimes
from handles import Op
from handles.collectives import collective_of
from handles.names import operator_key
from handles.pairs import masked_share
from handles.registry import HandleSet
from handles.traffic import bytes_moved

_KEPT = 1 << 14
_FREE = (1, 0, 0, 0, 0, 0, 0, 0)  # one call, and nothing else
_BYTES = 6  # their place among the amounts
_Priced = tuple[str, str, tuple[int, ...]]  # the key, the category, and an entry's amounts
# The dispatch tracer gives the same Op for the same call, from one analysis to the next.
_built_in: dict[Op, _Priced] = {}


def _priced(graph: Graph, handles: HandleSet) -> dict[Op, _Priced]:
    """Unknown operators are left out."""
    kept = _built_in if graph.sites is None and not graph.formulas and handles.is_plain else {}
    ops = {node[0] for node in graph.nodes}
    priced = {op: found for op in ops if (found := kept.get(op)) is not None}
    if len(kept) > _KEPT:
        kept.clear()
    if len(priced) == len(ops):
        return priced
    for op, cost in price(graph, handles, skip=priced).items():
        if cost is not None:
            # A user's own formula may have taken the mask into account already.
            is_ours = cost.macs and op not in graph.formulas and not handles.overrides(op.name)
            masked = int(cost.macs * masked_share(op)) if is_ours else 0
            amounts = (1, cost.macs, cost.flops, cost.fvcore, cost.thop, cost.activations, bytes_moved(op), masked)
            priced[op] = kept[op] = operator_key(op.name), cost.category, _FREE if amounts == _FREE else amounts
    return priced


def tally(graph: Graph, handles: HandleSet) -> tuple[tuple[Entry, ...], tuple[Unknown, ...]]:
    """The entries, without operators that are free in every metric, and the unknown operators."""
    priced = _priced(graph, handles)
    modules = charged_modules(graph.modules, graph.calls)
    sums: dict[tuple, tuple[int, ...]] = {}  # by module, operator, category, phase and stage
    unknown: Counter[tuple[int, str]] = Counter()
    has_other_bytes = graph.lifetimes.differs_from_cpu
    for nodes, _, stage, times in graph.spans:
        for op, call, phase, within, copied, _ in graph.nodes[nodes] if times else ():
            if op not in priced:
                unknown[modules[call], op.name] += times
                continue
            operator, category, amounts = priced[op]
            if has_other_bytes and phase != "forward":
                amounts = _with_bytes(amounts, 0) if any(amounts[1:_BYTES]) else _FREE
            elif copied:
                amounts = _with_bytes(amounts, amounts[_BYTES] + copied)
            if amounts is not _FREE:
                key = (modules[call], operator, within or category, phase, stage if phase == "forward" else "")
                if times != 1:
                    amounts = tuple([times * amount for amount in amounts])
                sums[key] = tuple(map(int.__add__, sums[key], amounts)) if key in sums else amounts
    if has_other_bytes:
        _add_bytes_that_ran(graph, handles, sums)
    entries = tuple([tuple.__new__(Entry, key[:4] + amounts + key[4:] + (0, 0)) for key, amounts in sums.items()])
    if any(map(collective_of, priced)):
        entries += collective_entries(graph, modules)
    return entries, tuple(Unknown(module, name, calls) for (module, name), calls in unknown.items())


def _with_bytes(amounts: tuple[int, ...], nbytes: int) -> tuple[int, ...]:
    return (*amounts[:_BYTES], nbytes, *amounts[_BYTES + 1 :])


def _add_bytes_that_ran(graph: Graph, handles: HandleSet, sums: dict[tuple, tuple[int, ...]]) -> None:
    """The backward pass is counted from the CPU's kernels, but its ``bytes`` are those of the device's own."""
    nodes = [node for node in graph.lifetimes.nodes if node.phase != "forward"]
    for entry in tally(replace(graph, nodes=nodes, spans=WHOLE_PASS, lifetimes=Lifetimes()), handles)[0]:
        key = (*entry[:4], entry.stage)
        if entry.bytes:
            sums[key] = _with_bytes(sums.get(key, (entry.calls, *_FREE[1:])), entry.bytes)


def _calls_by_module(graph: Graph) -> Counter[int]:
    calls: Counter[int] = Counter()
    for span in graph.spans:
        made = graph.calls[span.calls]
        if made and span.calls.indices(len(graph.calls))[0] == 0:
            del made[0]  # it covers the analysis, and is no entry into the root
        for module, count in Counter([call[0] for call in made]).items():
            calls[module] += count * span.times
    calls[0] = calls[0] or 1  # a method other than forward does not enter the root
    return calls


def active_params(graph: Graph, rows: Sequence[ModuleRow]) -> tuple[int, ...]:
    """Each module's own parameters that one token uses."""
    shares, active = graph.lifetimes.active, [row.params for row in rows]
    partly_used, remainder = {module for module, _ in shares}, Fraction(0)
    for index, module in enumerate(graph.modules if shares else ()):
        if module.name in partly_used:
            for name, spec, _ in module.parameters:
                remainder += spec.numel * shares.get((module.name, name), Fraction(1))
            active[index], remainder = divmod(remainder, 1)  # carried on, so that the experts' shares add up exactly
    return tuple(active)


def ties(graph: Graph, rows: Sequence[ModuleRow]) -> tuple[Tie, ...]:
    """The weights that count elsewhere: tied parameters, and whole modules that are listed under another parent."""
    shared: Counter[tuple[str, str]] = Counter()
    parents, totals = [row.parent for row in rows], list[int]()
    for index, module in enumerate(graph.modules):
        for owner, params in module.tied:
            shared[module.name, owner] += params
        if module.other_parents:
            totals = totals or roll_up(parents, enumerate(row.params for row in rows))
            for holder in sorted(set(module.other_parents) - {index, *ancestors(parents, index)}):
                if index not in ancestors(parents, holder):  # a reference back to an ancestor shares nothing
                    shared[rows[holder].name, module.name] += totals[index]
    return tuple(Tie(*names, params) for names, params in shared.items() if params)


def module_rows(graph: Graph) -> tuple[ModuleRow, ...]:
    calls = _calls_by_module(graph)
    saved: Counter[int] = Counter()
    charged = charged_modules(graph.modules, graph.calls) if graph.lifetimes.saved else []
    for node, nbytes in graph.lifetimes.saved.items():
        saved[charged[graph.lifetimes.nodes[node].call]] += nbytes
    rows = []
    shapes: tuple[tuple[int, ...], ...]
    for index, (name, parent, kind, parameters, _, _) in enumerate(graph.modules):
        params = trainable = 0
        for _, spec, requires_grad in parameters:
            numel = spec.numel
            params += numel
            trainable += numel if requires_grad else 0
        outputs = graph.outputs.get(index, ())
        if len(outputs) == 1:
            shapes, nbytes = (outputs[0].shape,), outputs[0].nbytes
        else:
            shapes, nbytes = tuple(spec.shape for spec in outputs), sum(spec.nbytes for spec in outputs)
        row = (name, parent, kind, calls.get(index, 0), params, trainable, saved.get(index, 0), shapes, nbytes)
        rows.append(tuple.__new__(ModuleRow, row))
    return tuple(rows)
