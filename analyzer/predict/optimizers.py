"""What each optimizer allocates and frees in its step on CUDA, in order, from the shapes and dtypes of the parameters.

The optimizers have their default arguments and one group of parameters. The scratch space inside a reduction's kernel,
which depends on the number of multiprocessors, is left out.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from analyzer.errors import AnalysisError, unknown_name
from handles import TensorSpec

_FLOAT32 = 4
# bitsandbytes quantizes in blocks that have a float32 scale each, and leaves small parameters in float32.
_QUANTIZED_BLOCK = 256
_SMALLEST_QUANTIZED = 4096
_CODE_TABLE = 256 * _FLOAT32  # the value that each 8-bit code stands for


class Change(NamedTuple):
    """A tensor begins (``nbytes`` > 0) or ends (< 0). Those numbered below ``len(parameters)`` are their gradients."""

    tensor: int
    nbytes: int
    holder: str  # one of records.HOLDERS


class Step:
    """The changes of one call of ``optimizer.step()``. Only the first call makes the state."""

    def __init__(self, parameters: int, *, first: bool) -> None:
        self.changes: list[Change] = []
        self.first_product: int | None = None  # how many changes come before the first call of cuBLAS
        self._first, self._parameters = first, parameters

    def keep(self, *sizes: int) -> None:
        for nbytes in sizes if self._first else ():
            self.take(nbytes, "optimizer state")

    def take(self, nbytes: int, holder: str = "temporaries") -> Change:
        self.changes.append(Change(self._parameters + len(self.changes), nbytes, holder))
        return self.changes[-1]

    def take_product(self, nbytes: int) -> Change:
        product = self.take(nbytes)
        self.first_product = self.first_product or len(self.changes)
        return product

    def free(self, *taken: Change | None) -> None:
        self.changes += [Change(change.tensor, -change.nbytes, change.holder) for change in taken if change]


def _sgd(step: Step, parameters: Sequence[TensorSpec]) -> None:
    """Plain SGD updates in place, and keeps nothing."""


def _sgd_momentum(step: Step, parameters: Sequence[TensorSpec]) -> None:
    for group in _by_dtype(parameters):
        step.keep(*(spec.nbytes for spec in group))


def _adam(step: Step, parameters: Sequence[TensorSpec]) -> None:
    """The foreach form takes the roots of all second moments of a dtype at once. Its counters are on the host."""
    for spec in parameters:
        step.keep(spec.nbytes, spec.nbytes)
    roots: list[Change] = []
    for group in _by_dtype(parameters):
        earlier, roots = roots, [step.take(spec.nbytes) for spec in group]
        step.free(*earlier)
    step.free(*roots)


def _fused_adam(step: Step, parameters: Sequence[TensorSpec]) -> None:
    _refuse("fused Adam", (spec for spec in parameters if spec.dtype.startswith("complex")))
    for spec in parameters:
        step.keep(_FLOAT32, spec.nbytes, spec.nbytes)  # the counter of steps, and the two moments


def _8bit_adam(step: Step, parameters: Sequence[TensorSpec]) -> None:
    _refuse("8-bit Adam", (spec for spec in parameters if spec.dtype not in ("float32", "float16", "bfloat16")))
    tables: tuple[int, ...] = (_CODE_TABLE, _CODE_TABLE)  # all parameters share them
    for spec in parameters:
        if spec.numel < _SMALLEST_QUANTIZED:
            step.keep(spec.numel * _FLOAT32, spec.numel * _FLOAT32)
        else:
            scales = -(-spec.numel // _QUANTIZED_BLOCK) * _FLOAT32
            step.keep(*tables, spec.numel, spec.numel, scales, scales)
            tables = ()


def _adafactor(step: Step, parameters: Sequence[TensorSpec]) -> None:
    """torch updates one parameter at a time. Each temporary lives until the next parameter's takes its variable."""
    _refuse("Adafactor", (spec for spec in parameters if spec.dtype.startswith("complex")))
    for spec in parameters:
        step.keep(*((_reduced(spec, -1), _reduced(spec, -2)) if len(spec.shape) > 1 else (spec.nbytes,)))
    variables: dict[str, Change] = {}

    def assign(name: str, value: Change) -> None:
        step.free(variables.get(name))
        variables[name] = value

    for spec in parameters:
        scalar = TensorSpec((), spec.dtype).nbytes
        step.free(step.take(scalar))  # the parameter's norm
        if len(spec.shape) > 1:
            assign("row means", step.take(_reduced(spec, -1)))
            assign("column means", step.take(_reduced(spec, -2)))
            update = step.take_product(spec.nbytes)
            step.free(step.take(math.prod(spec.shape[:-2]) * scalar))  # the mean over the rows
        else:
            assign("squares", step.take(spec.nbytes))
            update = step.take(spec.nbytes)
        assign("update", update)
        step.free(step.take(scalar))  # the update's norm
    step.free(*variables.values())


class _Optimizer(NamedTuple):
    run: Callable[[Step, Sequence[TensorSpec]], None]
    plain: str | None  # the one in analysis.memory.OPTIMIZER_STATES that keeps the same moments
    spellings: tuple[str, ...] = ()  # other names, as transformers and the libraries themselves write them


_OPTIMIZERS = {
    "sgd": _Optimizer(_sgd, "sgd"),
    "sgd-momentum": _Optimizer(_sgd_momentum, "sgd-momentum", ("momentum-sgd", "sgdm")),
    "adam": _Optimizer(_adam, "adam", ("adam-torch", "adam-foreach")),
    "adamw": _Optimizer(_adam, "adamw", ("adamw-torch", "adamw-foreach")),
    "adam-fused": _Optimizer(_fused_adam, "adam", ("fused-adam", "adam-torch-fused")),
    "adamw-fused": _Optimizer(_fused_adam, "adamw", ("fused-adamw", "adamw-torch-fused")),
    "adam-8bit": _Optimizer(_8bit_adam, None, ("8bit-adam", "adam-bnb-8bit")),
    "adamw-8bit": _Optimizer(_8bit_adam, None, ("8bit-adamw", "adamw-bnb-8bit")),
    "adafactor": _Optimizer(_adafactor, None),
}
OPTIMIZERS = tuple(_OPTIMIZERS)


def optimizer_name(given: str) -> str:
    """The one of ``OPTIMIZERS`` that is meant, whatever the letter case and the separators."""
    for name, optimizer in _OPTIMIZERS.items():
        if _squeezed(given) in map(_squeezed, (name, *optimizer.spellings)):
            return name
    raise unknown_name("optimizer", given, OPTIMIZERS)


def plain_name(name: str | None) -> str | None:
    """The optimizer that ``analyze`` knows and that keeps the same moments, if there is one."""
    return None if name is None else _OPTIMIZERS[name].plain


def master_copies(parameters: Sequence[TensorSpec]) -> dict[int, TensorSpec]:
    """The float32 copies of the parameters that are narrower than that, by position."""
    copies = ((index, replace(spec, dtype="float32")) for index, spec in enumerate(parameters))
    return {index: copy for index, copy in copies if copy.nbytes > parameters[index].nbytes}


def step_of(name: str, parameters: Sequence[TensorSpec], *, first: bool, master_weights: bool = False) -> Step:
    """One step. Master weights are there before it; each gets its parameter's gradient in float32, for the step."""
    step = Step(len(parameters), first=first)
    masters = master_copies(parameters) if master_weights else {}
    widened = []
    for index, master in masters.items():
        widened.append(step.take(master.nbytes, "gradients"))
        step.free(Change(index, parameters[index].nbytes, "gradients"))
    _OPTIMIZERS[name].run(step, [masters.get(index, spec) for index, spec in enumerate(parameters)])
    step.free(*widened)
    return step


def state_bytes(name: str, parameters: Sequence[TensorSpec], *, master_weights: bool = False) -> int:
    """All that the optimizer keeps on the GPU between steps, master weights included."""
    masters = master_copies(parameters).values() if master_weights else ()
    changes = step_of(name, parameters, first=True, master_weights=master_weights).changes
    return sum(spec.nbytes for spec in masters) + sum(c.nbytes for c in changes if c.holder == "optimizer state")


def _by_dtype(parameters: Sequence[TensorSpec]) -> list[list[TensorSpec]]:
    """The groups of a foreach optimizer. torch keeps them in a hash map, which gives the newest first."""
    groups: dict[str, list[TensorSpec]] = {}
    for spec in parameters:
        groups.setdefault(spec.dtype, []).append(spec)
    return list(reversed(groups.values()))


def _reduced(spec: TensorSpec, dimension: int) -> int:
    shape = list(spec.shape)
    shape[dimension] = 1
    return TensorSpec(tuple(shape), spec.dtype).nbytes


def _refuse(optimizer: str, parameters: Iterable[TensorSpec]) -> None:
    if spec := next(iter(parameters), None):
        raise AnalysisError(
            f"{optimizer} cannot train a {spec.dtype} parameter, and the model has one of shape {list(spec.shape)}; "
            "choose another optimizer, such as 'adamw'"
        )


def _squeezed(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())
