"""cuDNN's recurrent layers: one product for all inputs, and then a small one for each step in turn."""

from __future__ import annotations

from analyzer.graph import Kernel
from analyzer.predict.speed.chip import Chip
from analyzer.predict.speed.demand import Demand, Models, ceil_div
from analyzer.predict.speed.operands import itemsize
from analyzer.predict.speed.products import tiled

MODELS = Models()

_FAMILY = "recurrent"


@MODELS.add("lstm gru rnn_tanh rnn_relu _cudnn_rnn _cudnn_rnn_backward")
def layers(kernel: Kernel, chip: Chip) -> list[Demand]:
    """The backward pass repeats each product for its input's gradient, and has one more for each weight's."""
    # x: (steps, batch, features) in either order, or packed; each weight: (gates x hidden, features)
    args, x = kernel.op.args, kernel.inputs[0].spec
    states = args["hx"] if isinstance(args["hx"], tuple) else (args["hx"],)
    tokens, batch = x.numel // x.shape[-1], max(states[0].shape[-2], 1)
    weights = [spec for spec in args.get("params") or args["weight"] if len(spec.shape) == 2]
    per_direction = len(weights) // (args["num_layers"] * (1 + args["bidirectional"]))  # a projection is a third
    unit, steps, demands = chip.unit(x.dtype, "rnn"), ceil_div(tokens, batch), []
    for index, weight in enumerate(weights):
        gates, features = weight.shape
        nbytes = weight.nbytes + tokens * (gates + features) * itemsize(x)
        at_once = tiled(_FAMILY, 1, tokens, gates, features, unit, nbytes, chip)
        if index % per_direction == 0:
            demands.append(at_once)
        else:  # the weights stay in L2 from step to step, and a second kernel applies the gates
            one = tiled(_FAMILY, 1, batch, gates, features, unit, 0, chip)
            missed = steps * max(0, weight.nbytes - chip.l2_cache)
            in_turn = at_once._replace(elements=steps * one.elements, padded_flops=steps * one.padded_flops)
            demands.append(in_turn._replace(bytes=nbytes + missed, launches=2 * steps))
        if kernel.op.name.endswith("backward") and args["output_mask"][3]:
            demands.append(at_once)
    return demands
