"""Which operators read which parameters, for ``active_params``."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from analyzer.analysis.experts import Use
from analyzer.trace.operators import Operator
from analyzer.trace.recording import Recording
from analyzer.trace.standins.tensor import StandIn
from analyzer.trace.tensors import ATOMS, spec_of, storages_of, tensors_in
from analyzer.trace.torch_internals.modes import no_function_modes

_PLAIN_READS = frozenset(
    f"aten::{name}" for name in "linear addmm mm conv2d batch_norm layer_norm".split()
)  # the commonest
_SELECTIONS = frozenset({"aten::index", "aten::index_select"})
_COPIES = frozenset({"aten::_to_copy", "aten::clone"})
_LAYOUT_DONORS = frozenset({"aten::to", "aten::type_as", "aten::expand_as", "aten::view_as", "aten::reshape_as"})


def storage_of(tensor: Any) -> Any:
    """What identifies a tensor's memory, and is shared by its views. None if it has none."""
    if type(tensor) is StandIn:
        return tensor.standin_storage
    with no_function_modes():
        return next(iter(storages_of(tensor)), None)


class WeightUses:
    """A weight is known by the id of its storage. Its other forms, such as a cast or a selection, are followed."""

    def __init__(self, recording: Recording, twin_of: Callable[[Tensor], Tensor]) -> None:
        self._nodes, self._uses, self._read_aside = recording.nodes, recording.weight_uses, recording.weights_read_aside
        self._twin_of = twin_of
        # By a storage's id: the weight, how many it was selected from or 0, and for a form of a weight its storage.
        self._forms: dict[int, tuple[int, int, weakref.ref | None]] = {key: (key, 0, None) for key in recording.weights}

    def is_weight(self, tensor: Tensor) -> bool:
        storage = storage_of(tensor)
        form = self._forms.get(id(storage))
        return form is not None and (form[2] is None or form[2]() is storage)

    def stands_for(self, gathered: Tensor, shard: Tensor) -> None:
        """An operator that reads the one uses the weight that the other is part of."""
        self._forms[id(storage_of(gathered))] = id(storage_of(shard)), 0, None

    def note_read(self, given: Any) -> None:
        for tensor in filter(self.is_weight, map(self._twin_of, tensors_in(given))):
            self._read_aside.add(self._forms[id(storage_of(tensor))][0])

    def see(self, operator: Operator, args: Any, result: Any) -> None:
        """For each operator, once it has been recorded."""
        forms = self._forms
        for arg in args:
            cls = type(arg)
            if cls is StandIn:
                form = forms.get(id(arg.standin_storage))
                if form is None:
                    continue
                if form[2] is None and operator.name in _PLAIN_READS:  # the commonest case, kept short
                    use = form[0], arg.standin_layout.spec, 0, len(self._nodes) - 1, self._nodes[-1]
                    self._uses.append(tuple.__new__(Use, use))
                else:
                    self._see_weight(operator, arg, arg.standin_storage, result)
            elif cls is list:
                if arg and type(arg[0]) is not int:
                    self.see(operator, arg, result)
            elif cls not in ATOMS and isinstance(arg, Tensor):
                storage = storage_of(self._twin_of(arg))
                if id(storage) in forms:
                    self._see_weight(operator, arg, storage, result)

    def _see_weight(self, operator: Operator, operand: Tensor, storage: Any, result: Any) -> None:
        weight, among, alive = self._forms[id(storage)]
        if alive is not None and alive() is not storage:
            return
        name, node, spec = operator.name, self._nodes[-1], spec_of(operand)
        if operator.is_view or name in _LAYOUT_DONORS:
            if not isinstance(result, Tensor) or storage_of(result) is storage or node.op.inputs[0] != spec:
                return
            is_form = True
        elif name.endswith("_like") or name.startswith("aten::new_"):
            return
        elif name in _SELECTIONS:
            is_form = len(spec.shape) > 2 and _selects_first_dimension(node.op.args)
            among = among or (spec.shape[0] if is_form else 0)
        else:  # such as scaling a stack of quantized experts
            is_stack = len(spec.shape) > 2 and spec.shape[0] > 1 and "pointwise" in operator.tags
            is_stack = is_stack and spec.nbytes <= storage.nbytes()  # and not a weight that is broadcast over a batch
            is_form = name in _COPIES or "dequant" in name or (is_stack and node.op.outputs[0].shape == spec.shape)
        if is_form and isinstance(result, Tensor) and (made := storage_of(result)) is not storage:
            known = self._forms.get(id(made))
            if made is not None and (known is None or (known[2] is not None and known[2]() is not made)):
                self._forms[id(made)] = weight, among, weakref.ref(made)
        self._uses.append(tuple.__new__(Use, (weight, spec, among, len(self._nodes) - 1, node)))


def _selects_first_dimension(args: Any) -> bool:
    return args["dim"] == 0 if "dim" in args else len(args["indices"]) == 1
