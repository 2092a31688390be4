"""Fused recurrent layers and cells. Each costs what its unrolled cells do."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from handles.records import Cost, TensorSpec
from handles.table import Table

HANDLES = Table()


class Cell(NamedTuple):
    """Per hidden unit: the gates, and the flops that follow the two products and their biases."""

    gates: int
    forward: int
    backward: int


# Forward: 4 sums, 4 gate functions, 3 for the cell state, 2 for the output.
# Backward: 6 products, 5 gate functions at 3 each, and the two gradients of the cell state summed.
LSTM = Cell(4, 13, 22)
# Forward: 2 each for the reset and update gates, 3 for the candidate, 3 to blend it.
# Backward: 4 products, 3 gate functions at 3 each, and 2 for the blend.
GRU = Cell(3, 10, 15)
TANH = Cell(1, 2, 3)
RELU = Cell(1, 2, 1)
_MODES = (RELU, TANH, LSTM, GRU)  # as cuDNN numbers them


def _steps(x: TensorSpec) -> int:
    # (length, batch, features) in either order, or packed as (steps, features)
    return x.numel // x.shape[-1]


def _matrices(params: Sequence[TensorSpec]) -> list[TensorSpec]:
    return [param for param in params if len(param.shape) == 2]


def _dropped(matrices: Sequence[TensorSpec], num_layers: int) -> int:
    # The features that pass between layers, which is what the first matrix of each later layer takes in.
    return sum(matrix.shape[1] for matrix in matrices[:: len(matrices) // num_layers][1:])


@HANDLES.add("lstm quantized_lstm _lstm_mps", cell=LSTM)
@HANDLES.add("gru quantized_gru", cell=GRU)
@HANDLES.add("rnn_tanh", cell=TANH)
@HANDLES.add("rnn_relu", cell=RELU)
def layers(
    x: TensorSpec,
    params: Sequence[TensorSpec],
    cell: Cell,
    has_biases: bool,
    num_layers: int = 1,
    bidirectional: bool = False,
    train: bool = False,
    dropout: float = 0.0,
) -> Cost:
    """Steps x the elements of all weight matrices MACs, the biases, and the cell's flops per hidden unit."""
    # per layer and direction: (gates * hidden, input), (gates * hidden, state) and, if projected, (state, hidden)
    matrices = _matrices(params)
    units = num_layers * (1 + bidirectional) * matrices[0].shape[0] // cell.gates
    macs = sum(matrix.numel for matrix in matrices)
    flops = 2 * macs + units * (cell.forward + 2 * cell.gates * has_biases)
    if train and dropout:
        flops += _dropped(matrices, num_layers)
    steps, outputs = _steps(x), sum(matrix.shape[0] for matrix in matrices)
    return Cost(macs=steps * macs, flops=steps * flops, activations=steps * outputs, category="recurrent")


@HANDLES.add("lstm_mps_backward", x="input", cell=LSTM)
def layers_backward(
    x: TensorSpec,
    params: Sequence[TensorSpec],
    cell: Cell,
    has_biases: bool,
    num_layers: int = 1,
    bidirectional: bool = False,
    to_weights: bool = True,
) -> Cost:
    """The forward MACs for the inputs' and states' gradients, and again for the weights' if they are needed."""
    matrices, steps = _matrices(params), _steps(x)
    units = num_layers * (1 + bidirectional) * matrices[0].shape[0] // cell.gates
    weights = sum(matrix.numel for matrix in matrices)
    macs = (1 + to_weights) * steps * weights
    flops = 2 * macs + steps * units * (cell.backward + cell.gates * (has_biases and to_weights))
    outputs = steps * sum(matrix.shape[1] for matrix in matrices) + to_weights * weights
    return Cost(macs=macs, flops=flops, activations=outputs, category="recurrent")


@HANDLES.add("_cudnn_rnn miopen_rnn")
def vendor_layers(
    x: TensorSpec,
    weight: Sequence[TensorSpec],
    mode: int,
    num_layers: int,
    bidirectional: bool,
    train: bool,
    dropout: float,
) -> Cost:
    """As `lstm`, `gru` or `rnn_tanh`, by its mode."""
    biased = len(_matrices(weight)) < len(weight)
    return layers(x, weight, _MODES[mode], biased, num_layers, bidirectional, train, dropout)


@HANDLES.add("_cudnn_rnn_backward miopen_rnn_backward")
def vendor_layers_backward(
    x: TensorSpec,
    weight: Sequence[TensorSpec],
    mode: int,
    num_layers: int,
    bidirectional: bool,
    output_mask: Sequence[bool],
) -> Cost:
    """The forward MACs for the inputs' and states' gradients, and again for the weights' if they are needed."""
    biased = len(_matrices(weight)) < len(weight)
    return layers_backward(x, weight, _MODES[mode], biased, num_layers, bidirectional, output_mask[3])


@HANDLES.add("mkldnn_rnn_layer", w_ih="weight0", w_hh="weight1")
@HANDLES.add("mkldnn_rnn_layer_backward", w_ih="weight1", w_hh="weight2", backward=True)
def mkldnn_layer(x: TensorSpec, w_ih: TensorSpec, w_hh: TensorSpec, has_biases: bool, backward: bool = False) -> Cost:
    """One layer of an LSTM in one direction; backward, twice the MACs."""
    return (layers_backward if backward else layers)(x, (w_ih, w_hh), LSTM, has_biases)


@HANDLES.add("quantized_lstm_cell quantized::quantized_lstm_cell_dynamic", cell=LSTM)
@HANDLES.add("quantized_gru_cell quantized::quantized_gru_cell_dynamic", cell=GRU)
@HANDLES.add("quantized_rnn_tanh_cell quantized::quantized_rnn_tanh_cell_dynamic", cell=TANH)
@HANDLES.add("quantized_rnn_relu_cell quantized::quantized_rnn_relu_cell_dynamic", cell=RELU)
def quantized_cell(x: TensorSpec, out: TensorSpec, cell: Cell) -> Cost:
    """One step of the float layer, with biases."""
    # (batch, input) -> (batch, hidden)
    hidden = out.shape[-1]
    return layers(x, [TensorSpec((cell.gates * hidden, width)) for width in (x.shape[-1], hidden)], cell, True)


@HANDLES.add("_thnn_fused_lstm_cell", cell=LSTM)
@HANDLES.add("_thnn_fused_gru_cell", cell=GRU)
def fused_gates(out: TensorSpec, cell: Cell, input_bias: TensorSpec | None = None) -> Cost:
    """The biases and the cell's flops per hidden unit; the two products run before it."""
    return Cost(flops=(cell.forward + 2 * cell.gates * (input_bias is not None)) * out.numel, category="recurrent")


@HANDLES.add("_thnn_fused_lstm_cell_backward _thnn_fused_lstm_cell_backward_impl", cell=LSTM)
@HANDLES.add("_thnn_fused_gru_cell_backward", cell=GRU)
def fused_gates_backward(x: TensorSpec, cell: Cell, has_bias: bool) -> Cost:
    """The cell's backward flops per hidden unit, and 1 per gate for the biases."""
    return Cost(flops=(cell.backward + cell.gates * has_bias) * x.numel, category="recurrent")
