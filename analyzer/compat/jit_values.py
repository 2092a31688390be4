"""Operators as TorchScript would show them, for ``set_op_handle`` functions on a graph from another tracer."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from analyzer.graph import Graph, Site
from handles import Op, TensorSpec

_CONVOLUTIONS = frozenset(
    {"aten::convolution", *(f"aten::conv{variant}{rank}d" for variant in ("", "_transpose") for rank in (1, 2, 3))}
)
_SIZE_READS = frozenset({"aten::size", "aten::numel", "aten::Int", "aten::ScalarImplicit"})


def jit_kind(op: Op) -> str:
    """The operator's name in a TorchScript trace, which spells all convolutions in one of two ways."""
    if op.name not in _CONVOLUTIONS:
        return op.name
    return "aten::_convolution_mode" if isinstance(op.args.get("padding"), str) else "aten::_convolution"


def only_in_jit(kind: str) -> bool:
    """Whether nodes of this kind are TorchScript's own, with no counterpart in another tracer's graph."""
    return kind.startswith("prim::") or kind in _SIZE_READS


def look_alike_sites(graph: Graph) -> list[Site]:
    """One site for each operator, with values that answer the questions that handles ask of jit's."""
    return [
        Site(jit_kind(node.op), node.call, index, index + 1, partial(_values, node.op))
        for index, node in enumerate(graph.nodes)
    ]


def _values(op: Op) -> tuple[list[Any], list[Any]]:
    args, outputs = dict(op.args), op.outputs
    if op.name in _CONVOLUTIONS:
        args, outputs = _as_convolution(op)
    return [_Value(name, held) for name, held in args.items()], [_Value("output", spec) for spec in outputs]


def _as_convolution(op: Op) -> tuple[dict[str, Any], tuple[TensorSpec, ...]]:
    """The arguments that torch passes on to ``_convolution`` or ``_convolution_mode``, and the result it gets."""
    given, outputs = dict(op.args), op.outputs
    rank = len(given["weight"].shape) - 2
    if len(given["input"].shape) == rank + 1:  # unbatched: torch adds a batch of one first
        given["input"], *batched = (replace(spec, shape=(1, *spec.shape)) for spec in (given["input"], *outputs))
        outputs = tuple(batched)

    def per_axis(name: str) -> Any:
        value = given.get(name, 0)
        value = (value,) if isinstance(value, int) else value
        return value * rank if len(value) == 1 else value

    args = {name: given[name] for name in ("input", "weight", "bias")}
    args |= {name: per_axis(name) for name in ("stride", "padding", "dilation")}
    if isinstance(args["padding"], str):
        return args | {"groups": given["groups"]}, outputs
    cudnn = torch.backends.cudnn
    return args | {
        "transposed": given.get("transposed", "transpose" in op.name),
        "output_padding": per_axis("output_padding"),
        "groups": given["groups"],
        "benchmark": cudnn.benchmark,
        "deterministic": cudnn.deterministic,
        "cudnn_enabled": cudnn.enabled,
        "allow_tf32": True,
    }, outputs


@dataclass(frozen=True)
class _Value:
    """Like ``torch._C.Value``. What cannot be answered truly is left out, so that asking for it is an error."""

    name: str
    held: Any

    def debugName(self) -> str:
        return self.name

    def isCompleteTensor(self) -> bool:
        return isinstance(self.held, TensorSpec)

    def type(self) -> _Type:
        return _Type(self.held)

    def toIValue(self) -> Any:
        items = self.held if isinstance(self.held, tuple) else (self.held,)
        if any(isinstance(item, TensorSpec) for item in items):
            return None
        return list(items) if isinstance(self.held, tuple) else self.held

    def node(self) -> _Node:
        if self.isCompleteTensor():
            raise LookupError(f"only a jit trace knows which node made the tensor {self.name!r}")
        return _Node(self)


@dataclass(frozen=True)
class _Node:
    """The node that makes a list or a constant."""

    value: _Value

    def kind(self) -> str:
        return "prim::ListConstruct" if isinstance(self.value.held, tuple) else "prim::Constant"

    def mustBeNone(self) -> bool:
        return self.value.held is None

    def inputs(self) -> Any:
        items = self.value.held if isinstance(self.value.held, tuple) else ()
        return (_Value(f"{self.value.name}.{index}", item) for index, item in enumerate(items))


@dataclass(frozen=True)
class _Type:
    held: Any

    def kind(self) -> str:
        kinds = {TensorSpec: "Tensor", tuple: "List", bool: "Bool", int: "Int", float: "Float", str: "String"}
        return "NoneType" if self.held is None else f"{kinds[type(self.held)]}Type"

    def sizes(self) -> list[int]:
        return list(self.held.shape)

    def dim(self) -> int:
        return len(self.held.shape)

    def dtype(self) -> torch.dtype:
        return getattr(torch, self.held.dtype)
