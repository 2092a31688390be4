"""A run on stand-ins: what stands in for each tensor, and what is done when layouts are not enough."""

from __future__ import annotations

import re
import weakref
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from analyzer.trace.describe import Operator, operator_of
from analyzer.trace.footprint import footprint
from analyzer.trace.modes import unrecorded
from analyzer.trace.planned import PlannedRecorder, Unkeyable
from analyzer.trace.plans import NoPlan, drop_stale_plans, make_plan
from analyzer.trace.sandbox import is_dense, is_wrapper, own_copy, storages_of, view_of
from analyzer.trace.scratch import run_plainly
from analyzer.trace.signals import NeedsValues, harmless_answer
from analyzer.trace.standin import CPU, META, Layout, StandIn, Storage, become, layout_of, stand_in
from analyzer.trace.values import Operand, Step, TooLarge, compute, flat_tensors, swap
from handles.registry import HandleSet

_ABOUT_VALUES = re.compile(r"meta (tensor|device)|data[- ]dependent|fake tensor|not allocated|could not run", re.I)
_VALUE_TAGS = frozenset({"data_dependent_output", "dynamic_output_shape"})
# No meta kernel does these right, and the shapes of their results owe nothing to floating-point values.
_FINE_ON_ZEROS = re.compile(
    r"aten::_*((fake_)?quantize_per|fused_moving_avg|ctc_loss|sparse_(coo|compressed|csr|csc)_t)"
)
_SNAPSHOT_LIMIT = 1 << 20
_TESTS = ("aten::is_nonzero", "aten::equal", "aten::allclose")


class Simulator(PlannedRecorder):
    def __init__(self, handles: HandleSet, *, autograd: bool = False, assume_ones: bool = False) -> None:
        super().__init__(handles, autograd=autograd)
        drop_stale_plans()
        self.assume_ones = assume_ones  # the values of integer inputs on meta
        self.has_meta = False  # so a real run is impossible
        self.meta_integers = False
        self.unlike: str | None = None  # how the model may tell stand-ins from its own tensors
        self.wrapper: type | None = None  # a class of weight whose own rules for gradients are not followed
        self.drew = False
        self.asked: NeedsValues | None = None  # a request for data that could be met
        self.doubt: Exception | None = None  # an error that real tensors may not have raised
        self._adopted: dict[int, tuple[Tensor, Tensor]] = {}
        self._storages: dict[int, Storage] = {}
        self._blind: dict[int, Tensor] = {}  # real sparse, nested or quantized tensors that were computed from zeros

    def given(self, tensor: Tensor) -> Tensor:
        return self.weight(tensor, given=True)

    def adopt(self, tensor: Tensor) -> Tensor:
        if type(tensor) is StandIn or not is_dense(tensor) or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            return tensor
        found = self._adopted.get(id(tensor))
        if found is not None:
            return found[1]
        with unrecorded():
            twin: Any = self.weight(tensor)
            value = twin._standin_storage.value
            if value and value[0].results and value[0].results[0].nbytes() <= _SNAPSHOT_LIMIT:
                value[0].results[0] = value[0].results[0].clone()  # it may be a NumPy array that is about to change
            return twin

    def forget(self) -> None:
        self._adopted, self._storages, self._blind = {}, {}, {}

    def stands_for(self, cls: type) -> None:
        self.unlike = f"tensors of class {cls.__name__} were taken as plain ones"

    def holds(self, storage: Storage) -> bool:
        return getattr(storage, "events", None) is self.events or storage in list(self._storages.values())

    def release(self, inputs: list[Tensor]) -> None:
        twins = {id(tensor) for tensor in inputs}
        storages = {tensor._standin_storage: tensor for tensor in inputs if type(tensor) is StandIn}
        self._adopted = {key: pair for key, pair in self._adopted.items() if id(pair[1]) not in twins}
        self._storages = {key: storage for key, storage in self._storages.items() if storage not in storages}
        for storage, tensor in storages.items():
            weakref.finalize(storage, self.events.append, (-footprint([tensor]), 0, "input")).atexit = False

    def rebind(self, tensor: Tensor, new: StandIn) -> None:
        """``tensor.data = new``. A lazy layer does this to a parameter that was no stand-in."""
        layout = new._standin_layout
        if type(tensor) is not StandIn and isinstance(tensor, nn.parameter.UninitializedTensorMixin):
            with unrecorded():
                tensor.data = torch.zeros((), dtype=layout.dtype, device=tensor.device).expand(layout.shape)
                self._adopted[id(tensor)] = tensor, stand_in(layout, Storage(layout.nbytes), tensor.requires_grad)
        else:
            become(self.adopt(tensor), layout, new._standin_storage)  # type: ignore[arg-type]

    def weight(self, tensor: Tensor, given: bool = False) -> Tensor:
        """A stand-in for a tensor that the model holds, or that it is ``given``."""
        if not is_dense(tensor):
            return own_copy(tensor)
        if type(tensor) is StandIn:  # left behind by an earlier analysis
            return stand_in(
                tensor._standin_layout, Storage(tensor._standin_storage.nbytes, tensor._standin_storage.value)
            )
        cls, layout = type(tensor), layout_of(tensor)
        parameter = cls is nn.Parameter or (cls is not Tensor and isinstance(tensor, nn.Parameter))
        if cls is not Tensor and cls is not nn.Parameter and is_wrapper(tensor):  # such as a quantized weight
            inner, self.wrapper = storages_of(tensor), cls
            self.has_meta = self.has_meta or not inner or any(part.device == META for part in inner)
            storage = Storage(sum(part.nbytes() for part in inner) or layout.nbytes)
        else:
            real = tensor.untyped_storage()
            new = Storage(real.nbytes())
            storage = self._storages.setdefault(real._cdata, new)
            if tensor.is_meta:
                self._take_meta(new, layout, given)
            elif not (parameter or tensor.is_conj() or tensor.is_neg()):
                new.value = Step([real], given and layout.dtype.is_floating_point), 0
            if cls is not Tensor and cls is not nn.Parameter:
                self.stands_for(cls)
        twin = stand_in(layout, storage, tensor.requires_grad)
        twin._is_param = parameter
        self._adopted[id(tensor)] = tensor, twin
        return twin

    def _take_meta(self, storage: Storage, layout: Layout, given: bool) -> None:
        self.has_meta = True
        if given and not (layout.dtype.is_floating_point or layout.dtype.is_complex):
            self.meta_integers = True
            if self.assume_ones:
                ones = torch.ones(storage.nbytes // layout.dtype.itemsize, dtype=layout.dtype, device=CPU)
                storage.value = Step([ones.untyped_storage()], varies=True), 0

    def value(self, tensor: StandIn, what: str, *, raw: bool = False, branch: bool = False) -> Tensor:
        """The real tensor, which must not be written; or the signal to start again with real arithmetic."""
        value = tensor._standin_storage.value
        if raw and tensor.is_floating_point():
            self.escape()
        self.irregular += 1
        if value is None or (self.assume_ones and value[0].varies and not branch):
            raise self.stop(NeedsValues(what, raw=raw, branch=branch))
        try:
            with unrecorded():
                real, drew = compute(Operand(tensor._standin_layout, value))
        except TooLarge:
            raise self.stop(NeedsValues(what, raw=raw)) from None
        self.drew = self.drew or drew
        if value[0].varies and self.asked is None:
            self.asked = NeedsValues(what)
            self.asked.module = self.scopes.module
        return real

    def read(self, tensor: StandIn, method: str, *, raw: bool = False, branch: bool = False) -> Any:
        """What a method such as ``tolist`` gives for the real tensor."""
        if tensor._standin_storage.value is None and (answer := harmless_answer(method)) is not None:
            return answer
        real = self.value(tensor, f"{method.strip('_')}()", raw=raw, branch=branch)
        with unrecorded():
            return getattr(real, method)()

    def run_on_values(
        self, operator: Operator, args: tuple, kwargs: dict[str, Any], tensors: list[StandIn], error: Exception
    ) -> Any:
        branch = operator.name in _TESTS or (
            operator.name in ("aten::item", "aten::_local_scalar_dense") and tensors[0].dtype == torch.bool
        )
        wants_values = (
            isinstance(error, (NoPlan, NotImplementedError))
            or bool(_ABOUT_VALUES.search(str(error)))
            or _shapes_follow_values(operator)
        )
        if _FINE_ON_ZEROS.match(operator.name):
            return self._run_real(operator, args, kwargs, branch)
        known = [tensor for tensor in tensors if tensor._standin_storage.value is not None]
        indices = [tensor for tensor in known if not tensor.is_floating_point()]
        if wants_values and 0 < len(indices) < len(tensors):  # a mask or lengths may be all that it takes
            values = {id(tensor): self.value(tensor, operator.name) for tensor in indices}
            with unrecorded(), suppress(Exception):
                plan, returned = make_plan(operator, args, kwargs, known={k: v.clone() for k, v in values.items()})
                result = self.apply(plan, operator.func, args, kwargs, tensors)
                for tensor, real in zip(flat_tensors(result), returned):
                    if not real.is_meta and not operator.written:
                        tensor._standin_storage.value = Step([real.untyped_storage()]), 0
                return result
        if len(known) == len(tensors):
            return self._run_real(operator, args, kwargs, branch)
        if wants_values:
            lack = "" if operator.name.startswith("aten::") else ", which has no meta kernel,"
            raise self.stop(NeedsValues(operator.name + lack, branch=branch))
        self.doubt = error
        raise error

    def run_foreign(self, func: Any, args: tuple, kwargs: dict[str, Any], fused: bool) -> Any:
        if args and isinstance(args[0], nn.parameter.UninitializedTensorMixin):  # a lazy layer looks up its dtype
            with unrecorded():
                return func(*args, **kwargs)
        args, kwargs = swap((args, kwargs), Tensor, self.adopt)
        try:
            self.key((args, tuple(kwargs.values())), [])
        except Unkeyable:
            return self._run_real(operator_of(func), args, kwargs, False)
        return self.run(func, args, kwargs, fused)

    def _run_real(self, operator: Operator, args: tuple, kwargs: dict[str, Any], branch: bool) -> Any:
        """Run one operator for real. Zeros serve for what has no value, and then neither has the result."""
        tensors = flat_tensors([args, list(kwargs.values())])
        stand_ins = [tensor for tensor in tensors if isinstance(tensor, StandIn)]
        values = [tensor._standin_storage.value for tensor in stand_ins]
        packed = any(isinstance(arg, torch.ScriptObject) for arg in args)
        known = None not in values and not packed and not any(id(tensor) in self._blind for tensor in tensors)
        on_zeros = _FINE_ON_ZEROS.match(operator.name)
        exotic = packed or on_zeros or len(stand_ins) < len(tensors)
        if not known and not on_zeros and _shapes_follow_values(operator):
            raise self.stop(NeedsValues(operator.name, branch=branch))
        asked = self.asked
        reals: dict[int, Tensor] = {}
        for tensor, value in zip(stand_ins, values):
            layout = tensor._standin_layout
            if value is None and not tensor.is_floating_point():  # indices or lengths, for which zeros will not do
                raise self.stop(NeedsValues(operator.name))
            real = self.value(tensor, operator.name, branch=branch) if value else None
            with unrecorded():
                storage = real.untyped_storage().clone() if real is not None else _zeros(layout)
                reals[id(tensor)] = view_of(storage, layout.shape, layout.strides, layout.offset, layout.dtype)
        if exotic:
            self.asked = asked  # the values were only fed to a kernel, and decided nothing
        self.drew = self.drew or "nondeterministic_seeded" in operator.tags
        with unrecorded():
            real_args, real_kwargs = swap((args, kwargs), StandIn, lambda tensor: reals[id(tensor)])
            result = run_plainly(operator, real_args, real_kwargs)
            self.record(operator.describe(args, kwargs, result))
            varies = any(value[0].varies for value in values if value)
            sources = {id(reals[id(tensor)]): tensor for tensor in stand_ins}
            return swap(result, Tensor, lambda real: self._wrap(real, sources.get(id(real)), known, varies))

    def _wrap(self, real: Tensor, source: StandIn | None, known: bool, varies: bool) -> Tensor:
        if not is_dense(real):
            if not known:
                self._blind[id(real)] = real
            return real
        layout = layout_of(real)
        tensor = stand_in(layout, self.allocate(layout.nbytes)) if source is None else source
        tensor._standin_storage.value = (Step([real.untyped_storage()], varies=varies), 0) if known else None
        return tensor

    def unseen(self, result: Tensor) -> Tensor:
        return self._wrap(result, None, known=False, varies=False)

    def gives_up(self, error: BaseException) -> bool:
        self.signal = None if self.signal is error else self.signal
        self.doubt = None
        return True


def _shapes_follow_values(operator: Operator) -> bool:
    return not _VALUE_TAGS.isdisjoint(operator.tags) and operator.name != "aten::index"  # tagged for masks alone


def _zeros(layout: Layout) -> torch.UntypedStorage:
    return torch.zeros(layout.nbytes, dtype=torch.uint8, device=layout.device).untyped_storage()
