"""The JSON form of a report. Every version that was ever written must stay readable.

Readers ignore fields that they do not know, so a field that can be left out is added without a new version.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from analyzer.analysis.counts import MODES, Counts, Entry, Memory, ModuleRow, Moment, Tie, Unknown, knows
from analyzer.files.document import Field, open_document
from analyzer.graph import PHASES, STAGES, Generation
from handles import TensorSpec
from handles.records import CATEGORIES

FORMAT = "flop-analyzer report"
VERSION = 1

# Spelt out, so that a change to the records cannot change the format unnoticed.
_AMOUNTS = ("calls", "macs", "flops", "fvcore", "thop", "activations", "bytes")
_TOTALS = ("macs", "flops", "fvcore", "thop", "activations", "bytes", "params", "trainable_params")
_SIZES = ("params", "buffers", "inputs", "outputs", "saved", "gradients", "optimizer", "peak")
_LATER_TOTALS = ("effective_macs", "active_params")  # a file has both, or is from before they were counted
_HOLD_CACHE = ("buffers", "inputs", "outputs")
_GENERATION = ("sequences", "prompt_tokens", "new_tokens")


def encode(counts: Counts) -> dict[str, Any]:
    """Plain dicts, lists, strings and ints. Modules are referred to by name."""
    names, active, generation = [row.name for row in counts.modules], counts._active_params, counts.generation
    return {
        "format": FORMAT,
        "version": VERSION,
        "totals": {metric: counts.total(metric) for metric in (*_TOTALS, *_LATER_TOTALS) if knows(counts, metric)}
        | ({"comm_bytes": sent} if (sent := counts.total("comm_bytes")) else {}),
        **({} if counts.rank is None else {"rank": counts.rank, "world_size": counts.world_size}),
        **({"model": counts.model_name} if counts.model_name else {}),
        **({"mode": counts.mode} if counts.mode else {}),
        **({"generation": {name: getattr(generation, name) for name in _GENERATION}} if generation else {}),
        "tracer": counts.tracer_used,
        "inputs": [_encode_spec(spec) for spec in counts.inputs],
        "notes": list(counts.notes),
        "unknown": [
            {"module": names[item.module], "operator": item.operator, "calls": item.calls} for item in counts.unknown
        ],
        "modules": [
            {
                "name": row.name,
                "parent": names[row.parent] if row.parent >= 0 else None,
                "type": row.kind,
                "calls": row.calls,
                "params": row.params,
                "trainable_params": row.trainable_params,
                **({} if active is None else {"active_params": active[at]}),
                "saved_bytes": row.saved_bytes,
                "output_shapes": [list(shape) for shape in row.output_shapes],
                "output_bytes": row.output_bytes,
            }
            for at, row in enumerate(counts.modules)
        ],
        **({"tied": list(map(_encode_tie, counts._ties))} if counts._ties else {}),
        "operators": [
            {"module": names[entry.module], "operator": entry.operator, "category": entry.category}
            | {"phase": entry.phase}
            | ({"stage": entry.stage} if entry.stage else {})
            | {amount: getattr(entry, amount) for amount in _AMOUNTS}
            | ({"effective_macs": entry.effective_macs} if entry.masked_macs else {})
            | ({"comm_bytes": entry.comm_bytes, "group_size": entry.group_size} if entry.comm_bytes else {})
            for entry in counts.entries
        ],
        "memory": encode_memory(counts.memory, names),
    }


def encode_memory(memory: Memory, names: Sequence[str]) -> dict[str, Any]:
    return {
        **{size: getattr(memory, size) for size in _SIZES},
        **({} if memory.cache is None else {"cache": memory.cache}),
        **({"cache_within": dict(zip(_HOLD_CACHE, memory.cache_overlap))} if any(memory.cache_overlap) else {}),
        "peak_module": memory.peak_module,
        "device": memory.device,
        "timeline": [
            {"bytes": moment.bytes, "module": names[moment.module], "phase": moment.phase} for moment in memory.timeline
        ],
    }


def _encode_tie(tie: Tie) -> dict[str, Any]:
    return {"module": tie.module, "counted_in": tie.counted_in, "params": tie.params}


def _encode_spec(spec: TensorSpec) -> dict[str, Any]:
    encoded: dict[str, Any] = {"shape": list(spec.shape), "dtype": spec.dtype}
    if spec.stored is not None:
        encoded["stored"] = spec.stored
    if spec.parts is not None:
        encoded["parts"] = [list(part) for part in spec.parts]
    return encoded


def decode(data: Any) -> Counts:
    """The inverse of ``encode``. Any other input gives an AnalysisError that names the field at fault."""
    document = open_document(data, FORMAT, VERSION)
    modules, index = _modules(document["modules"])
    has_later_totals = any(map(document["totals"].get, _LATER_TOTALS))
    made, rank = document.get("generation"), document.get("rank")
    if rank and rank.integer() >= document["world_size"].integer():
        raise rank.wrong("less than world_size")
    counts = Counts(
        modules=modules,
        entries=tuple(_entry(item, index) for item in document["operators"]),
        unknown=tuple(
            Unknown(_module(item["module"], index), item["operator"].text(), item["calls"].integer())
            for item in document["unknown"]
        ),
        inputs=tuple(map(_spec, document["inputs"])),
        memory=decode_memory(document["memory"], index, PHASES),
        notes=tuple(note.text() for note in document["notes"]),
        tracer_used=document["tracer"].text(),
        model_name=name.text() if (name := document.get("model")) else "",
        mode=mode.text(MODES) if (mode := document.get("mode")) else "",
        generation=Generation(**{name: made[name].integer() for name in _GENERATION}) if made else None,
        rank=rank.integer() if rank else None,
        world_size=document["world_size"].integer() if rank else 1,
        _active_params=tuple(map(_active_params, document["modules"])) if has_later_totals else None,
        _ties=tuple(_tie(item, index) for item in document.get("tied") or ()),
    )
    # A lost line or a rounded number leaves valid JSON behind; only the sums show it.
    checked = [*_TOTALS, *_LATER_TOTALS] if has_later_totals else [*_TOTALS]
    checked += ["comm_bytes"] if document["totals"].get("comm_bytes") or counts.total("comm_bytes") else []
    for metric in checked:
        total = document["totals"][metric]
        if total.integer() != counts.total(metric):
            raise total.damaged(f"is {total.integer()}, but the rows add up to {counts.total(metric)}")
    return counts


def _modules(items: Field) -> tuple[tuple[ModuleRow, ...], dict[str, int]]:
    rows: list[ModuleRow] = []
    index: dict[str, int] = {}
    ancestors = [-1]
    for item in items:
        name = item["name"].text()
        if name in index:
            raise item["name"].wrong("unique")
        if not rows and (name or item.get("parent")):
            raise item.damaged('must be the root, with the name "" and no parent')
        parent = _module(item["parent"], index) if rows else -1
        while ancestors[-1] > parent:
            ancestors.pop()
        if ancestors[-1] != parent:
            raise item.damaged("is out of order: a module's descendants must follow it without a gap")
        index[name] = len(rows)
        ancestors.append(len(rows))
        row = ModuleRow(
            name=name,
            parent=parent,
            kind=item["type"].text(),
            calls=item["calls"].integer(),
            params=item["params"].integer(),
            trainable_params=item["trainable_params"].integer(),
            saved_bytes=item["saved_bytes"].integer(),
            output_shapes=tuple(map(_shape, item["output_shapes"])),
            output_bytes=item["output_bytes"].integer(),
        )
        if row.trainable_params > row.params:
            raise item["trainable_params"].wrong("at most params")
        rows.append(row)
    if not rows:
        raise items.damaged("is empty")
    return tuple(rows), index


def _active_params(item: Field) -> int:
    return _part(item["active_params"], item, "params")


def _part(field: Field, item: Field, whole: str) -> int:
    if field.integer() > item[whole].integer():
        raise field.wrong(f"at most {whole}")
    return field.integer()


def _module(field: Field, index: dict[str, int]) -> int:
    if field.text() not in index:
        raise field.wrong("the name of a listed module, with parents listed first")
    return index[field.value]


def _tie(item: Field, index: dict[str, int]) -> Tie:
    _module(item["module"], index)
    _module(item["counted_in"], index)
    return Tie(item["module"].text(), item["counted_in"].text(), item["params"].integer())


def _entry(item: Field, index: dict[str, int]) -> Entry:
    stage, effective, sent = item.get("stage"), item.get("effective_macs"), item.get("comm_bytes")
    return Entry(
        module=_module(item["module"], index),
        operator=item["operator"].text(),
        category=item["category"].text(CATEGORIES),
        phase=item["phase"].text(PHASES),
        **{amount: item[amount].integer() for amount in _AMOUNTS},
        masked_macs=item["macs"].integer() - _part(effective, item, "macs") if effective else 0,
        stage=stage.text(STAGES) if stage else "",
        comm_bytes=sent.integer() if sent else 0,
        group_size=item["group_size"].integer() if sent else 0,
    )


def _shape(field: Field) -> tuple[int, ...]:
    return tuple(size.integer() for size in field)


def _spec(item: Field) -> TensorSpec:
    stored, parts = item.get("stored"), item.get("parts")
    return TensorSpec(
        _shape(item["shape"]),
        item["dtype"].text(),
        stored=stored.integer() if stored else None,
        parts=tuple(map(_shape, parts)) if parts else None,
    )


def decode_memory(item: Field, index: dict[str, int], phases: Collection[str]) -> Memory:
    _module(item["peak_module"], index)
    cache, within = item.get("cache"), item.get("cache_within")
    buffers, inputs, outputs = (_part(within[size], item, size) if within else 0 for size in _HOLD_CACHE)
    return Memory(
        **{size: item[size].integer() for size in _SIZES},
        peak_module=item["peak_module"].text(),
        device=item["device"].text(),
        timeline=tuple(
            Moment(moment["bytes"].integer(), _module(moment["module"], index), moment["phase"].text(phases))
            for moment in item["timeline"]
        ),
        cache=cache.integer() if cache else None,
        cache_overlap=(buffers, inputs, outputs),
    )
