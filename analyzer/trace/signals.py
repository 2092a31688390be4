"""Reasons to stop a run and start again another way, and where in the user's code they arose."""

from __future__ import annotations

import inspect
import os
import re
import sys
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

import torch

from analyzer.errors import AnalysisError

_LIBRARY_DIRS = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)


class JitCannotTrace(AnalysisError):
    """The jit tracer cannot give a whole, right graph of this model; another tracer may."""


class Restart(BaseException):
    """Not an Exception, so that the model's own ``except Exception`` lets it through.

    A bare ``except`` or the TorchScript interpreter can still swallow it, so whoever raises one also keeps it.
    """


class NeedsValues(Restart):
    """The model asked a stand-in for its contents."""

    def __init__(self, what: str, *, raw: bool = False, branch: bool = False) -> None:
        super().__init__(what)
        self.what = what
        self.raw = raw  # the memory itself was wanted, by code that is not a torch operator
        self.branch = branch  # only a yes or no was wanted
        self.line = source_line(stack())
        self.module = 0


class NeedsAutograd(Restart):
    """The forward pass takes gradients itself."""


class WritesWeights(Restart):
    """A real run is about to write to a parameter that it shares with the user's model."""


def stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def source_line(frames: Iterable[FrameType]) -> str:
    """``file:line`` of the innermost frame that is neither torch's nor ours."""
    for frame in frames:
        if not frame.f_code.co_filename.startswith(_LIBRARY_DIRS):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
    return "an unknown line"


def enclosing_function(frames: Iterable[FrameType]) -> str | None:
    """The operator name of the innermost ``autograd.Function`` among ``frames``."""
    names = {}
    pending = torch.autograd.Function.__subclasses__()
    while pending:
        cls = pending.pop()
        pending += cls.__subclasses__()
        names[getattr(inspect.unwrap(cls.forward), "__code__", None)] = f"prim::PythonOp.{cls.__name__}"
    return next((names[frame.f_code] for frame in frames if frame.f_code in names), None)


def harmless_answer(method: str) -> Any:
    """An answer for the places where torch itself reads a value that changes no shape and no count."""
    frame = next((frame for frame in stack() if not frame.f_code.co_filename.startswith(_LIBRARY_DIRS[1])), None)
    module = frame.f_globals.get("__name__") if frame else None
    if method == "__bool__" and module == "torch.distributions.distribution":  # are the arguments valid?
        return True
    if method == "__bool__" and module == "torch.nn.modules.transformer":  # is the mask causal? Attention is dense.
        return False
    if method == "__float__" and module == "torch.nn.modules.batchnorm":  # how many batches were seen?
        return 1.0
    return None


def wants_autograd(error: BaseException | None) -> bool:
    """Whether a forward pass failed because it ran without autograd."""
    return bool(re.search(r"requires?[ _]grad|grad_fn", str(error or "")))
