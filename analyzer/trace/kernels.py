"""Run a composite operator piece by piece, to learn what it really does: its kernels, copies and temporaries."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from analyzer.graph import Kernel
from analyzer.trace.devices import DEVICES, cuda_kernels
from analyzer.trace.operators import Operator, operator_of
from analyzer.trace.placements import Listing, listing_of, own_kernel, storage_number
from analyzer.trace.storages import StorageTracker
from analyzer.trace.tensors import spec_of, storages_of, tensors_in
from analyzer.trace.torch_internals.dispatcher import COMPOSITE, call_kernel
from analyzer.trace.torch_internals.modes import dispatch_mode
from handles import Op

Runner = Callable[[Operator, tuple, dict[str, Any]], tuple[Any, Op]]  # runs a kernel, and describes it
_COPIES = ("aten::clone", "aten::_to_copy")


class Pieces(NamedTuple):
    """Storages are numbered within the operator. ``boundary`` has the number of each input, and then each output."""

    scratch: int  # the most bytes that were alive on top of the result
    copied: int  # bytes written and read again in temporary copies of the operands
    listing: Listing
    boundary: tuple[int, ...]
    changes: tuple[tuple[int, int], ...]  # the bytes that each storage took or gave back, and its number, in order


class Work(NamedTuple):
    """What an executor did for one operator. The kernels are listed only in a pass with ``detail``."""

    op: Op
    copied: int = 0
    kernels: tuple[Kernel, ...] = ()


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
    operator: Operator, args: tuple, kwargs: dict[str, Any], run_kernel: Runner, *, detail: bool, body: Any = None
) -> tuple[Any, Pieces]:
    """The operator's result and its pieces. The kernels are listed only for ``detail``.

    ``body`` takes the arguments by name, and runs in place of torch's own way to take the operator apart.
    """
    inputs = tensors_in((args, kwargs))
    mode = _PieceByPiece(inputs, run_kernel, detail, has_body=body is not None)
    if body is None:
        result = mode.__torch_dispatch__(operator.func, (), args, kwargs)
    else:
        with dispatch_mode(mode):
            result = body(operator.bind(args, kwargs))
    tracker, outputs = mode.tracker, tensors_in(result)
    boundary = tuple(storage_number(tensor, tracker) for tensor in (*inputs, *outputs))
    changes = tracker.changes()
    kept = sum(nbytes for nbytes, number in changes if number in boundary)
    peak = max(itertools.accumulate((nbytes for nbytes, _ in changes), initial=0))
    copied = 2 * sum(nbytes for number, nbytes in mode.copies.items() if number not in boundary)
    kernels = mode.kernels
    if boundary and (old := tracker.overwrites().get(boundary[-1])) is not None:  # the result is that storage
        kernels = [_renumbered(kernel, old, boundary[-1]) for kernel in kernels]
        changes = [
            (n, boundary[-1] if i == old else i) for n, i in changes if i != boundary[-1] and (i != old or n > 0)
        ]
    return result, Pieces(peak - kept, copied, listing_of(kernels, boundary), boundary, tuple(changes))


def _renumbered(kernel: Kernel, old: int, new: int) -> Kernel:
    given, made = (tuple(x._replace(storage=new) if x.storage == old else x for x in side) for side in kernel[1:])
    return Kernel(kernel.op, given, made)


class _PieceByPiece:
    def __init__(self, inputs: list[Tensor], run_kernel: Runner, detail: bool, *, has_body: bool) -> None:
        self.tracker = StorageTracker()
        self.kernels: list[Kernel] = []
        self.copies = {storage_number(tensor, self.tracker): 0 for tensor in inputs}  # the operands, and copies of them
        self._run_kernel, self._detail, self._has_body = run_kernel, detail, has_body
        self._gpu = DEVICES["cuda"] if any(tensor.is_cuda for tensor in inputs) else None

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        operator, kwargs, tracker = operator_of(func), kwargs or {}, self.tracker
        if operator.is_composite and not (self._has_body and operator.name in cuda_kernels.WHOLE):
            with operator.autocast_inside(), dispatch_mode(self):
                own = self._gpu and self._gpu.own_pieces(operator.name, operator.bind(args, kwargs))
                return call_kernel(func, COMPOSITE, args, kwargs) if own is None else own
        start, (result, op) = len(tracker.log), self._run_kernel(operator, args, kwargs)
        if operator.is_view:
            if self._gpu and operator.name == "aten::t" and args[0].requires_grad:
                result.requires_grad_()  # as a weight's view does above autograd; matmul then copies its other operand
            return result
        tracker.begin_unless_known(all_storages(result), all_storages((args, kwargs)))
        is_new = len(tracker.log) > start
        if self._gpu and is_new and (scratch := self._gpu.workspace(op, operator.bind(args, kwargs), contiguous=True)):
            tracker.temporary(scratch)
        if operator.name == "aten::add" and is_new:  # a bias
            for operand in all_storages(args[0])[:1]:
                tracker.mark_in_place(start, operand)
        if operator.name in _COPIES and storage_number(args[0], tracker) in self.copies:
            self.copies[storage_number(result, tracker)] = spec_of(result).nbytes
        if self._detail:
            self.kernels += own_kernel(op, (args, kwargs), result, tracker)
        return result


def copied_by_view(op: Op) -> int:
    """For an operator that may return a view, such as ``reshape``, and did not. The handles see a cast themselves."""
    same_dtype = op.inputs and op.outputs and op.inputs[0].dtype == op.outputs[0].dtype
    return 2 * op.outputs[0].nbytes if same_dtype and op.outputs[0].shape else 0


def all_storages(value: Any) -> list[Any]:
    return [storage for tensor in tensors_in(value) for storage in storages_of(tensor)]
