"""An output that is returned beside the loss, as a language model's logits are, and that the caller does not use."""

from __future__ import annotations

from itertools import takewhile

from analyzer.graph import Lifetimes
from analyzer.predict.fusion.dataflow import Dataflow
from analyzer.predict.fusion.steps import Kind, Value


def add_unused_gradient(flow: Dataflow, lifetimes: Lifetimes, backward_from: int) -> None:
    """A compiled backward pass takes a gradient for each output. So autograd fills one with zeros, to be added."""
    backward = [step for step in flow.steps if step.node >= backward_from]
    if not backward or (output := _beside_the_loss(flow, lifetimes)) is None:
        return
    # The output's own gradient is the last of its size before the first product.
    of_loss = takewhile(lambda step: step.kind is not Kind.LIBRARY, backward)
    alike = [step for step in of_loss if step.kind is Kind.POINTWISE and step.outputs[0].nbytes == output.nbytes]
    if alike:
        seed, output.is_returned = backward[0], True
        flow.kernel, flow.node, flow.graph = seed.source, seed.node, seed.graph
        zeros = flow.add(Kind.LIBRARY, (), output.place, 0, is_repeatable=False)
        zeros.value.is_returned = True
        alike[-1].reads.append(zeros)
        flow.steps.insert(flow.steps.index(seed) + 1, flow.steps.pop())


def _beside_the_loss(flow: Dataflow, lifetimes: Lifetimes) -> Value | None:
    """The last tensor that the model made and returned, if it returned its loss too. A cache is made earlier."""
    returned = [flow.values[storage] for storage in sorted(lifetimes.returned) if storage in flow.values]
    floats = [value for value in returned if "float" in value.place.spec.dtype]
    tensors = [value for value in floats if value.elements > 1]
    return tensors[-1] if tensors and len(tensors) < len(floats) else None
