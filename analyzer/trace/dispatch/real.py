"""Run operators for real, for a model that needs values."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from analyzer.graph import Kernel
from analyzer.trace.devices import device_named
from analyzer.trace.isolation.real_tensors import RealTensors
from analyzer.trace.kernels import Pieces, Work, all_storages, copied_by_view, run_in_pieces, run_whole
from analyzer.trace.operators import Operator
from analyzer.trace.outcomes import WritesWeights
from analyzer.trace.placements import own_kernel, storage_number
from analyzer.trace.recording import Recording
from analyzer.trace.tensors import is_dense, is_wrapper, storages_of, tensors_in
from analyzer.trace.torch_internals.modes import no_function_modes, unrecorded
from analyzer.trace.torch_internals.objects import is_transformed
from handles import Op


class RealExecutor:
    is_real, is_on_gpu = True, False

    def __init__(self, recording: Recording, tensors: RealTensors) -> None:
        self.tensors, self._recording = tensors, recording

    def adopt(self, tensor: Tensor) -> Tensor:
        twin = self.tensors.redirect(tensor)
        if twin is tensor and self._recording.autograd and self._is_users_leaf(tensor):
            return self.tensors.twin_outsider(tensor)
        return twin

    def _is_users_leaf(self, tensor: Tensor) -> bool:
        with no_function_modes():
            if type(tensor) is not Tensor or not (tensor.requires_grad and tensor.is_leaf) or is_transformed(tensor):
                return False
            return not self.tensors.owns(tensor) and not any(
                map(self._recording.storages.__contains__, storages_of(tensor))
            )

    def integers(self, tensor: Tensor) -> list[int] | None:
        with unrecorded():
            return tensor.tolist()

    def take_in(self, result: Tensor) -> Tensor:
        return result

    def run(self, operator: Operator, args: tuple, kwargs: dict[str, Any]) -> tuple[Any, Work]:
        tracker, changes_layout = self._recording.storages, "inplace_view" in operator.tags
        with unrecorded():
            if not changes_layout and (written := operator.writes(args, kwargs)):
                self._protect(tensors_in([*map(operator.bind(args, kwargs).get, written)]))
            before = operator.describe(args, kwargs, None) if changes_layout else None
            plain = all(is_dense(tensor) and not is_wrapper(tensor) for tensor in tensors_in((args, kwargs)))
            if plain and operator.is_composite and (operator.has_temporaries or self._recording.detail):
                result, pieces = run_in_pieces(operator, args, kwargs, _run_kernel, detail=self._recording.detail)
            else:
                result, pieces = run_whole(operator, args, kwargs), None
            op, start = before or operator.describe(args, kwargs, result), len(tracker.log)
            tracker.begin_unless_known(all_storages(result), all_storages((args, kwargs)))
            scratch, copied = pieces[:2] if pieces and operator.has_temporaries else (0, 0)
            if plain and len(tracker.log) > start and is_dense(first := tensors_in(result)[0]):
                scratch += device_named(first.device.type).workspace(
                    op, operator.bind(args, kwargs), first.is_contiguous()
                )
                copied = copied_by_view(op) if operator.is_view else copied
            kernels = self._kernels(op, (args, kwargs), result, pieces) if self._recording.detail else ()
        if scratch:
            tracker.temporary(scratch)
        return result, Work(op, copied, kernels)

    def _kernels(self, op: Op, given: Any, result: Any, pieces: Pieces | None) -> tuple[Kernel, ...]:
        tracker = self._recording.storages
        if pieces is None:
            return own_kernel(op, given, result, tracker)
        numbers = [storage_number(tensor, tracker) for tensor in (*tensors_in(given), *tensors_in(result))]
        return pieces.listing.placed(numbers + [next(tracker.other_numbers) for _ in pieces.listing.temporaries])

    def kernels_on_gpu(self, *_: Any) -> None:
        """A real run lists what it ran."""

    def _protect(self, written: list[Tensor]) -> None:
        """Shared weights need a new start. Anything else from outside, such as a global's buffer, is put back."""
        if self.tensors.is_shared(written):
            raise self._recording.stop(WritesWeights())
        for tensor in written:
            if not self.tensors.owns(tensor):
                self.tensors.back_up(tensor, made_in_run=self._recording.storages)


def _run_kernel(operator: Operator, args: tuple, kwargs: dict[str, Any]) -> tuple[Any, Op]:
    result = run_whole(operator, args, kwargs)
    return result, operator.describe(args, kwargs, result)
