"""Gives the operators that read a quantized weight its stored bytes. A model without one does not come through here."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from analyzer.graph import Kernel
from analyzer.trace.kernels import Work
from analyzer.trace.operators import Operator
from analyzer.trace.recording import Recording
from analyzer.trace.tensors import storages_of, tensors_in
from analyzer.trace.weights.quantized import packings_of
from handles import Op, TensorSpec
from handles.free import CASTS
from handles.packing import PackedSpec, Packing
from handles.table import qualify

_COPIES = frozenset(qualify(f"{CASTS} clone contiguous"))
_SELECTIONS = frozenset(qualify("index index_select"))
_PRODUCTS = frozenset(qualify("linear matmul mm addmm"))
_IN_PLACE = Packing(0, 1)  # of an operand that is neither read nor written


def reading_packed(executor: Any, recording: Recording, tensors: Sequence[Tensor]) -> Any:
    """The executor to record with, for a model that holds these tensors."""
    packings = packings_of(tensors)
    return _PackedReads(executor, recording, packings) if packings else executor


class _PackedReads:
    """An executor that runs the plain operator, and describes it as the quantized one."""

    def __init__(self, executor: Any, recording: Recording, packings: dict[Any, Packing]) -> None:
        self._executor, self._recording, self._packings = executor, recording, WeakKeyDictionary(packings)
        self._ops: dict[tuple, Op] = {}  # so that equal calls still share one Op, and are priced once

    def __getattr__(self, name: str) -> Any:
        return getattr(self._executor, name)

    def run(self, operator: Operator, args: tuple, kwargs: dict[str, Any]) -> tuple[Any, Work]:
        result, work = self._executor.run(operator, args, kwargs)
        storages = [next(iter(storages_of(tensor)), None) for tensor in tensors_in((args, kwargs))]
        packed = {storage: self._packing(storage) for storage in storages if storage in self._packings}
        if not packed:
            return result, work
        if storages[0] in packed and _only_hands_on(work.op):
            return result, self._handed_on(work.op, self._packings[storages[0]], result)
        op, number = self._op(work.op, tuple(map(packed.get, storages))), self._recording.storages.number
        if op.name in _PRODUCTS:
            self._unpack(op)
        by_number = {number(storage): packing for storage, packing in packed.items()}
        return result, Work(op, work.copied, tuple(self._kernel(kernel, by_number) for kernel in work.kernels))

    def _packing(self, storage: Any) -> Packing:
        """Gradients are not quantized, so the backward pass multiplies them with the unpacked weight."""
        packing = self._packings[storage]
        is_backward = packing.narrows_activations and self._recording.scopes.phase == "backward"
        return packing._replace(compute="", fused_rows=0) if is_backward else packing

    def _handed_on(self, op: Op, packing: Packing, result: Tensor) -> Work:
        """The result stands for the weight itself, and so takes neither memory nor time."""
        tracker, storage = self._recording.storages, storages_of(result)[0]
        self._packings[storage] = packing
        if storage in tracker:
            tracker.log[tracker.number(storage)].nbytes = 0
        return Work(self._op(op, (_IN_PLACE,), result=_IN_PLACE))

    def _unpack(self, op: Op) -> None:
        """Log the temporary of a product that unpacks its whole weight."""
        out = op.outputs[0]
        rows = out.numel // max(out.shape[-1], 1) if out.shape else 1
        for weight in op.inputs:
            if isinstance(weight, PackedSpec) and weight.packing.unpacks_first(weight, rows):
                self._recording.storages.temporary(TensorSpec(weight.shape, weight.packing.compute or out.dtype).nbytes)

    def _kernel(self, kernel: Kernel, by_number: dict[int, Packing]) -> Kernel:
        packings = tuple(by_number.get(place.storage) for place in kernel.inputs)
        if not any(packings):
            return kernel
        inputs = (place._replace(spec=_packed(place.spec, packing)) for place, packing in zip(kernel.inputs, packings))
        return Kernel(self._op(kernel.op, packings), tuple(inputs), kernel.outputs)

    def _op(self, op: Op, packings: tuple[Packing | None, ...], result: Packing | None = None) -> Op:
        """``packings`` go with the first of the operator's tensors, in order."""
        if (op, packings) not in self._ops:
            for_inputs, for_args = iter(packings), iter(packings)
            inputs = tuple(_packed(spec, next(for_inputs, None)) for spec in op.inputs)
            outputs = tuple(_packed(spec, result) for spec in op.outputs)
            args = {name: _packed_within(value, for_args) for name, value in op.args.items()}
            self._ops[op, packings] = replace(op, inputs=inputs, outputs=outputs, args=args)
        return self._ops[op, packings]


def _only_hands_on(op: Op) -> bool:
    """A quantized layer does not cast its weight, as autocast would, nor copy out the experts that it has chosen."""
    return op.name in _COPIES or (op.name in _SELECTIONS and len(op.inputs[0].shape) == 3)


def _packed(spec: TensorSpec, packing: Packing | None) -> TensorSpec:
    return spec if packing is None else PackedSpec(spec.shape, spec.dtype, packing=packing)


def _packed_within(argument: Any, packings: Any) -> Any:
    if isinstance(argument, TensorSpec):
        return _packed(argument, next(packings, None))
    return tuple(_packed_within(item, packings) for item in argument) if isinstance(argument, tuple) else argument
