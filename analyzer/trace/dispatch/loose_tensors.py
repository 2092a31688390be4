"""Which parts of a callable's *loose* tensors are read: those in its globals, closures or objects, and in no module.

A script's data set is among them, so only what an operator reads of them counts as the call's memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from analyzer.trace.dispatch.weight_uses import storage_of
from analyzer.trace.kernels import Work
from analyzer.trace.operators import Operator
from analyzer.trace.tensors import footprint, is_dense, tensors_in
from analyzer.trace.torch_internals.modes import no_function_modes


class LooseReads:
    """An executor that notes the views of these tensors which are operands."""

    def __init__(self, executor: Any, loose: Sequence[Tensor]) -> None:
        self._executor = executor
        with no_function_modes():
            self._loose = {id(tensor): storage_of(tensor) for tensor in loose if is_dense(tensor)}
        self._storages = set(map(id, self._loose.values()))
        self._read: dict[tuple[int, int, int], Tensor] = {}  # by the storage's id, the offset and the bytes

    def __getattr__(self, name: str) -> Any:
        return getattr(self._executor, name)

    def run(self, operator: Operator, args: tuple, kwargs: dict[str, Any]) -> tuple[Any, Work]:
        result, work = self._executor.run(operator, args, kwargs)
        for tensor in tensors_in((args, kwargs)):
            if not self.is_real and self.tensors.has_twin(tensor):  # a method's global leads to the user's own
                tensor = self.adopt(tensor)
            storage = storage_of(tensor)
            if id(storage) in self._storages and not (operator.is_view and _lies_in(result, storage)):
                with no_function_modes():
                    self._read[id(storage), tensor.storage_offset(), footprint([tensor])] = tensor
        return result, work

    def in_use(self, held: Sequence[Tensor]) -> list[Tensor]:
        """``held``, with the views that were read in place of the loose tensors."""
        return [*(tensor for tensor in held if id(tensor) not in self._loose), *self._read.values()]


def _lies_in(result: Any, storage: Any) -> bool:
    """Operators such as ``to`` and ``reshape`` may give a view or a copy."""
    return all(storage_of(tensor) is storage for tensor in tensors_in(result))
