"""What each kind of MODEL has to provide."""

from __future__ import annotations

import contextlib
import importlib
import inspect
from collections.abc import Hashable, Iterator, Mapping
from enum import Enum
from types import ModuleType
from typing import Any, NamedTuple

from analyzer.cli.models.tensors import Arguments, Maker, resized
from analyzer.cli.options import OptionRefused, Request
from analyzer.cli.terminal import tell
from analyzer.errors import AnalysisError
from analyzer.progress import report_progress
from analyzer.trace import Job

DEFAULT_SEQ = 128
GIVEN_VALUES = (
    "The count is for these very weights and inputs; unless they are trained weights and real data, a real run may "
    "cost more or less."
)


class Built(NamedTuple):
    model: Any
    examples: Arguments | None = None  # inputs that came with the model
    dtype: str | None = None  # of floating inputs, where the first weight may have another
    # The quantization_config of each submodule that has one, by its name; "" is the whole model.
    quantization: Mapping[str, Any] = {}
    function: Any = None  # a pipeline or another callable to run in place of ``model``, which then holds its modules


class Fit(Enum):
    """How a model comes to take the size of image that was asked for, with the note that says so."""

    AS_IT_IS = ""
    REBUILT = "takes one size of image, so it is built for the size asked, which can change its parameters"
    INTERPOLATED = "is asked to interpolate its positions, since it cannot be built for this size of image"


class Source:
    """One MODEL. It may be built more than once: without weights, and then with them."""

    takes: tuple[str, ...] = ()  # those of --arg, --revision and WORKLOAD_SIZES that apply
    stored = False  # its weights are read from a file
    users_code = False  # so it is not called more often than need be
    needs_values = False
    values_note = "The weights are random and the input is made up; a trained model on real data may cost more or less."
    cuda_reason = ""  # what the model has done that shows it is meant for a GPU
    depends_on_gpu = False  # its code has asked which GPU there is
    advice = ""  # added to the error of a forward pass that fails

    def __init__(self, name: str) -> None:
        self.name = name
        self.fit = Fit.AS_IT_IS
        self.notes: list[str] = []  # those that hold for the analysis under way
        self._told: set[str] = set()
        self._muted = False

    def build(self, request: Request) -> Built:
        raise NotImplementedError

    def fits(self, request: Request) -> tuple[Fit, ...]:
        """The ways that may work, best first. The loader sets ``fit`` to one of them."""
        return (Fit.AS_IT_IS,)

    def confined(self) -> contextlib.AbstractContextManager[None]:
        """What the model is built and run inside."""
        return contextlib.nullcontext()

    def variant(self, request: Request) -> Hashable:
        """The sizes that ``build`` depends on."""
        return None

    def inputs(self, built: Built, request: Request, maker: Maker) -> Arguments:
        self.refuse(request, "past", why="only models of transformers have a cache that the command can fill")
        if request.input:
            return maker.arguments(resized(request.input, request))
        if built.examples is not None:
            return maker.adapt(built.examples, request)
        return self.default_inputs(built.model, request, maker)

    def default_inputs(self, model: Any, request: Request, maker: Maker) -> Arguments:
        raise AnalysisError(f"cannot tell what input {self.name} takes; pass it, such as --input 1x3x224x224")

    def cast(self, model: Any, dtype: Any) -> None:
        """Cast a model that was just built. ``Module.to`` would turn complex buffers, such as rotary tables, real."""
        for tensor in (*model.parameters(), *model.buffers()):
            if tensor.is_floating_point():
                tensor.data = tensor.data.to(dtype)

    def title(self, model: Any) -> str:
        return self.name

    def describe(self, arguments: Arguments) -> str:
        return str(arguments)

    def note(self, fact: str) -> None:
        """Say something about the model: in its report, and at once on the terminal unless it was said before."""
        if fact not in self.notes:
            self.notes.append(fact)
        if fact not in self._told and not self._muted:
            self._told.add(fact)
            tell(f"note: {self.name} {fact}")

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        """For a trial, whose notes may not hold for the analysis that follows."""
        before, self._muted = self._muted, True
        try:
            yield
        finally:
            self._muted = before

    def refuse(self, request: Request, *options: str, why: str) -> None:
        for option in options:
            if option in request.given():
                raise OptionRefused(option, self.name, why)


def modules_of(model: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """The model itself, or for another callable a module that holds those which it reaches."""
    return Job(model, args, kwargs).model


def require(package: str, extra: str, purpose: str) -> ModuleType:
    report_progress(f"importing {package}")
    try:
        return importlib.import_module(package)
    except ImportError as error:
        if error.name != package:
            raise AnalysisError(f"{package} is installed but cannot be imported ({error}); reinstall it") from error
        raise AnalysisError(f"{purpose} needs the '{extra}' extra: pip install {package}") from None


def parameters_of(function: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):  # compiled code has no signature, and may take anything
        return inspect.signature(lambda *args, **kwargs: None).parameters


def pair(size: Any) -> tuple[int, ...]:
    """A size of image as configs and builders give it: one side, or both."""
    return tuple(size) if isinstance(size, (list, tuple)) else (size, size)


def image_size(request: Request) -> tuple[int, int] | None:
    """The height and width that were asked for, by either option."""
    images = [spec.shape for spec in request.input if len(spec.shape) >= 4]
    return request.resolution or ((images[0][-2], images[0][-1]) if images else None)
