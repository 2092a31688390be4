"""What can be learnt only from the text of torch's errors, or from the frames on the stack."""

from __future__ import annotations

import inspect
import itertools
import os
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

import torch

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_OVERRIDABLE_MODULES = frozenset(
    f"torch.{name}" for name in "nn.functional nn.init functional _tensor _lowrank _lobpcg _linalg_utils".split()
)
_ATTRIBUTES_FOLLOWED = 2  # as in self.config.eos_token_id
_FEW = 8  # items in a collection of special ids

# Errors, as patterns to search their text for.
WANTS_AUTOGRAD = re.compile(r"requires?[ _]grad|grad_fn")
READS_MEMORY = re.compile(r"data pointer|not allocated")
WANTS_VALUES = re.compile(r"meta (tensor|device)|data[- ]dependent|fake tensor|not allocated|could not run", re.I)
ABOUT_DEVICES = re.compile(r"meta\b|device|data pointer|not allocated", re.I)
ABOUT_SHAPES = re.compile(r"shape|size|dim|channel|height|width|expect", re.I)
BATCH_OF_ONE = re.compile(r"more than 1 value per channel")
NO_BATCH_DIMENSION = re.compile(r"expected 4D input \(got 3D|not enough values to unpack \(expected 4, got 3")
WANTS_CUDA = re.compile(r"\b(is_)?cuda\b|\bgpus?\b|nvidia|active drivers|accelerator", re.I)
# The interpreter's error is a listing of source code, and its cause comes last.
TORCHSCRIPT_CAUSE = re.compile(
    r"failed in the TorchScript interpreter.*<--- HERE.*?^(\w+\.)*(?P<kind>\w+): \s*(?P<text>.*)", re.S | re.M
)


def stack() -> Iterator[FrameType]:
    """The caller's frame, and then each one further out."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _caller() -> FrameType:
    """The innermost frame outside this package."""
    return next(frame for frame in stack() if not frame.f_code.co_filename.startswith(_OURS))


def _models_frame() -> FrameType:
    """The innermost that is neither torch's nor ours."""
    return next((frame for frame in stack() if not _is_behind_the_scenes(frame)), _caller())


def source_line(error: BaseException | None = None) -> str:
    """``file:line`` of the innermost frame that is neither torch's nor ours: now, or when ``error`` was raised."""
    now = ((frame, frame.f_lineno) for frame in stack())
    frames = reversed(list(traceback.walk_tb(error.__traceback__))) if error else now
    outside = (f"{frame.f_code.co_filename}:{line}" for frame, line in frames if not _is_behind_the_scenes(frame))
    return next(outside, "an unknown line")


def _is_behind_the_scenes(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith((_TORCH, _OURS, "<frozen"))


def calling_module() -> str:
    """The name of the Python module whose code has called this package."""
    return _caller().f_globals.get("__name__", "")


def models_module() -> str:
    """Likewise, of the innermost code that is not torch's either."""
    return _models_frame().f_globals.get("__name__", "")


def names_in_running_code() -> set[str]:
    """The attributes and globals that the model's functions mention, of those that are on the stack now."""
    frames = itertools.takewhile(lambda frame: not _is_sandbox(frame), stack())
    return {name for frame in frames if not _is_behind_the_scenes(frame) for name in frame.f_code.co_names}


def _is_sandbox(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "analyzer.trace.isolation.sandbox"


def integers_in_reach() -> set[int]:
    """Those in the constants and variables of the model's innermost function, or in attributes that it mentions."""
    frame = _models_frame()
    names, variables = frame.f_code.co_names, frame.f_locals
    found: list[Any] = [*frame.f_code.co_consts, *variables.values(), *map(frame.f_globals.get, names)]
    if type(variables) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        variables.clear()  # before Python 3.13 this is a copy that the frame keeps, and it would keep tensors alive
    for _ in range(_ATTRIBUTES_FOLLOWED):
        holders = [vars(value) for value in found if not isinstance(value, type) and hasattr(value, "__dict__")]
        found += [holder[name] for holder in holders for name in names if name in holder]
    few = [value for value in found if type(value) in (list, tuple, set, frozenset) and len(value) <= _FEW]
    return {value for value in itertools.chain(found, *few) if type(value) is int}


def is_noise_schedule(tensor: torch.Tensor) -> bool:
    """Whether it is a list of numbers that a scheduler of diffusers hands to NumPy, which hides no work of note."""
    return tensor.dim() <= 1 and models_module().startswith("diffusers.schedulers.")


def is_inside_operator() -> bool:
    """Whether the body of a custom operator is running."""
    return any(frame.f_code.co_name == "__torch_dispatch__" for frame in stack())


def is_library_code(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith((_TORCH, _OURS))


def is_checkpoint(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "torch.utils.checkpoint"


def decorated_by_autocast() -> Any:
    """The function whose ``@torch.autocast`` decorator is being entered now, if one is."""
    frames = itertools.takewhile(is_library_code, stack())
    return next((frame.f_locals["func"] for frame in frames if frame.f_code.co_name == "decorate_autocast"), None)


def is_asked_past_function_modes(beyond: int = 0) -> bool:
    """Whether the caller's caller is one of the Python functions inside which torch has the function modes off."""
    frame = sys._getframe(2 + beyond)
    module = frame.f_globals.get("__name__")
    if module == "torch.distributed.tensor._api":  # an older torch makes a DTensor in Python, past the modes
        return frame.f_code.co_name == "__new__"
    # All of DTensor but those public functions runs within an operator's dispatch.
    return str(module).startswith("torch.distributed.tensor.") or module in _OVERRIDABLE_MODULES


def is_flex_device_check(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_validate_device"


def is_alignment_check() -> bool:
    """Whether an address is read only to test its alignment, as transformers' experts do up to torch 2.10."""
    return _caller().f_code.co_name == "_can_use_grouped_mm"


def is_reentrant_checkpoint(node: Any) -> bool:
    return isinstance(node, torch.autograd.function.FunctionCtx) and hasattr(node, "run_function")


def enclosing_function(frames: Iterable[FrameType]) -> str | None:
    """The operator name of the first ``autograd.Function`` among ``frames``."""
    names = {}
    pending = torch.autograd.Function.__subclasses__()
    while pending:
        cls = pending.pop()
        pending += cls.__subclasses__()
        names[getattr(inspect.unwrap(cls.forward), "__code__", None)] = f"prim::PythonOp.{cls.__name__}"
    return next((names[frame.f_code] for frame in frames if frame.f_code in names), None)
