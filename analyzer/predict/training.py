"""The user's description of a training loop."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from analyzer.errors import AnalysisError
from analyzer.predict.optimizers import optimizer_name


@dataclass(frozen=True)
class Training:
    """How a model is trained.

    >>> training = Training("AdamW8bit", accumulate=4, checkpoint="LlamaDecoderLayer")
    >>> training.optimizer, training.checkpoint
    ('adamw-8bit', ('LlamaDecoderLayer',))

    A step is ``accumulate`` times forward, loss and backward, then ``optimizer.step()`` and ``zero_grad()``.

    Args:
        optimizer: ``"sgd"``, ``"sgd-momentum"``, ``"adam"``, ``"adamw"`` or ``"adafactor"`` for torch's, with its
            defaults; ``"adam-fused"`` or ``"adamw-fused"`` for ``fused=True``; ``"adam-8bit"`` or ``"adamw-8bit"`` for
            bitsandbytes'. ``None`` is forward and backward alone.
        loss: maps the output to a scalar. The default is the output's ``loss``, else the sum of its floating tensors.
        accumulate: the number of micro-batches in a step. The inputs are one micro-batch.
        checkpoint: the modules whose activations are computed again in the backward pass. ``True`` stands for the
            model's repeated blocks. A class or a name, or several of them, chooses others.
        master_weights: the optimizer works on a float32 copy of each trained parameter that is narrower than that.
    """

    optimizer: str | None = "adamw"
    _: KW_ONLY
    loss: Callable[[Any], Any] | None = None
    accumulate: int = 1
    checkpoint: bool | type | str | Iterable[type | str] = False  # read back as a bool or a tuple
    master_weights: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "optimizer", _optimizer(self.optimizer))
        object.__setattr__(self, "accumulate", _micro_batches(self.accumulate))
        object.__setattr__(self, "checkpoint", _checkpointed(self.checkpoint))
        if self.loss is not None and not callable(self.loss):
            raise AnalysisError(
                f"loss= must be a function from the model's output to a scalar, not a {type(self.loss).__name__}"
            )
        if not isinstance(self.master_weights, bool):
            raise AnalysisError(f"master_weights= must be True or False, not {self.master_weights!r}")
        if self.master_weights and self.optimizer is None:
            raise AnalysisError("master weights belong to an optimizer; name one, or leave out master_weights=True")


def _optimizer(given: object) -> str | None:
    if given is None:
        return None
    if not isinstance(given, str):
        what = f"the class {given.__name__}" if isinstance(given, type) else f"an object of type {type(given).__name__}"
        raise AnalysisError(f"optimizer= takes a name, such as 'adamw' or 'adamw-fused', or None; it was given {what}")
    return optimizer_name(given)


def _micro_batches(given: object) -> int:
    if isinstance(given, bool) or not isinstance(given, numbers.Integral) or int(given) < 1:
        raise AnalysisError(f"accumulate= is the number of micro-batches, a whole number of 1 or more, not {given!r}")
    return int(given)


def _checkpointed(given: object) -> bool | tuple[type | str, ...]:
    if isinstance(given, bool):
        return given
    chosen = tuple(given) if isinstance(given, Iterable) and not isinstance(given, (type, str)) else (given,)
    for item in chosen:
        if not isinstance(item, (type, str)):
            raise AnalysisError(
                "checkpoint= takes True, False, or classes or names of modules; "
                f"it was given an object of type {type(item).__name__}"
            )
    return tuple(dict.fromkeys(chosen)) or False
