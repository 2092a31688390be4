"""Run operators on stand-ins: layouts from remembered plans, and no arithmetic."""

from __future__ import annotations

import re
import weakref
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from analyzer.graph import Event, Node
from analyzer.trace.describe import Operator, operator_of
from analyzer.trace.footprint import footprint
from analyzer.trace.modes import unrecorded
from analyzer.trace.plans import NoPlan, Output, Plan, make_plan, plans, remember
from analyzer.trace.recorder import Recorder
from analyzer.trace.sandbox import is_dense, is_wrapper, own_copy, storages_of, view_of
from analyzer.trace.signals import NeedsValues
from analyzer.trace.standin import CPU, META, Layout, StandIn, Storage, become, layout_of, stand_in
from analyzer.trace.values import Operand, Step, TooLarge, compute, defer, flat_tensors, swap
from handles.registry import HandleSet

_new = tuple.__new__
_ABOUT_VALUES = re.compile(r"meta (tensor|device)|data[- ]dependent|fake tensor|not allocated|could not run", re.I)
_VALUE_TAGS = frozenset({"data_dependent_output", "dynamic_output_shape"})
_TESTS = ("aten::is_nonzero", "aten::equal", "aten::allclose")
_KEYED_AS_IS = frozenset(
    {int, type(None), type(...), str, torch.dtype, torch.device, torch.layout, torch.memory_format}
)


class Unkeyable(Exception):
    """An argument is a sparse, nested or quantized tensor, or a packed weight."""


class _Activation(Storage):
    """A storage made during the run, which reports its own end."""

    __slots__ = ("end", "events")
    end: Event
    events: list[Event]

    def __del__(self) -> None:
        self.events.append(self.end)


class Simulator(Recorder):
    def __init__(self, handles: HandleSet, *, autograd: bool = False, assume_ones: bool = False) -> None:
        super().__init__(handles, autograd=autograd)
        self.assume_ones = assume_ones  # the values of integer inputs on meta
        self.has_meta = False  # so a real run is impossible
        self.meta_integers = False
        self.subclass: type | None = None  # a tensor class whose behaviour a stand-in does not have
        self.drew = False
        self.asked: NeedsValues | None = None  # a request for data that could be met
        self.doubt: Exception | None = None  # an error of a meta kernel, which the real one may not have raised
        self.reads = 0  # of values
        self.applied: list | None = None  # while set, gets (plan, operands, result) of each operator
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
            return self.weight(tensor)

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
        cls, layout = type(tensor), layout_of(tensor)
        parameter = cls is nn.Parameter or (cls is not Tensor and isinstance(tensor, nn.Parameter))
        if cls is not Tensor and cls is not nn.Parameter and is_wrapper(tensor):  # such as a quantized weight
            inner = storages_of(tensor)
            self.has_meta = self.has_meta or not inner or any(part.device == META for part in inner)
            storage = Storage(sum(part.nbytes() for part in inner) or layout.nbytes)
        else:
            real = tensor.untyped_storage()
            new = Storage(real.nbytes())
            storage = self._storages.setdefault(real._cdata, new)
            if tensor.is_meta:
                self._take_meta(new, layout, given)
            elif not parameter and not tensor.is_conj() and not tensor.is_neg():
                new.value = Step([real], given and layout.dtype.is_floating_point), 0
            if cls is not Tensor and not parameter:
                self.subclass = cls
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

    def allocate(self, nbytes: int) -> Storage:
        storage = object.__new__(_Activation)
        storage.nbytes, storage.value, call = nbytes, None, self.scopes.current
        storage.events, storage.end = self.events, (-nbytes, call, self.phase)
        self.events.append((nbytes, call, self.phase))
        return storage

    def key(self, values: Any, tensors: list[StandIn]) -> tuple:
        key: list[Any] = []
        for value in values:
            cls = type(value)
            if cls is StandIn:
                tensors.append(value)
                key.append(value._standin_layout)
            elif cls in _KEYED_AS_IS:
                key.append(value)
            elif cls is list or cls is tuple or cls is torch.Size:
                key.append((cls, self.key(value, tensors)))
            elif cls is float or cls is bool or cls is complex:  # 1, 1.0 and True are equal, but promote differently
                key.append((cls, value))
            elif cls is slice:
                key.append((cls, self.key((value.start, value.stop, value.step), tensors)))
            elif cls is torch.Generator:
                key.append(cls)
            else:
                raise Unkeyable
        return tuple(key)

    def attend(self, func: Any, args: tuple, kwargs: dict[str, Any], fused: bool) -> Any:
        return self.run(func, args, kwargs, fused)

    def run(self, func: Any, args: tuple, kwargs: dict[str, Any], fused: bool = False) -> Any:
        tensors: list[StandIn] = []
        try:
            key = (id(func), fused, torch.get_default_dtype(), self.key(args, tensors))
            if kwargs:
                key += (tuple(kwargs), self.key(kwargs.values(), tensors))  # type: ignore[assignment]
        except Unkeyable:
            return self._run_foreign(func, args, kwargs, fused)
        plan = plans.get(key)
        if plan is None:
            operator = operator_of(func)
            try:
                with unrecorded():
                    plan, _ = make_plan(operator, args, kwargs, fused=fused)
            except Exception as error:
                return self._run_on_values(operator, args, kwargs, tensors, error)
            remember(plans, key, plan)
        return self.apply(plan, func, args, kwargs, tensors)

    def apply(self, plan: Plan, func: Any, args: tuple, kwargs: dict[str, Any], tensors: list[StandIn]) -> Any:
        call = self.scopes.current
        self.nodes.append(_new(Node, (plan.op, call, self.phase, self.category)))
        single = plan.single
        made: Any
        if single is not None:
            layout = single[0]
            made = stand_in(layout, self.allocate(layout.nbytes)) if single[1] < 0 else self._output(single, tensors)
            result = made
        else:
            made = [self._output(output, tensors) for output in plan.outputs]
            returned = iter(made)
            result = swap(plan.result, Output, lambda _: next(returned))
        if self.applied is not None:
            self.applied.append((plan, tensors, result))
        if plan.scratch:
            self.allocate(plan.scratch)
        if plan.fresh or plan.written:
            known = plan.reads is not None
            for tensor in tensors[: plan.reads]:
                if tensor._standin_storage.value is None:
                    known = False
                    break
            if known:
                self._defer(plan, defer(func, args, kwargs, plan.reads), flat_tensors(made), tensors)  # type: ignore[arg-type]
            else:
                for index in plan.written:
                    tensors[index]._standin_storage.value = None
        return result

    def _output(self, output: Output, tensors: list[StandIn]) -> StandIn:
        layout, source, itself = output
        if source < 0:
            return stand_in(layout, self.allocate(layout.nbytes))
        tensor = tensors[source]
        if not itself:
            if self.autograd and torch.is_inference_mode_enabled() and not tensor.is_inference():
                with torch.inference_mode(False):  # a view must be as normal a tensor as its base
                    return stand_in(layout, tensor._standin_storage)
            return stand_in(layout, tensor._standin_storage)
        if layout is not tensor._standin_layout:
            grown = layout.nbytes > tensor._standin_layout.nbytes
            become(tensor, layout, self.allocate(layout.nbytes) if grown else tensor._standin_storage)
        return tensor

    def _defer(self, plan: Plan, step: Step, made: list[Any], tensors: list[StandIn]) -> None:
        step.fresh, step.written, step.random = plan.fresh, plan.written, plan.random
        step.varies = step.varies or plan.random
        targets = [made[position] for position, _ in plan.fresh] + [tensors[index] for index in plan.written]
        for index, tensor in enumerate(targets):
            tensor._standin_storage.value = step, index

    def value(self, tensor: StandIn, what: str, *, raw: bool = False, branch: bool = False) -> Tensor:
        """The real tensor, which must not be written; or the signal to start again with real arithmetic."""
        value = tensor._standin_storage.value
        self.escapes += raw
        self.reads += 1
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
        real = self.value(tensor, f"{method.strip('_')}()", raw=raw, branch=branch)
        with unrecorded():
            return getattr(real, method)()

    def _run_on_values(
        self, operator: Operator, args: tuple, kwargs: dict[str, Any], tensors: list[StandIn], error: Exception
    ) -> Any:
        """No plan could be made from layouts: the result depends on values, or the call is wrong."""
        branch = operator.name in _TESTS or (
            operator.name in ("aten::item", "aten::_local_scalar_dense") and tensors[0].dtype == torch.bool
        )
        wants_values = (
            isinstance(error, (NoPlan, NotImplementedError))
            or bool(_ABOUT_VALUES.search(str(error)))
            or (not _VALUE_TAGS.isdisjoint(operator.tags) and operator.name != "aten::index")
        )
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
            raise self.stop(NeedsValues(operator.name, branch=branch))
        self.doubt = error
        raise error

    def _run_foreign(self, func: Any, args: tuple, kwargs: dict[str, Any], fused: bool) -> Any:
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
        exotic = packed or len(stand_ins) < len(tensors)
        if not known and not _VALUE_TAGS.isdisjoint(operator.tags) and operator.name != "aten::index":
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
            result = operator.func(*real_args, **real_kwargs)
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

    def gives_up(self, error: BaseException) -> bool:
        if isinstance(error, NeedsValues) and not error.raw:
            return False
        self.signal = None if self.signal is error else self.signal
        self.doubt = None
        return True


def _zeros(layout: Layout) -> torch.UntypedStorage:
    return torch.zeros(layout.nbytes, dtype=torch.uint8, device=layout.device).untyped_storage()
