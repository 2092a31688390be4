"""A view is no work, yet half of a transformer's operators are views. So these methods skip the dispatcher for one.

What a method does follows from the layout and its arguments alone, and is learnt once from a meta tensor.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch

from analyzer.trace.standins.layout import Layout, layout_of
from analyzer.trace.torch_internals.modes import unrecorded

VIEW_METHODS = "view reshape transpose permute squeeze unsqueeze expand flatten contiguous".split()
_VIEWS_KEPT = 1 << 14
_INT = frozenset({int})
ITSELF = object()

views: dict[tuple, Any] = {}


def view_layout(method: Any, layout: Layout, args: tuple) -> Any:
    """The layout of the view that torch's ``method`` gives, or ITSELF. None if it copies, fails or needs more."""
    listed = len(args) == 1 and type(args[0]) in (tuple, torch.Size)
    if not _INT.issuperset(map(type, args[0] if listed else args)):
        return None
    key = (method, layout, args)
    if key not in views:
        found = None
        with unrecorded(), suppress(Exception):
            result = method(meta := layout.on_meta(), *args)
            if result.untyped_storage() is meta.untyped_storage():
                found = ITSELF if result is meta else layout_of(result, layout.device)
        if len(views) >= _VIEWS_KEPT:
            views.clear()
        views[key] = found
    return views.get(key)
