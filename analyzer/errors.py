"""The one public error class with its kinds, the one warning class, and help with misspelt names."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class AnalysisError(RuntimeError):
    """A model could not be analysed, or a result could not be read. The message says why and what to do.

    >>> import torch
    >>> from analyzer import analyze
    >>> try:
    ...     analyze(torch.nn.Sequential(torch.nn.Linear(7, 5)), torch.ones(3, 8))
    ... except AnalysisError as error:
    ...     print(str(error).split(":")[0])
    forward failed in module '0' (Linear) on inputs float32[3, 8]
    """


class ModelError(AnalysisError):
    """The model's own code failed. Its arguments are the stage that it failed in, and where."""

    @property
    def in_forward(self) -> bool:
        return self.args[0] == "forward"

    def __str__(self) -> str:
        return "{} failed in {}".format(*self.args)


class NeedsRealWeights(AnalysisError):
    """The analysis cannot be done with tensors on the meta device."""


class JitCannotTrace(AnalysisError):
    """The jit tracer cannot give a whole, right graph of this model; another tracer may."""


class UnknownNameError(AnalysisError, KeyError, ValueError):
    """A name that is not among the valid ones. It is a KeyError too, which callers of fvcore and mmengine catch."""

    def __str__(self) -> str:
        return str(self.args[0])


class AnalysisWarning(UserWarning):
    """A total is incomplete, because an operator has no handle. To make that an error:

    >>> import warnings
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", AnalysisWarning)
    """


def unknown_name(what: str, name: object, choices: Iterable[str]) -> UnknownNameError:
    """The error for a wrong ``name``, listing all the choices where they are few, and else the nearest."""
    valid = list(choices)
    if len(valid) <= 10:
        hint = f"choose from {', '.join(map(repr, valid))}"
    else:
        near = difflib.get_close_matches(str(name), valid, n=3, cutoff=0.5)
        hint = f"did you mean {' or '.join(map(repr, near))}?" if near else f"names look like {valid[1]!r}"
    return UnknownNameError(f"no {what} named {name!r}; {hint}")
