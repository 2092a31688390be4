"""Refuse a sharded model, which a copy cannot keep from harm."""

from __future__ import annotations

from torch import nn

from analyzer.errors import AnalysisError
from analyzer.trace.torch_internals.objects import SHARDING_PACKAGES, own_tensors


def refuse_sharded(modules: list[nn.Module]) -> None:
    for cls in {type(item) for module in modules for item in (module, *dict(own_tensors(module)).values())}:
        refuse_sharded_class(cls)


def refuse_sharded_class(cls: type) -> None:
    if any(base.__module__.startswith(SHARDING_PACKAGES) for base in cls.__mro__):
        raise AnalysisError(
            f"a sharded model cannot be analysed, and this one has a {cls.__name__}: its state lives in "
            "torch.distributed, where a run would disturb it. Analyse it before it is sharded; meta weights will do"
        )
