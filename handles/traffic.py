"""The bytes that an operator reads and writes, if each element crosses memory once."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from handles import collectives
from handles.elementwise import DROPOUTS
from handles.free import BOOKKEEPING, CASTS, FILLS, GATHERS, VIEWS
from handles.names import out_of_place
from handles.records import Op, TensorSpec
from handles.table import qualify


def bytes_moved(op: Op) -> int:
    """Bytes read plus bytes written."""
    rule = _RULES.get(op.name) or _RULES.get(out_of_place(op.name))
    if rule is not None:
        return rule(op)
    return 0 if "view" in op.tags or "inplace_view" in op.tags else _everything(op)


def _size(specs: Iterable[Any]) -> int:
    # A 0-dim tensor is a scalar, which one tracer sees as a tensor and another as a Python number.
    return sum(spec.nbytes for spec in specs if isinstance(spec, TensorSpec) and spec.shape)


def _everything(op: Op) -> int:
    read, written = _size(op.inputs), _size(op.outputs)
    if "mutates" in op.tags:
        if not op.name.endswith("_"):  # an out= argument is written and not read
            read -= _size([op.args.get("out")])
        elif not op.outputs and isinstance(op.args.get("self"), tuple):  # a list that is updated in place
            written = _size(op.args["self"])
    return read + written


def _nothing(op: Op) -> int:
    return 0


def _written(op: Op) -> int:
    return _size(op.outputs)


def _cast(op: Op) -> int:
    if not op.inputs or not op.outputs or (op.inputs[0].dtype == op.outputs[0].dtype and op.name != "aten::_to_copy"):
        return 0  # the tracer tells whether this one copied all the same
    return _size((op.inputs[0], op.outputs[0]))


def _dropout(op: Op) -> int:
    return _everything(op) if op.args.get("train") and op.args.get("p") else 0


def _overwrite(op: Op) -> int:
    return _size(op.inputs[1:]) + _size(op.outputs)


def _draw(op: Op) -> int:
    return _overwrite(op) if op.name.endswith("_") else _everything(op)


def _gather(op: Op) -> int:
    # What is fetched is as large as what is written; the other inputs are indices.
    return _size(op.inputs[1:]) + 2 * _size(op.outputs)


def _bags(op: Op) -> int:
    weight, indices = op.inputs[:2]
    return _overwrite(op) + TensorSpec((indices.numel, weight.shape[-1]), weight.dtype).nbytes


def _routed(op: Op) -> int:
    # (rows, k) @ (experts, k, n). Each row goes to one expert, so no more experts are read than there are rows.
    rows, experts = op.inputs[:2]
    if (len(rows.shape), len(experts.shape)) != (2, 3):
        return _everything(op)
    idle = max(experts.shape[0] - rows.shape[0], 0)
    per_expert = [spec for spec in op.inputs[1:] if len(spec.shape) > 1 and spec.shape[0] == experts.shape[0]]
    return _everything(op) - _size(per_expert) * idle // max(experts.shape[0], 1)


def _scatter(op: Op) -> int:
    # In place, only the entries that the source lands on are touched.
    sources = [op.args.get(name) for name in ("values", "source", "src")]
    if not op.name.endswith("_") or not _size(sources):
        return _everything(op)
    return _size(op.inputs[1:]) + _size(sources)


_RULES: dict[str, Callable[[Op], int]] = {
    name: rule
    for names, rule in (
        (VIEWS, _nothing),
        (BOOKKEEPING, _nothing),
        (" ".join(collectives.NAMES), _nothing),  # theirs are comm_bytes
        (CASTS, _cast),
        (FILLS, _written),
        (GATHERS, _gather),
        (DROPOUTS, _dropout),
        ("_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2", _routed),
        ("copy", _overwrite),
        ("normal bernoulli", _draw),
        ("embedding_bag _embedding_bag _embedding_bag_forward_only", _bags),
        (
            "index_put _index_put_impl index_copy index_add index_reduce put scatter scatter_add scatter_reduce",
            _scatter,
        ),
    )
    for name in qualify(names)
}
