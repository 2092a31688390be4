"""Run a composite operator piece by piece, to learn what it really does: its kernels, copies and temporaries."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from analyzer.graph import Kernel, Placement
from analyzer.trace.devices import DEVICES
from analyzer.trace.operators import Operator, operator_of
from analyzer.trace.storages import StorageTracker
from analyzer.trace.tensors import is_dense, spec_of, storages_of, tensors_in
from analyzer.trace.torch_internals.dispatcher import COMPOSITE, call_kernel
from analyzer.trace.torch_internals.modes import dispatch_mode
from handles import Op

Runner = Callable[[Operator, tuple, dict[str, Any]], Any]
_COPIES = ("aten::clone", "aten::_to_copy")


class Pieces(NamedTuple):
    """Storages are numbered within the operator. ``boundary`` has the number of each input, and then each output."""

    scratch: int  # the most bytes that were alive on top of the result
    copied: int  # bytes written and read again in temporary copies of the operands
    kernels: tuple[Kernel, ...]
    boundary: tuple[int, ...]
    changes: tuple[tuple[int, int], ...]  # the bytes that each storage took or gave back, and its number, in order


class Work(NamedTuple):
    """What an executor did for one operator. Without ``pieces`` the operator is its own kernel."""

    op: Op
    copied: int = 0
    pieces: Pieces | None = None


def run_whole(operator: Operator, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Run an operator for real. A jagged tensor may know only its pieces, having never seen it below autograd."""
    if not (operator.has_kernel(COMPOSITE) or operator.ends_in_matmul):
        return operator.func(*args, **kwargs)
    with operator.autocast_inside():
        try:
            return operator.func(*args, **kwargs)
        except NotImplementedError:
            return call_kernel(operator.func, COMPOSITE, args, kwargs)


def run_in_pieces(
    operator: Operator, args: tuple, kwargs: dict[str, Any], run_kernel: Runner, *, detail: bool
) -> tuple[Any, Pieces]:
    """The operator's result and its pieces. The kernels are listed only for ``detail``."""
    inputs = tensors_in((args, kwargs))
    mode = _PieceByPiece(inputs, run_kernel, detail)
    result = mode.__torch_dispatch__(operator.func, (), args, kwargs)
    tracker, outputs = mode.tracker, tensors_in(result)
    boundary = tuple(_number(tensor, tracker) for tensor in (*inputs, *outputs))
    changes = tracker.changes()
    kept = sum(nbytes for nbytes, number in changes if number in boundary)
    peak = max(itertools.accumulate((nbytes for nbytes, _ in changes), initial=0))
    copied = 2 * sum(nbytes for number, nbytes in mode.copies.items() if number not in boundary)
    if boundary and (old := tracker.overwrites().get(boundary[-1])) is not None:  # the result is that storage
        changes = [
            (n, boundary[-1] if i == old else i) for n, i in changes if i != boundary[-1] and (i != old or n > 0)
        ]
    return result, Pieces(peak - kept, copied, tuple(mode.kernels), boundary, tuple(changes))


class _PieceByPiece:
    def __init__(self, inputs: list[Tensor], run_kernel: Runner, detail: bool) -> None:
        self.tracker = StorageTracker()
        self.kernels: list[Kernel] = []
        self.copies = {_number(tensor, self.tracker): 0 for tensor in inputs}  # the operands, and copies of them
        self._run_kernel, self._detail = run_kernel, detail
        self._gpu = DEVICES["cuda"] if any(tensor.is_cuda for tensor in inputs) else None

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        operator, kwargs, tracker = operator_of(func), kwargs or {}, self.tracker
        if operator.is_composite:
            with operator.autocast_inside(), dispatch_mode(self):
                own = self._gpu and self._gpu.own_pieces(operator.name, operator.bind(args, kwargs))
                return call_kernel(func, COMPOSITE, args, kwargs) if own is None else own
        start, result = len(tracker.log), self._run_kernel(operator, args, kwargs)
        if operator.is_view:
            if self._gpu and operator.name == "aten::t" and args[0].requires_grad:
                result.requires_grad_()  # as a weight's view does above autograd; matmul then copies its other operand
            return result
        tracker.begin_unless_known(all_storages(result), all_storages((args, kwargs)))
        if self._gpu and len(tracker.log) > start:
            op = operator.describe(args, kwargs, result)
            if scratch := self._gpu.workspace(op, operator.bind(args, kwargs), contiguous=True):
                tracker.temporary(scratch)
        if operator.name == "aten::add" and len(tracker.log) > start:  # a bias
            for operand in all_storages(args[0])[:1]:
                tracker.mark_in_place(start, operand)
        if operator.name in _COPIES and _number(args[0], tracker) in self.copies:
            self.copies[_number(result, tracker)] = spec_of(result).nbytes
        if self._detail:
            self.kernels += kernels_of(Work(operator.describe(args, kwargs, result)), args, kwargs, result, tracker)
        return result


def copied_by_view(op: Op) -> int:
    """For an operator that may return a view, such as ``reshape``, and did not. The handles see a cast themselves."""
    same_dtype = op.inputs and op.outputs and op.inputs[0].dtype == op.outputs[0].dtype
    return 2 * op.outputs[0].nbytes if same_dtype and op.outputs[0].shape else 0


def kernels_of(work: Work, args: tuple, kwargs: dict[str, Any], result: Any, tracker: StorageTracker) -> list[Kernel]:
    """The kernels of one call, with ``tracker``'s numbers for their storages. A view runs no kernel."""
    inputs, outputs = ([_place(tensor, tracker) for tensor in tensors_in(value)] for value in ((args, kwargs), result))
    if work.pieces is None:
        is_view = outputs and {item.storage for item in outputs} <= {item.storage for item in inputs}
        writes = "mutates" in work.op.tags and "inplace_view" not in work.op.tags
        return [] if is_view and not writes else [Kernel(work.op, tuple(inputs), tuple(outputs))]
    known = zip(work.pieces.boundary, (item.storage for item in (*inputs, *outputs)))
    numbers = defaultdict(tracker.other_numbers.__next__, known)

    def renumbered(items: tuple[Placement, ...]) -> tuple[Placement, ...]:
        return tuple(item._replace(storage=numbers[item.storage]) for item in items)

    return [Kernel(op, renumbered(given), renumbered(made)) for op, given, made in work.pieces.kernels]


def all_storages(value: Any) -> list[Any]:
    return [storage for tensor in tensors_in(value) for storage in storages_of(tensor)]


def _number(tensor: Tensor, tracker: StorageTracker) -> int:
    return tracker.number((storages_of(tensor) or [tensor])[0])


def _place(tensor: Tensor, tracker: StorageTracker) -> Placement:
    strides, offset = (tensor.stride(), int(tensor.storage_offset())) if is_dense(tensor) else (None, 0)
    return Placement(spec_of(tensor), strides, offset, str(tensor.device), _number(tensor, tracker))
