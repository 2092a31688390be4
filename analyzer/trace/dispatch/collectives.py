"""Record an operator that would talk to other processes, and give its result without running it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from analyzer.errors import AnalysisError
from analyzer.notes import NoteKind
from analyzer.trace.operators import Operator, operator_of, plain
from analyzer.trace.placements import own_kernel
from analyzer.trace.recording import Recording
from analyzer.trace.standins.tensor import StandIn, stand_in
from analyzer.trace.tensors import META, specs_of, swap, tensors_in
from analyzer.trace.torch_internals import clues
from analyzer.trace.torch_internals.modes import unrecorded
from analyzer.trace.torch_internals.process_groups import WAITS, finished_work, size_of_group, with_meta_kernel
from handles import Op
from handles.collectives import collective_of

# Under FSDP, generate sums a flag at each step to learn whether any rank goes on. All are taken to end with this one.
_ASKS_WHO_IS_DONE = "transformers.generation.utils"


class Collectives:
    """What other ranks would send has no value on stand-ins. In a real run it is taken to be this rank's own."""

    def __init__(self, recording: Recording, executor: Any) -> None:
        self._recording, self._executor = recording, executor
        self._ops: dict[tuple, Op] = {}  # equal calls share one, so that it is priced once

    def run(self, operator: Operator, args: tuple, kwargs: dict[str, Any]) -> Any:
        args, kwargs = swap((args, kwargs), Tensor, self._executor.adopt)
        if operator.name in WAITS:
            return self._alias(args[0])
        named = operator.bind(args, kwargs)
        group_size = size_of_group(named)
        if operator.name.startswith("c10d::"):  # these write their first argument, though no schema says so
            received = tensors_in(args[0])
            returned = [args[0] if "Tensor" in str(kind.type) else finished_work() for kind in operator.schema.returns]
            result = tuple(returned) if len(returned) > 1 else next(iter(returned), None)
        elif operator.written:
            received = tensors_in(result := named[operator.written[0]])
        else:
            received = tensors_in(result := self._new_result(operator, args, kwargs))
        given = {name: value for name, value in named.items() if not isinstance(value, torch.ScriptObject)}
        op = self._described(operator, {**given, "group_size": group_size}, received)
        if (collective := collective_of(op)) is not None:
            sent = [tensor for tensor in tensors_in(given) if all(tensor is not other for other in received)]
            is_known = group_size == 1 or collective.kind == "broadcast" or clues.models_module() == _ASKS_WHO_IS_DONE
            self._receive(received, sent, is_known=is_known)
        recording = self._recording
        recording.communicates |= group_size > 1
        recording.add(op, 0, own_kernel(op, given, received, recording.storages) if recording.detail else ())
        return result

    def _described(self, operator: Operator, named: dict[str, Any], received: list[Tensor]) -> Op:
        arguments = {name: plain(value) for name, value in named.items()}
        op = Op(operator.name, specs_of(named), specs_of(received), arguments, tags=operator.tags)
        return self._ops.setdefault((op.name, *arguments.values()), op)

    def _alias(self, tensor: Tensor) -> Tensor:
        if type(tensor) is StandIn:
            return stand_in(tensor.standin_layout, tensor.standin_storage)
        with unrecorded():
            return tensor.detach()

    def _new_result(self, operator: Operator, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Without a meta kernel, torch would run the real one on meta tensors."""
        func, executor = with_meta_kernel(operator.func), self._executor
        if not operator_of(func).has_kernel("Meta"):
            raise AnalysisError(f"{operator.name} talks to other ranks, and its result cannot be told without that")
        with unrecorded():
            shapes = func(*swap(args, Tensor, _on_meta), **swap(kwargs, Tensor, _on_meta))
            if not executor.is_real:
                return swap(shapes, Tensor, executor.take_in)
            result = swap(shapes, Tensor, lambda tensor: torch.empty_like(tensor, device=tensors_in(args)[0].device))
            self._recording.storages.begin_unless_known([x.untyped_storage() for x in tensors_in(result)], [])
            return result

    def _receive(self, received: list[Any], sent: list[Any], *, is_known: bool) -> None:
        """With nothing ``sent`` besides, the operator works in place. Its result ``is_known`` if no other rank adds."""
        if not self._executor.is_real:
            for tensor in received if sent or not is_known else ():
                if type(tensor) is StandIn:
                    tensor.standin_storage.value = None
            return
        if not is_known:
            self._recording.note(NoteKind.OWN_VALUES_RECEIVED)
        with unrecorded(), torch.no_grad():
            for position, tensor in enumerate(received) if sent else ():
                own = sent[position % len(sent)].flatten()
                tensor.copy_(own.repeat(-(-tensor.numel() // max(len(own), 1)))[: tensor.numel()].view(tensor.shape))


def _on_meta(tensor: Tensor) -> Tensor:
    return tensor.standin_layout.on_meta() if type(tensor) is StandIn else torch.empty_like(tensor, device=META)
