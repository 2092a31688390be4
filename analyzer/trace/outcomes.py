"""How a pass is to be run, and how it ended. ``retry.py`` turns the second into the first."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from analyzer.graph import Module
from analyzer.notes import Note
from analyzer.trace.devices.assumed import AssumedGpu
from analyzer.trace.tensors import show_specs
from analyzer.trace.torch_internals.clues import TORCHSCRIPT_CAUSE, source_line
from handles import TensorSpec

_SUMMARY_WIDTH = 400


@dataclass
class Settings:
    """Each obstacle that can be overcome changes one of these."""

    real: bool = False  # real arithmetic, and not stand-ins
    private_weights: bool = False  # a real run has its own copy of the parameters
    autograd: bool = False
    assume_ones: bool = False  # the values of integer inputs on meta
    placeholder: int = 0  # -1 or 1 in a pass that only tries a very low or high one
    traced_sizes: bool = False  # the jit tracer gives sizes as tensors, and not as ints
    compiled_function: tuple[int, str] | None = None  # a module, and an autograd.Function in it that reads memory
    device: str | None = None  # that the stand-ins are put on; by default each is where its original is
    gpu: AssumedGpu = field(default_factory=AssumedGpu)
    keeps_cpu_tensors: bool = False  # only meta tensors are put on the GPU, since the user has placed the others
    fuses: bool = True  # on CUDA, autograd sees CUDA's kernels, and not the CPU's
    weight_values: bool = False  # stand-ins have the values of the weights too: the real run for a pretended GPU
    totals_only: bool = False  # nothing is wanted but the memory as a whole
    guessed_from: str | None = None  # the error that was taken for a request for CUDA
    first_failure: Failed | None = None  # on a pretended GPU; a real run on the CPU may fail just for lack of one
    notes: list[Note] = field(default_factory=list)  # what the report must say of these settings


class Obstacle(BaseException):
    """Why a pass gave no result. It is no Exception, so that the model's own ``except Exception`` lets it through.

    A bare ``except`` or the TorchScript interpreter can still swallow it, so whoever raises one also keeps it.
    """


class NeedsValues(Obstacle):
    """The model asked a stand-in for its contents."""

    def __init__(self, what: str, *, raw_memory: bool = False, yes_or_no: bool = False) -> None:
        self.what, self.raw_memory, self.yes_or_no = what, raw_memory, yes_or_no
        self.line, self.module = source_line(), 0

    @property
    def short_line(self) -> str:
        """Notes are saved and shared, so they name the file without its folder."""
        return os.path.basename(self.line)

    @property
    def summary(self) -> str:
        return f"{self.what} at {self.short_line}"


class NeedsAutograd(Obstacle):
    """The forward pass takes gradients itself."""


@dataclass
class NeedsCuda(Obstacle):
    """The model asks for a GPU ``where``, or else a tensor is on one."""

    where: str = ""
    module: int = 0


class WritesWeights(Obstacle):
    """A real run is about to write to a parameter that it shares with the user's model."""


class NeedsTracedSizes(Obstacle):
    """A jit trace failed with ints for sizes. The model's branches for the tracer may count on tensors."""


@dataclass
class Failed(Obstacle):
    """The model, or the loss, raised an error."""

    error: Exception
    stage: str  # "forward", "loss=" or "backward"
    module: int
    inputs: Sequence[TensorSpec]
    operator_error: str  # the last that an operator raised, whose text TorchScript drops

    def explain(self, modules: Sequence[Module]) -> str:
        given = f"inputs {show_specs(self.inputs)}" if self.inputs else "no input tensors"
        return f"{modules[self.module].place} on {given}: {summary(self.error, self.operator_error)}"


@dataclass
class Outcome:
    """One pass. Its ``result`` is whole if there is no ``obstacle``."""

    result: Any
    modules: Sequence[Module]
    obstacle: Obstacle | None = None
    can_run_for_real: bool = False  # it ran on stand-ins, and no tensor is on meta
    is_sharded: bool = False  # so its weights have no values, as if they were on meta
    can_assume_ones: bool = False  # an integer input is on meta
    placeholder_request: NeedsValues | None = None  # the first read that got a placeholder
    operators_after_placeholder: int = 0
    may_differ: bool = False  # the model may have told stand-ins from its own tensors
    disturbed_by_import: bool = False
    real_gpu: AssumedGpu | None = None  # the one that a tensor of the user's is on
    has_weights_on_gpu: bool = False


def summary(error: BaseException, operator_error: str = "") -> str:
    """An error on one line. Some of torch's go on to print a whole graph or tensor; the cause keeps all that."""
    kind, text = type(error).__name__, str(error)
    if scripted := TORCHSCRIPT_CAUSE.search(text):
        if scripted["text"]:
            kind, text = scripted["kind"], scripted["text"]
        elif operator_error:
            return operator_error
    return f"{kind}: {textwrap.shorten(text, _SUMMARY_WIDTH, placeholder=' ...')}"
