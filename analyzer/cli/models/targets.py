"""Notice a training step that is given nothing to learn from."""

from __future__ import annotations

import re
from typing import Any

from analyzer.cli.models.source import parameters_of
from analyzer.cli.models.tensors import Arguments

_TARGET = re.compile(r"(\w+_)?(targets?|labels?)(_ids)?|gt(_\w+)?|y(_true)?|ground_truth|start_positions")


def empty_target(model: Any, arguments: Arguments) -> str | None:
    """The argument of ``forward`` that takes the right answers, unless it or another like it is filled.

    Without it a model computes no loss, and some, as nanoGPT, run their head on the last position alone.
    """
    parameters = parameters_of(getattr(model, "forward", None)).values()
    names = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    filled = {*names[: len(arguments.args)], *arguments.kwargs}
    targets = [name for name in names if _TARGET.fullmatch(name)]
    if "timestep" in names:  # a denoiser's class_labels say what to draw
        return None
    return targets[0] if targets and not filled & set(targets) else None
