"""Put a model in train or eval mode without starting a training job.

Some classes use the name ``train`` for their training loop, as ultralytics' ``YOLO`` does. Others override it to keep
part of the model frozen, which changes the counts. So each override is judged, unrun, by its signature and its source.
"""

from __future__ import annotations

import ast
import contextlib
import inspect
import re
import textwrap
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

_MODE = re.compile(r"(train(ing)?_)?mode|(is_)?train(ing)?")


def set_mode(model: nn.Module, training: bool) -> list[str]:
    """Returns the names of the classes whose own ``train`` was passed over."""
    passed_over = []
    switches = {cls: _switch_of(cls) for cls in set(map(type, model.modules()))}
    with contextlib.ExitStack() as restore:
        # torch's switch calls that of each child, so every module's is made safe before the first is called.
        for module in model.modules():
            own = vars(module)
            switch, complete = switches[type(module)]
            if "train" not in own and complete:
                continue
            if "train" in own:
                restore.callback(own.__setitem__, "train", own["train"])
            else:
                restore.callback(own.pop, "train")
            if complete and _is_switch(own["train"]):
                own["train"] = partial(_if_it_has_modes, own["train"])
            else:
                own["train"] = switch.__get__(module)
                passed_over.append(type(module).__name__)
        model.train(training)
    return list(dict.fromkeys(passed_over))


def _if_it_has_modes(switch: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with contextlib.suppress(NotImplementedError):  # the module of an exported program has one mode
        return switch(*args, **kwargs)


def _switch_of(cls: type) -> tuple[Any, bool]:
    """The nearest ``train`` that can reach nothing but switches by ``super()``, and whether it is the class's own."""
    switch = nn.Module.train
    for base in reversed(cls.__mro__[: cls.__mro__.index(nn.Module)]):
        if "train" in vars(base):
            if not _is_switch(vars(base)["train"]):
                return switch, False
            switch = vars(base)["train"]
    return switch, True


def _is_switch(function: Any) -> bool:
    try:
        parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    except (TypeError, ValueError):
        return False
    if not parameters:
        return False
    first, *others = parameters
    named = [p for p in others if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if any(p.default is p.empty for p in named) or not (first.default is first.empty or type(first.default) is bool):
        return False
    is_mode = _MODE.fullmatch(first.name) and all(type(p.default) is bool for p in named)
    return bool(is_mode) or _hands_on(function, first.name)


def _hands_on(function: Any, parameter: str) -> bool:
    """Whether it gives that parameter to its base class's ``train``. A training loop calls that with none."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, TypeError, SyntaxError):
        return False
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and re.fullmatch(r"(super\(.*\)|.*\bModule)\.train", ast.unparse(node.func)):
            given = (name for argument in (*node.args, *node.keywords) for name in ast.walk(argument))
            if any(isinstance(name, ast.Name) and name.id == parameter for name in given):
                return True
    return False
