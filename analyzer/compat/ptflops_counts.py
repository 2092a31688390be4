"""An operator's count as each backend of ptflops defines it: its MACs, and that backend's terms for other work."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from analyzer.errors import AnalysisError
from analyzer.graph import Node
from analyzer.trace.torch_internals.dispatcher import schema_of
from handles import Cost, Op, TensorSpec
from handles.names import operator_key, out_of_place
from handles.registry import HandleSet

_ONE_PER_OUTPUT = frozenset("relu relu6 hardtanh leaky_relu prelu elu gelu silu softmax".split())
_ADD_A_TENSOR = frozenset(("aten::addmm", "aten::baddbmm"))
# Per hidden unit, the sums and products that join the gates; and the number of gates.
_RECURRENT = {"aten::lstm": (10, 4), "aten::gru": (7, 3), "aten::rnn_tanh": (1, 1), "aten::rnn_relu": (1, 1)}


def with_bias(op: Op, cost: Cost) -> int:
    """The count of the ``aten`` backend: the MACs, and 1 per output for the bias of a product or convolution."""
    if op.name in _RECURRENT:
        return cost.macs + _steps(op) * sum(weight.numel for weight in op.args["params"] if len(weight.shape) == 1)
    has_bias = op.args.get("bias") is not None or (out_of_place(op.name) in _ADD_A_TENSOR and op.args.get("beta") != 0)
    return cost.macs + (op.outputs[0].numel if has_bias and cost.category in ("conv", "matmul") and op.outputs else 0)


def with_layer_terms(op: Op, cost: Cost) -> int:
    """The count of the ``pytorch`` backend."""
    return with_bias(op, cost) + (_layer_term(op, cost) if op.inputs and op.outputs else 0)


def _layer_term(op: Op, cost: Cost) -> int:
    key, given, made = operator_key(op.name), op.inputs[0].numel, op.outputs[0].numel
    if key in _ONE_PER_OUTPUT or "upsample" in key:
        return made
    if cost.category == "pooling" or key == "layer_norm":
        return given
    if key in ("batch_norm", "instance_norm", "group_norm"):
        return given * (1 if op.args.get("weight") is None else 2)
    if cost.macs and "scaled_dot_product" in op.name:
        return cost.activations - made  # the scores, which the softmax runs over
    return _recurrent_term(op) if op.name in _RECURRENT else 0


def _recurrent_term(op: Op) -> int:
    each, gates = _RECURRENT[op.name]
    units = op.args["num_layers"] * (1 + op.args["bidirectional"]) * op.args["params"][0].shape[0] // gates
    return _steps(op) * each * units


def _steps(op: Op) -> int:
    # (length, batch, features) in either order, or packed as (steps, features)
    return op.inputs[0].numel // op.inputs[0].shape[-1]


class AtenHooks:
    """The ``aten`` backend's hooks, ``function(arguments, outputs)``. None in place of one ignores the operator.

    They name kernels, such as the ``addmm`` inside ``linear``. An operator that holds such a kernel is counted kernel
    by kernel.
    """

    def __init__(self, hooks: Mapping[Any, Callable[[tuple, tuple], Any] | None]) -> None:
        self._hooks = {str(packet).replace(".", "::", 1): (packet, hook) for packet, hook in hooks.items()}
        self._built_in = HandleSet()

    def handles(self) -> HandleSet:
        """The tracer keeps an operator whole if it has a handle, and that is what its hook must be given."""
        return HandleSet({name: lambda op: 0 for name in self._hooks if not self._built_in.names(name)})

    def count(self, node: Node, cost: Cost | None) -> Iterator[tuple[str, int | None]]:
        """Names as ptflops prints them, with their counts. The count of an unknown operator is None."""
        kernels = [kernel.op for kernel in node.kernels]
        if node.op.name in self._hooks:
            yield _printed(node.op), self._count_one(node.op)
        elif any(op.name in self._hooks for op in kernels):
            yield from ((_printed(op), self._count_one(op)) for op in kernels)
        else:
            products = (op for op in kernels if (own := self._built_in.cost(op)) is not None and own.macs)
            yield _printed(next(products, node.op)), None if cost is None else with_bias(node.op, cost)

    def _count_one(self, op: Op) -> int | None:
        if op.name not in self._hooks:
            cost = self._built_in.cost(op)
            return None if cost is None else with_bias(op, cost)
        packet, hook = self._hooks[op.name]
        if hook is None:
            return 0
        schemas = (schema_of(getattr(packet, overload)) for overload in packet.overloads())
        keywords = {argument.name for schema in schemas for argument in schema.arguments if argument.kwarg_only}
        arguments = tuple(_on_meta(value) for name, value in op.args.items() if name not in keywords)
        try:
            result = hook(arguments, tuple(map(_on_meta, op.outputs)))
            return round(result) if isinstance(result, float) else operator.index(result)
        except Exception as error:
            raise AnalysisError(
                f"the hook for {packet} raised {type(error).__name__}: {error}. It is given tensors on the meta "
                "device, which have shapes and no values, and must return a number"
            ) from error


def _printed(op: Op) -> str:
    return op.name.replace("::", ".")


def _on_meta(value: Any) -> Any:
    if isinstance(value, TensorSpec):
        return torch.empty(value.shape, dtype=getattr(torch, value.dtype), device="meta")
    return list(map(_on_meta, value)) if isinstance(value, tuple) else value
