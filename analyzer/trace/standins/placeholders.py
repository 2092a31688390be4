"""Values for a result that is only looked at, and the signs that it was more than looked at."""

from __future__ import annotations

import re
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from analyzer.trace.outcomes import NeedsValues
from analyzer.trace.recording import Recording
from analyzer.trace.standins.layout import Layout
from analyzer.trace.tensors import CPU
from analyzer.trace.torch_internals import clues

_WORK = re.compile(r"^(?!aten::|prim::)|(mm|mv|dot|matmul|linear)$|conv|attention|einsum|embedding|cdist|lstm|gru|rnn")


def placeholder(layout: Layout, level: int) -> Tensor:
    """Level 0 is safe to divide by, or to index with. Levels -1 and 1 lie beyond any usual threshold."""
    dtype = layout.dtype
    if dtype.is_floating_point or dtype.is_complex:
        value = min(1e4, torch.finfo(dtype).max) * level or 1
    else:
        value = 100 * (level if dtype.is_signed else max(level, 0))
    return torch.full((), value, dtype=dtype, device=CPU).expand(layout.shape)


class Read:
    """The moment at which the model read a value that was made up."""

    def __init__(self, recording: Recording, what: str) -> None:
        self._recording = recording
        self.request = NeedsValues(what)  # to raise, if the value turns out to be needed
        self.request.module = recording.scopes.module
        self._start = self._checked = len(recording.nodes)
        self._calls = len(recording.scopes.calls)
        self._names = clues.names_in_running_code()

    def operators_since(self) -> int:
        return len(self._recording.nodes) - self._start

    def is_followed_by_work(self) -> bool:
        """By a product or by a module's call, in the forward pass."""
        nodes = self._recording.nodes
        for node in nodes[self._checked :]:
            if node.phase == "forward" and (node.call >= self._calls or _WORK.search(node.op.name)):
                return True
        self._checked = len(nodes)
        return False

    def may_have_decided(self, modules: Sequence[nn.Module]) -> bool:
        """Whether work followed, or the code that read the value names a module with weights that it never called."""
        if self.is_followed_by_work():
            return True
        called = {id(modules[call.module]) for call in self._recording.scopes.calls if call.module < len(modules)}
        named = (child for module in modules for name, child in module.named_children() if name in self._names)
        return any(
            called.isdisjoint(map(id, part.modules())) and any(True for _ in part.parameters()) for part in named
        )
