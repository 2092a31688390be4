"""Losses. Those that are not here are made of other operators."""

from __future__ import annotations

from math import prod

from handles.activation import log_softmax
from handles.products import product, total
from handles.records import Cost, Op, TensorSpec
from handles.shapes import broadcast
from handles.table import Table

HANDLES = Table()

_NONE, _MEAN = 0, 1  # torch's reductions; 2 is the sum
_CTC_STATE = 13  # a log-sum-exp of three paths, and the emission


def _reduced(terms: int, reduction: int) -> int:
    return 0 if reduction == _NONE else max(terms - (reduction != _MEAN), 0)


@HANDLES.add("mse_loss l1_loss", each=2)
@HANDLES.add("smooth_l1_loss huber_loss soft_margin_loss", each=4)
@HANDLES.add("binary_cross_entropy_with_logits", each=6)
@HANDLES.add("binary_cross_entropy", each=8)
def pairwise(
    x: TensorSpec,
    target: TensorSpec,
    reduction: int,
    each: int,
    weight: TensorSpec | None = None,
    pos_weight: TensorSpec | None = None,
) -> Cost:
    """`each` flops per element, 1 more for a weight, 4 more for a positive weight, and the mean or sum."""
    terms = prod(broadcast(x.shape, target.shape))
    return Cost(flops=(each + (weight is not None) + 4 * (pos_weight is not None)) * terms + _reduced(terms, reduction))


@HANDLES.add("nll_loss nll_loss_nd nll_loss2d nll_loss_forward nll_loss2d_forward")
def likelihood(target: TensorSpec, reduction: int, weight: TensorSpec | None = None) -> Cost:
    """1 flop per target, 2 with class weights, and the mean or sum."""
    return Cost(flops=(1 + (weight is not None)) * target.numel + _reduced(target.numel, reduction))


@HANDLES.add("cross_entropy_loss")
def cross_entropy(
    x: TensorSpec, target: TensorSpec, reduction: int, label_smoothing: float, weight: TensorSpec | None = None
) -> Cost:
    """`log_softmax`, then `nll_loss`; 2 flops more per logit for soft targets, and 2 for label smoothing."""
    # (batch, classes, ...) or (classes,), against class indices or probabilities
    classes = min(len(x.shape) - 1, 1)
    samples = TensorSpec(x.shape[:classes] + x.shape[classes + 1 :])
    dense = 2 * (target.shape == x.shape) + 2 * (label_smoothing > 0)
    return Cost(flops=log_softmax(x, classes).flops + dense * x.numel + likelihood(samples, reduction, weight).flops)


@HANDLES.add("multi_margin_loss multi_margin_loss_backward", x="self", each=4)
@HANDLES.add("mse_loss_backward", x="self", each=3)
@HANDLES.add("smooth_l1_loss_backward huber_loss_backward soft_margin_loss_backward", x="self", each=5)
@HANDLES.add("binary_cross_entropy_backward", x="self", each=6)
@HANDLES.add("nll_loss_backward nll_loss2d_backward", x="target", each=2)
def per_element(x: TensorSpec, each: int) -> Cost:
    """`each` flops per element; for `nll_loss`, per target."""
    return Cost(flops=each * x.numel)


@HANDLES.add("multilabel_margin_loss multilabel_margin_loss_forward multilabel_margin_loss_backward", x="self")
def multilabel_margin(x: TensorSpec) -> Cost:
    """4 flops per pair of classes of each sample, as if no pair were masked."""
    return Cost(flops=4 * x.numel * prod(x.shape[-1:]))


@HANDLES.add("ctc_loss _ctc_loss")
def ctc(log_probs: TensorSpec, targets: TensorSpec, reduction: int = _NONE) -> Cost:
    """13 flops per state of the lattice, padding included, and the mean or sum."""
    # (steps, batch, classes); at each step a target of n labels has 2n + 1 states
    batch = prod(log_probs.shape[1:-1])
    states = log_probs.shape[0] * (2 * targets.numel + batch)
    by_length = batch * (reduction == _MEAN)
    return Cost(flops=_CTC_STATE * states + by_length + _reduced(batch, reduction))


@HANDLES.add("_ctc_loss_backward")
def ctc_backward(log_probs: TensorSpec, targets: TensorSpec) -> Cost:
    """Twice the forward pass: the lattice from its other end, and the two combined."""
    return Cost(flops=2 * ctc(log_probs, targets).flops)


@HANDLES.add("""
    torch_nn::_linear_cross_entropy_batch_chunked torch_nn::_linear_cross_entropy_batch_chunked_no_reduction
""")
def linear_cross_entropy(
    op: Op,
    x: TensorSpec,
    linear_weight: TensorSpec,
    target: TensorSpec,
    linear_bias: TensorSpec | None = None,
    weight: TensorSpec | None = None,
    reduction: str = "none",
) -> Cost:
    """`linear`, then `cross_entropy`, whatever the chunks; and any gradients that it makes on the way."""
    # (rows, features), (classes, features)
    logits = TensorSpec((x.shape[0], linear_weight.shape[0]), x.dtype)
    scores = product(logits.numel * x.shape[1], logits, passes=linear_bias is not None)
    loss = cross_entropy(logits, target, ("none", "mean", "sum").index(reduction), 0, weight)
    return total(scores, loss, early_gradients(op), category="matmul")


def early_gradients(op: Op) -> Cost:
    """The part of the backward pass that the chunked ``linear_cross_entropy`` does while it has a chunk's logits."""
    x, weight = op.inputs[:2]
    logits = TensorSpec((x.shape[0], weight.shape[0]), x.dtype)
    gradients = {
        "compute_input_grad": product(logits.numel * x.shape[1], x),
        "compute_linear_weight_grad": product(logits.numel * x.shape[1], weight),
        "compute_linear_bias_grad": Cost(flops=max(logits.numel - weight.shape[0], 0)),
    }
    needed = [cost for flag, cost in gradients.items() if op.args.get(flag)]
    # the gradients of the likelihood and of the log-softmax, which all three share
    shared = Cost(flops=2 * x.shape[0] + 4 * logits.numel - x.shape[0] if needed else 0)
    return total(shared, *needed, category="matmul")
