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
_JOB = re.compile(r"(.*\.)?(backward|step|zero_grad|fit)")  # calls that only a training loop makes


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
            if not _is_switch(vars(base)["train"], is_method=True):
                return switch, False
            switch = vars(base)["train"]
    return switch, True


def _is_switch(function: Any, *, is_method: bool = False) -> bool:
    """It has torch's own signature, or hands its first parameter on as the mode and has only flags beside it."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return False
    if parameters and (is_method or parameters[0].name == "self"):
        del parameters[0]
    if not parameters:
        return False
    first, *others = parameters
    flags = [p.default for p in others if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if first.default is not first.empty:
        flags.append(first.default)
    if not all(type(flag) is bool for flag in flags):
        return False
    calls = _calls_in(function)
    if any(_JOB.fullmatch(ast.unparse(call.func)) for call in calls):
        return False
    has_torchs_signature = not others and _MODE.fullmatch(first.name)
    return bool(has_torchs_signature) or any(_hands_on(call, first.name) for call in calls)


def _calls_in(function: Any) -> list[ast.Call]:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, TypeError, SyntaxError):
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.Call)]


def _hands_on(call: ast.Call, parameter: str) -> bool:
    """Whether it gives that parameter, as it is, to the ``train`` of a base class or a child."""
    given = {ast.unparse(argument).lstrip("*").removeprefix("mode=") for argument in (*call.args, *call.keywords)}
    return ast.unparse(call.func).endswith(".train") and parameter in given
