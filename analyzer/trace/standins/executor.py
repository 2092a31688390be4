"""Run operators on stand-ins: from their plans, and on real values where layouts are not enough."""

from __future__ import annotations

import itertools
import math
import re
from contextlib import suppress
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import UninitializedTensorMixin

from analyzer.graph import Kernel
from analyzer.notes import NoteKind
from analyzer.trace.devices.carriers import GPU
from analyzer.trace.kernels import Pieces, Work, run_whole
from analyzer.trace.operators import Operator, operator_of
from analyzer.trace.outcomes import NeedsValues, Settings, summary
from analyzer.trace.placements import Listing, own_kernel
from analyzer.trace.recording import Recording
from analyzer.trace.standins.assumptions import harmless_answer
from analyzer.trace.standins.checks import check_output_is_separate
from analyzer.trace.standins.layout import Storage, dense_layout, layout_of
from analyzer.trace.standins.meta import needs_values
from analyzer.trace.standins.planner import NotAllStandIns, Planner, key_of
from analyzer.trace.standins.plans import Plan, result_devices
from analyzer.trace.standins.tensor import StandIn, stand_in
from analyzer.trace.standins.twins import StandInTensors
from analyzer.trace.standins.values import (
    ASSUMED,
    BYTE_LIMIT,
    DATA,
    DRAW,
    EXPERT,
    GATE,
    TooLarge,
    compute,
    defer,
    gpu_among,
    known,
    origins_of,
    real_device,
)
from analyzer.trace.tensors import CPU, is_dense, swap, tensors_in
from analyzer.trace.torch_internals.clues import is_noise_schedule
from analyzer.trace.torch_internals.dispatcher import COPY_TO, READ_SCALAR
from analyzer.trace.torch_internals.modes import unrecorded

_VALUE_TAGS = frozenset({"data_dependent_output", "dynamic_output_shape"})
# No meta kernel does these right, and the shapes of their results owe nothing to floating-point values.
_FINE_ON_ZEROS = re.compile(
    r"aten::_*((fake_)?quantize_per|fused_moving_avg|ctc_loss|embedding_bag_backward|sparse_(coo|compressed|csr|csc)_t)"
)
_ROUTING_LIMIT = 8 * BYTE_LIMIT  # all layers share one, and its one-hot form has 8 bytes for each choice and expert
_value_of = attrgetter("standin_storage.value")
_TESTS = ("aten::is_nonzero", "aten::equal", "aten::allclose")


class StandInExecutor:
    is_real = False

    def __init__(self, recording: Recording, tensors: StandInTensors, settings: Settings) -> None:
        self.tensors, self.is_on_gpu = tensors, settings.device == "cuda"
        self._byte_limit = math.inf if settings.weight_values else BYTE_LIMIT
        self.adopt, self.note_subclass, self.stop = tensors.adopt, tensors.note_subclass, recording.stop
        self._recording, self._planner = recording, Planner(detail=recording.detail)
        self._assumptions, self._watched = tensors.assumptions, tensors.assumptions.watched
        self._find_plan, self._begin = self._planner.find, recording.storages.begin
        self._detail, self._log = recording.detail, recording.storages.log
        self._logged: dict[Plan, dict[int, int]] = {}  # a temporary's number in its plan -> that in the last call
        self.value_reads = 0  # it grows whenever values decide something, so a caller can tell that none did
        self._routing_reads: dict[tuple | None, Any] = {}  # the real results of operators on a routing
        self._from_zeros: dict[int, Tensor] = {}  # real sparse, nested or quantized tensors whose values are made up

    def run(self, operator: Operator, args: tuple, kwargs: dict[str, Any], adopted: bool = False) -> tuple[Any, Work]:
        inputs: list[StandIn] = []
        try:
            plan = self._find_plan(operator, args, kwargs, inputs)
        except NotAllStandIns:
            if adopted:
                return self._run_for_real(operator, args, kwargs, False)
            return self._run_mixed(operator, args, kwargs)
        except Exception as error:
            return self._run_on_values(operator, args, kwargs, inputs, error)
        if operator.written and kwargs:
            check_output_is_separate(operator, args, kwargs)
        elif operator.name == "aten::multinomial" and inputs[0].nbytes <= BYTE_LIMIT and _value_of(inputs[0]):
            return self._run_for_real(operator, args, kwargs, False, decides=False)  # to refuse a wrong distribution
        start = len(self._log)
        result = self._apply(plan, inputs)
        if plan.fresh or plan.written:
            self._note_values(plan, args, kwargs, inputs, result)
        return result, self._with_kernels(plan, inputs, result, start) if self._detail else plan.work

    def _with_kernels(self, plan: Plan, inputs: list[StandIn], result: Any, start: int) -> Work:
        listing = plan.listing
        if not (listing and listing.kernels):
            return plan.work
        return Work(
            plan.work.op, plan.work.copied, self._placed(listing, inputs, result, start, self._logged.get(plan))
        )

    def kernels_on_gpu(
        self, operator: Operator, args: tuple, kwargs: dict[str, Any], result: Any, start: int
    ) -> tuple[Kernel, ...] | None:
        """CUDA's own kernels, if it has any, for work that ran as the CPU's pieces from ``start`` in the log on."""
        if not self._detail:
            return None
        inputs = tensors_in((args, kwargs))
        if any(type(tensor) is not StandIn for tensor in (*inputs, *tensors_in(result))):
            return None
        listing = self._planner.listing_on_gpu(operator, args, kwargs)
        return listing and self._placed(listing, inputs, result, start, None)

    def _placed(
        self, listing: Listing, inputs: list[StandIn], result: Any, start: int, logged: dict[int, int] | None
    ) -> tuple[Kernel, ...]:
        tracker = self._recording.storages
        tensors = (*inputs, result) if type(result) is StandIn else (*inputs, *tensors_in(result))
        numbers = [tracker.number(tensor.standin_storage) for tensor in tensors[: listing.boundary]]
        if logged:
            numbers += [logged[n] if n in logged else next(tracker.other_numbers) for n in listing.temporaries]
        elif listing.temporaries:
            numbers += listing.numbers_of_temporaries(tracker, start, numbers)
        return listing.placed(numbers)

    def _apply(self, plan: Plan, inputs: list[StandIn]) -> Any:
        """The call's result, with its storages and its temporaries logged."""
        if self.is_on_gpu and plan.is_on_host:
            return plan.apply(inputs, self._allocate_on_host)
        pieces = plan.pieces
        if pieces and self.is_on_gpu and plan.scratch and len(plan.fresh) == 1 and pieces.boundary[-1] >= 0:
            return self._apply_in_order(plan, inputs, pieces)
        result = plan.apply(inputs, self._allocate)
        if plan.scratch:
            self._recording.storages.temporary(plan.scratch)
        return result

    def _apply_in_order(self, plan: Plan, inputs: list[StandIn], pieces: Pieces) -> Any:
        """Each temporary by itself, before or after the result, since the blocks of CUDA's allocator depend on that."""
        result, alive, logged = None, {}, self._logged.setdefault(plan, {})
        for nbytes, number in pieces.changes:
            if number == pieces.boundary[-1]:
                result = plan.apply(inputs, self._allocate)
            elif nbytes > 0:
                logged[number] = len(self._log)
                alive[number] = self._allocate(nbytes)
            else:
                alive.pop(number, None)
        return result

    def _note_values(self, plan: Plan, args: tuple, kwargs: dict[str, Any], inputs: list[StandIn], result: Any) -> None:
        """Say how the values of the results can be computed, if they can."""
        if plan.reads is not None and all(map(_value_of, inputs[: plan.reads])):
            step: Any = defer(plan, args, kwargs, inputs)
            if step.origins & ASSUMED:
                step = self._assumptions.follow(step, inputs)
            made = tensors_in(result)
            targets = [made[position] for position, _ in plan.fresh] + [inputs[index] for index in plan.written]
            for index, tensor in enumerate(targets):
                tensor.standin_storage.value = step and (step, index)
        else:
            is_watched = plan.operator.name in self._watched and self.tensors.has_meta
            step = self._assumptions.watch(plan, args, kwargs, inputs, result) if is_watched else None
            for index in plan.written:
                inputs[index].standin_storage.value = step and (step, 0)

    def _allocate(self, nbytes: int) -> Storage:
        storage = Storage(nbytes)
        self._begin(storage, nbytes)
        return storage

    def _allocate_on_host(self, nbytes: int) -> Storage:
        """It takes none of the GPU's memory."""
        storage = Storage(nbytes)
        self._begin(storage, 0)
        return storage

    def integers(self, tensor: Any) -> list[int] | None:
        tensor = self.adopt(tensor)
        return self._read(tensor, "tolist") if tensor.standin_storage.value else None

    def read(self, tensor: StandIn, method: str, **request: bool) -> Any:
        """What a method such as ``tolist`` gives for the real tensor."""
        if self._detail and tensor.is_cuda:
            self._recording.add_kernel(self._transfer(tensor, whole=method in ("tolist", "numpy")))
        return self._read(tensor, method, **request)

    def _transfer(self, tensor: StandIn, *, whole: bool) -> Kernel:
        """What brings a value to the host, which waits for it."""
        layout, tracker = tensor.standin_layout, self._recording.storages
        source = layout.placed_in(tracker.number(tensor.standin_storage))
        if not whole:
            return Kernel(operator_of(READ_SCALAR).describe((layout.spec,), {}, None), (source,), ())
        op = operator_of(COPY_TO).describe((layout.spec,), {"device": CPU}, layout.spec)
        return Kernel(
            op, (source,), (dense_layout(layout.shape, layout.dtype, CPU).placed_in(next(tracker.other_numbers)),)
        )

    def _read(self, tensor: StandIn, method: str, **request: bool) -> Any:
        self.value_reads += 1
        what, real = f"{method.strip('_')}()", None
        if tensor.standin_storage.value is None:
            if (answer := harmless_answer(method)) is not None:
                return answer
            with unrecorded():
                if self.tensors.has_meta or self.tensors.is_for_callable:
                    real = self._assumptions.picture_for(tensor.standin_layout, method)
                if real is None and self.tensors.has_meta:
                    real = self._assumptions.placeholder_for(tensor.standin_layout, method, what)
        if real is None:
            if request.get("raw_memory") and tensor.is_floating_point() and not is_noise_schedule(tensor):
                self._recording.note_escape()
            real = self._value(tensor, what, **request)
        with unrecorded():
            return getattr(real.cpu() if method == "numpy" else real, method)()

    def _value(self, tensor: StandIn, what: str, *, decides: bool = True, **request: bool) -> Tensor:
        """The real tensor, which must not be written. It ``decides`` nothing if it is only fed to a kernel."""
        self.value_reads += 1
        value = tensor.standin_storage.value
        origins = value[0].origins if value else 0
        if value is None or not self._assumptions.permits(origins, what, yes_or_no=request.get("yes_or_no", False)):
            raise self.stop(NeedsValues(what, **request))
        if origins & ASSUMED and decides:
            self._assumptions.before_read(origins, what)
        limit = _ROUTING_LIMIT if origins & EXPERT else self._byte_limit
        try:
            with unrecorded():
                real, used_rng = compute(tensor.standin_layout, value, limit)
        except TooLarge:
            raise self.stop(NeedsValues(what, raw_memory=request.get("raw_memory", False))) from None
        if used_rng:
            self.tensors.note_draw()
        if origins == DRAW and decides:
            self._recording.note(NoteKind.RANDOM_BRANCH, f"a random number at {NeedsValues(what).short_line}")
        elif origins & DATA and decides:
            self._recording.note(NoteKind.DEPENDS_ON_DATA, NeedsValues(what).summary)
        return real

    def _run_on_values(
        self, operator: Operator, args: tuple, kwargs: dict[str, Any], inputs: list[StandIn], error: Exception
    ) -> tuple[Any, Work]:
        """No plan could be made from layouts: the result depends on values, or the call is wrong."""
        yes_or_no = operator.name in _TESTS or (
            operator.name in ("aten::item", "aten::_local_scalar_dense") and inputs[0].dtype == torch.bool
        )
        if _FINE_ON_ZEROS.match(operator.name):
            return self._run_for_real(operator, args, kwargs, yes_or_no)
        wants_values = needs_values(error) or _shapes_follow_values(operator)
        valued = [tensor for tensor in inputs if tensor.standin_storage.value is not None]
        indices = [tensor for tensor in valued if not tensor.is_floating_point()]
        if wants_values and 0 < len(indices) < len(inputs):  # a mask or lengths may be all that it takes
            values = {id(tensor): self._value(tensor, operator.name) for tensor in indices}
            with suppress(Exception):
                with unrecorded():
                    values = {key: value.to(CPU, copy=True) for key, value in values.items()}
                plan, trial = self._planner.make(operator, args, kwargs, inputs, values)
                start = len(self._log)
                result = self._apply(plan, inputs)
                self._note_values(plan, args, kwargs, inputs, result)
                origins = origins_of(operator, [tensor.standin_storage.value for tensor in indices]) & ASSUMED
                for tensor, made in zip(tensors_in(result), tensors_in(trial.result)):
                    if type(made) is not StandIn and not made.is_meta and not operator.written:
                        tensor.standin_storage.value = known(made.untyped_storage(), origins)
                return result, self._with_kernels(plan, inputs, result, start) if self._detail else plan.work
        if len(valued) == len(inputs):
            return self._run_for_real(operator, args, kwargs, yes_or_no)
        if wants_values:
            lack = "" if operator.is_builtin else ", which has no meta kernel,"
            raise self.stop(NeedsValues(operator.name + lack, yes_or_no=yes_or_no))
        self._recording.note(NoteKind.CAUGHT_ERROR, summary(error))  # it matters only if the model goes on
        raise error

    def _run_mixed(self, operator: Operator, args: tuple, kwargs: dict[str, Any]) -> tuple[Any, Work]:
        """Some argument is a tensor from outside the sandbox, or one of a kind that has no stand-in."""
        if args and isinstance(args[0], UninitializedTensorMixin):  # a lazy layer looks up its dtype
            with unrecorded():
                result = operator.func(*args, **kwargs)
                return result, Work(operator.describe(args, kwargs, result))
        is_new = operator.name == "aten::lift_fresh"  # as in torch.tensor([1, 2])
        args, kwargs = swap((args, kwargs), Tensor, lambda tensor: self.adopt(tensor, is_new=is_new))
        return self.run(operator, args, kwargs, adopted=True)

    def _run_for_real(
        self, operator: Operator, args: tuple, kwargs: dict[str, Any], yes_or_no: bool, decides: bool = True
    ) -> tuple[Any, Work]:
        """Zeros serve for a stand-in that has no value, and then the result has none either."""
        self.value_reads += 1
        tensors = tensors_in((args, kwargs))
        stand_ins = [tensor for tensor in tensors if type(tensor) is StandIn]
        values = [tensor.standin_storage.value for tensor in stand_ins]
        listed = (item for arg in args for item in (arg if type(arg) is list else [arg]))  # a recurrent layer's cells
        packed = any(isinstance(item, torch.ScriptObject) for item in listed)
        has_value = None not in values and not packed and not any(id(tensor) in self._from_zeros for tensor in tensors)
        on_zeros = _FINE_ON_ZEROS.match(operator.name)
        if not has_value and not on_zeros and _shapes_follow_values(operator):
            raise self.stop(NeedsValues(operator.name, yes_or_no=yes_or_no))
        decides = decides and not (packed or on_zeros or len(stand_ins) < len(tensors))
        origins = origins_of(operator, values) & ~GATE  # of gates, only the places are read
        # A routing is large, and is read for each expert of each layer. So it is not copied, and each read is kept.
        is_routing = origins == EXPERT and has_value and decides and not operator.writes(args, kwargs)
        reals: dict[int, Tensor] = {}
        for tensor, value in zip(stand_ins, values):
            layout = tensor.standin_layout
            # Zeros will not do for indices or lengths, but for those that only say where a bag's gradient goes.
            if value is None and not tensor.is_floating_point() and "embedding_bag_backward" not in operator.name:
                raise self.stop(NeedsValues(operator.name))
            real = self._value(tensor, operator.name, decides=decides, yes_or_no=yes_or_no) if value else None
            with unrecorded():
                if real is None:
                    real = torch.zeros(layout.nbytes, dtype=torch.uint8, device=real_device(layout.device, CPU))
                reals[id(tensor)] = real if is_routing else layout.view(real.untyped_storage().clone())
        if operator.is_random:
            self.tensors.note_draw()
        with unrecorded():
            gpu = gpu_among([*reals.values(), *(tensor for tensor in tensors if type(tensor) is not StandIn)])
            reals = {id(tensor): reals[id(tensor)].to(real_device(tensor.device, gpu)) for tensor in stand_ins}
            sources = {id(reals[id(tensor)]): tensor for tensor in stand_ins}
            call = swap((args, kwargs), StandIn, lambda tensor: reals[id(tensor)])
            key = (operator, *values, key_of((*args, *kwargs, *kwargs.values()), [])) if is_routing else None
            if (result := self._routing_reads.get(key)) is None:
                result = run_whole(operator, *swap(call, torch.device, lambda device: real_device(device, gpu)))
                if key and not any(id(tensor) in sources for tensor in tensors_in(result)):
                    self._routing_reads[key] = result
            op = operator.describe(args, kwargs, result)
            homes = result_devices(operator, args, kwargs, stand_ins) if self.is_on_gpu else itertools.repeat(None)
            result = swap(result, Tensor, lambda t: self._wrap(t, sources.get(id(t)), has_value, origins, next(homes)))
            return result, Work(
                op, 0, own_kernel(op, tensors, result, self._recording.storages) if self._detail else ()
            )

    def take_in(self, result: Tensor) -> Tensor:
        return self._wrap(result, None, has_value=False, origins=0, device=GPU if self.is_on_gpu else None)

    def _wrap(self, real: Tensor, source: StandIn | None, has_value: bool, origins: int, device: Any) -> Tensor:
        if not is_dense(real):
            if not has_value:
                self._from_zeros[id(real)] = real
            return real
        layout = layout_of(real, device)
        tensor = stand_in(layout, self._allocate(layout.nbytes)) if source is None else source
        tensor.standin_storage.value = known(real.untyped_storage(), origins) if has_value else None
        return tensor

    def note_other_thread(self, storage: Storage) -> bool:
        """Another thread uses this storage. Gives whether it is one of this run's, which is then at fault."""
        is_ours = storage in self._recording.storages or self.tensors.holds(storage)
        if is_ours:
            self._recording.scopes.note_other_thread(self._recording.scopes.module)
        return is_ours


def _shapes_follow_values(operator: Operator) -> bool:
    return not _VALUE_TAGS.isdisjoint(operator.tags) and operator.name != "aten::index"  # tagged for masks alone
