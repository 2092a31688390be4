"""The graph of a TorchScript module: its constants, and the nodes that run outside the dispatcher."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import _C, nn

from analyzer.trace.torch_internals.dispatcher import operator_names
from analyzer.trace.torch_internals.torchscript import is_scripted

# What torch.jit.optimize_for_inference puts in place of plain operators.
_PLAIN_FORMS = {
    "prim::MKLDNNHardSwish": "aten::hardswish",
    "prim::MKLDNNHardSigmoid": "aten::hardsigmoid",
    "prim::MKLDNNHardTanh": "aten::hardtanh",
    "prim::MKLDNNClamp": "aten::clamp",
    "prim::MKLDNNLayerNorm": "aten::layer_norm",
    "prim::MKLDNNScalarMul": "aten::mul",
}
_CHANGES_OF_LAYOUT = ("aten::to_mkldnn", "aten::to_dense")
_ONEDNN_CONSTANT = "prim::ConstantMKLDNNTensor"


def is_frozen(module: Any) -> bool:
    """Freezing removes every attribute, even the flag for train mode. ``eval()`` adds that again only in Python."""
    return is_scripted(module) and not module._c.hasattr("training")


def constants_of(module: nn.Module) -> list[Any]:
    """Those that are used. A pass that transposes a weight leaves the old one in the graph."""
    nodes = (node for node in _nodes(_forward_graph(module)) if node.kind() in ("prim::Constant", _ONEDNN_CONSTANT))
    values = [_constant(node) for node in nodes if node.output().uses()]
    return [item for value in values for item in (value if isinstance(value, (list, tuple)) else [value])]


def expose_hidden_work(module: Any) -> list[str]:
    """Make this copy of a module run plain operators in place of oneDNN's. Gives the names of what stays hidden."""
    graph = _forward_graph(module)
    if graph is not None and any(node.kind() == "aten::to_mkldnn" for node in _nodes(graph)):
        for node in list(_nodes(graph)):
            _make_plain(graph, node)
        _C._jit_pass_erase_shape_information(graph)
        function, arguments = _C._create_function_from_graph("forward", graph), module.forward.schema.arguments[1:]

        def forward(*args: Any, **kwargs: Any) -> Any:
            rest = [kwargs.get(argument.name, argument.default_value) for argument in arguments[len(args) :]]
            return function(module._c, *args, *rest)

        vars(module)["forward"] = forward
    known = operator_names()
    return [_name(node) for node in _nodes(graph) if _bypasses_dispatcher(node, known)]


def _forward_graph(module: Any) -> Any:
    """A copy, with the graphs of the children inside it."""
    return module.forward.inlined_graph if module._c._has_method("forward") else None


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes() if block is not None else ():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


def _constant(node: Any) -> Any:
    return node.t("value").to_dense() if node.kind() == _ONEDNN_CONSTANT else node.output().toIValue()


def _broadcast_first(graph: Any, pair: list[Any]) -> Any:
    """The first of the pair is about to be written to, so it needs all its elements."""
    listed = graph.insertNode(graph.create("prim::ListConstruct", pair)).output().setType(_C.ListType.ofTensors())
    expanded = graph.insert("aten::broadcast_tensors", [listed])
    first = graph.insert("aten::__getitem__", [expanded, graph.insertConstant(0)])
    return graph.insert("aten::contiguous", [first])


def _make_plain(graph: Any, node: Any) -> None:
    kind, inputs = node.kind(), list(node.inputs())
    with graph.insert_point_guard(node):
        if kind in _CHANGES_OF_LAYOUT:
            results = inputs
        elif kind == "prim::BroadcastMKLDNNTensors":
            results = [_broadcast_first(graph, inputs), inputs[1]]
        elif kind == _ONEDNN_CONSTANT:
            results = [graph.insertConstant(_constant(node))]
        elif kind == "prim::mkldnn_convolution":
            results = [graph.insert(f"aten::conv{inputs[1].toIValue().dim() - 2}d", inputs)]
        elif plain := _PLAIN_FORMS.get(kind.removesuffix("_")):
            bounds = [graph.insertConstant(node.f(name)) for name in ("min_val", "max_val") if node.hasAttribute(name)]
            in_place = kind.endswith("_") and plain != "aten::layer_norm"
            results = [graph.insert(plain + "_" * in_place, [*inputs, *bounds])]
        else:
            return
    for output, result in zip(list(node.outputs()), results):
        output.replaceAllUsesWith(result)
    node.destroy()


def _bypasses_dispatcher(node: Any, known: set[str]) -> bool:
    """A fused group, a method of a C++ class, or an operator that only the interpreter knows, if it makes a tensor."""
    kind = node.kind()
    if kind.startswith("aten::") or not any("Tensor" in str(output.type()) for output in node.outputs()):
        return False
    if kind == "prim::CallMethod":
        return ".torch.classes." in str(node.inputsAt(0).type())
    if kind.startswith("prim::"):
        return node.hasAttribute("Subgraph") or "mkldnn" in kind.lower()
    return kind not in known


def _name(node: Any) -> str:
    return f"prim::CallMethod_{node.s('name')}" if node.kind() == "prim::CallMethod" else node.kind()
