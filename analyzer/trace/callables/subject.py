"""A callable under analysis, with what its passes have shown of the modules that it reaches."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

from torch import nn

from analyzer.trace.callables.reach import Reach, Step
from analyzer.trace.callables.root import root_for


class Subject:
    """A *stray* is a module or parameter of the user's that a pass used, and that ``root`` does not hold."""

    def __init__(self, function: Any, args: tuple, kwargs: Mapping[str, Any]) -> None:
        self.function, self._call = function, (function, args, kwargs)
        self.reach = Reach(*self._call)
        self.root = root_for(function, self.reach)
        self.strays: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.built_parameters = 0  # elements, in the modules that the last pass built and ran
        self.made_optimizer_state = False  # whether the last pass took an optimizer's first step

    def take_in_strays(self) -> bool:
        """Make a new root that holds them too. Gives whether there were any."""
        strays, self.strays = list(self.strays.values()), weakref.WeakValueDictionary()
        if not strays:
            return False
        known = Reach(*self._call, thorough=True).paths.values()
        owners = {id(part): path for path in reversed(known) if path for part in _parts(path[-1].value)}
        # A library may wrap a plain function in a module. That has no weights, and no name that the user would know.
        strays = [stray for stray in strays if id(stray) in owners or _has_weights(stray)]
        for stray in strays:
            unnamed = Step(type(stray).__name__ if isinstance(stray, nn.Module) else "parameter", stray)
            path = owners.get(id(stray), (unnamed,))
            self.reach.paths[id(path[-1].value)] = path
        if strays:
            self.root = root_for(self.function, self.reach)
        return bool(strays)


def _has_weights(item: Any) -> bool:
    return not isinstance(item, nn.Module) or bool([*item.parameters(), *item.buffers()])


def _parts(item: Any) -> list[Any]:
    return [*item.modules(), *item.parameters()] if isinstance(item, nn.Module) else [item]
