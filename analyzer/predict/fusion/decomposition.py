"""Takes the kernels of a pass apart into steps, each by the rule for its operator."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from analyzer.graph import Kernel, Lifetimes
from analyzer.predict.fusion import convolutions, norms, operators, rules
from analyzer.predict.fusion.dataflow import Dataflow, is_on_gpu
from analyzer.predict.fusion.layout import CONVOLUTIONS, prefers_channels_last
from analyzer.predict.fusion.operators import named
from handles import Op
from handles.names import out_of_place

Rule = Callable[[Dataflow], None]

_RULES: dict[str, Rule] = {
    name: rule
    for names, rule in (
        (operators.ELEMENTWISE, rules.elementwise),
        (operators.CONSTANTS, rules.constant),
        (operators.ALLOCATIONS, rules.allocation),
        (operators.RANDOM, rules.random),
        (operators.REDUCTIONS, rules.reduction),
        (operators.LOSSES, rules.loss),
        (operators.REARRANGEMENTS, rules.rearrangement),
        (operators.LOOKUPS, rules.lookup),
        (operators.WINDOWS, rules.window),
        (operators.SCATTERS, rules.scatter),
        (operators.ACCUMULATIONS, rules.accumulation),
        (named("cat stack"), rules.concatenation),
        (named("native_dropout"), rules.dropout),
        (named("threshold_backward"), rules.relu_backward),
        (named("nll_loss_forward nll_loss2d_forward"), rules.nll_loss),
        (named("nll_loss_backward nll_loss2d_backward"), rules.nll_loss_backward),
        (named("_softmax _safe_softmax _log_softmax"), norms.softmax),
        (named("_softmax_backward_data _log_softmax_backward_data"), norms.softmax_backward),
        (named("native_batch_norm cudnn_batch_norm _native_batch_norm_legit"), norms.batch_norm),
        (named("_native_batch_norm_legit_no_training _batch_norm_with_update"), norms.batch_norm),
        (named("batch_norm_backward native_batch_norm_backward cudnn_batch_norm_backward"), norms.batch_norm_backward),
        (named("native_layer_norm _fused_rms_norm"), norms.layer_norm),
        (named("native_layer_norm_backward _fused_rms_norm_backward"), norms.layer_norm_backward),
        (named("native_group_norm"), norms.group_norm),
        (named("native_group_norm_backward"), norms.group_norm_backward),
        (CONVOLUTIONS, convolutions.convolution),
        (named("convolution_backward"), convolutions.convolution_backward),
    )
    for name in names
}


def decomposed(lifetimes: Lifetimes, backward_from: int, blocks: Sequence[int] | None = None) -> Dataflow:
    """The nodes from number ``backward_from`` on are the backward pass, which is a graph of its own."""
    nodes = lifetimes.nodes
    flow = Dataflow(lifetimes, prefers_channels_last(nodes[:backward_from], backward_from < len(nodes)))
    for flow.node, node in enumerate(nodes):
        is_another_block = blocks is not None and flow.node > 0 and blocks[flow.node] != blocks[flow.node - 1]
        flow.graph += flow.node == backward_from or is_another_block
        for flow.kernel in node.kernels:
            if (blocks is None or blocks[flow.node]) and (rule := _rule_for(flow.kernel)):
                rule(flow)
            else:
                flow.call(flow.kernel)
            flow.graph += _breaks_the_graph(flow.kernel.op)
    return flow


def _breaks_the_graph(op: Op) -> bool:
    return op.name in operators.GRAPH_BREAKS or (op.name == "aten::index" and rules.has_mask(op))


def _rule_for(kernel: Kernel) -> Rule | None:
    """Inductor generates code only for dense, real tensors on the GPU."""
    op, inputs, outputs = kernel
    rule = _RULES.get(out_of_place(op.name))
    if rule is None and "pointwise" in op.tags and op.name.startswith("aten::"):
        rule = rules.elementwise
    if rule is rules.allocation and is_on_gpu(outputs[0]):
        return rule
    if rule is None or not outputs or not outputs[0].spec.numel or not all(map(is_on_gpu, outputs)):
        return None
    if any(place.strides is None or place.spec.dtype.startswith("complex") for place in (*inputs, *outputs)):
        return None
    takes_numbers = rule is rules.elementwise and op.name not in ("aten::_to_copy", "aten::copy_")
    return rule if all(is_on_gpu(place) or (takes_numbers and not place.spec.shape) for place in inputs) else None
