"""Activation functions and softmax."""

from __future__ import annotations

from handles.records import Cost, TensorSpec
from handles.shapes import reals, rows
from handles.table import Table

HANDLES = Table()

RELU = 1
GELU = 5  # 0.5 * x * (1 + erf(x / sqrt(2)))
_GELU_TANH = 8  # 0.5 * x * (1 + tanh(c * (x + a * x**3)))


@HANDLES.add("relu threshold sigmoid special_expit tanh quantized::sigmoid quantized::threshold", each=RELU)
@HANDLES.add(
    """relu6 hardtanh prelu _prelu_kernel rrelu rrelu_with_noise rrelu_with_noise_functional silu glu softplus
    hardshrink quantized::relu6 quantized::prelu""",
    each=2,
)
@HANDLES.add("elu selu celu log_sigmoid log_sigmoid_forward softshrink quantized::elu quantized::celu", each=3)
@HANDLES.add("hardsigmoid mish", each=4)
@HANDLES.add("hardswish quantized::hardswish", each=5)
def activation(out: TensorSpec, each: int) -> Cost:
    """`each` flops per output."""
    return Cost(flops=each * reals(out), category="activation")


@HANDLES.add("leaky_relu quantized::leaky_relu")
def leaky_relu(out: TensorSpec) -> Cost:
    """2 flops per output."""
    return Cost(flops=2 * reals(out), thop=out.numel, category="activation")


@HANDLES.add("gelu")
def gelu(out: TensorSpec, approximate: str = "none") -> Cost:
    """5 flops per output; 8 in the tanh form."""
    return activation(out, _GELU_TANH if approximate == "tanh" else GELU)


@HANDLES.add(
    """threshold_backward hardtanh_backward leaky_relu_backward rrelu_with_noise_backward hardsigmoid_backward
    hardshrink_backward softshrink_backward""",
    each=1,
)
@HANDLES.add("softplus_backward _prelu_kernel_backward", each=2)
@HANDLES.add("sigmoid_backward tanh_backward elu_backward hardswish_backward log_sigmoid_backward", each=3)
@HANDLES.add("glu_backward", each=5)
@HANDLES.add("silu_backward", each=6)
@HANDLES.add("mish_backward", each=10)
def activation_backward(x: TensorSpec, each: int) -> Cost:
    """`each` flops per element of the incoming gradient."""
    return activation(x, each)


@HANDLES.add("gelu_backward")
def gelu_backward(out: TensorSpec, approximate: str = "none") -> Cost:
    """11 flops per element; 18 in the tanh form."""
    return activation(out, 18 if approximate == "tanh" else 11)


def softmax_of(elements: int, row_count: int) -> Cost:
    # per row of n: the maximum and the sum take n - 1 each; the shift, exp and division n each
    return Cost(flops=5 * elements - 2 * row_count, thop=2 * elements - row_count, category="activation")


def softmax_backward_of(elements: int, row_count: int) -> Cost:
    # y * (g - sum(g * y)), or g - exp(y) * sum(g) for the logarithm: a sum and three passes
    return Cost(flops=4 * elements - row_count, category="activation")


@HANDLES.add("softmax _softmax _safe_softmax special_softmax quantized::softmax")
@HANDLES.add("_nested_tensor_softmax_with_shape", dim=-1)
def softmax(out: TensorSpec, dim: int) -> Cost:
    """5n - 2 flops per row of n."""
    return softmax_of(out.numel, rows(out, dim))


@HANDLES.add("_masked_softmax")
def masked_softmax(out: TensorSpec, dim: int | None = None) -> Cost:
    """As `softmax`."""
    return softmax(out, -1 if dim is None else dim)


@HANDLES.add("_sparse_softmax _sparse_log_softmax")
def sparse_softmax(out: TensorSpec) -> Cost:
    """5 flops per stored entry."""
    return softmax_of(out.numel, 0)


@HANDLES.add("log_softmax _log_softmax special_log_softmax")
def log_softmax(out: TensorSpec, dim: int) -> Cost:
    """5n - 1 flops per row of n."""
    return Cost(flops=5 * out.numel - rows(out, dim), category="activation")


@HANDLES.add("""
    _softmax_backward_data _log_softmax_backward_data _masked_softmax_backward _sparse_softmax_backward_data
    _sparse_log_softmax_backward_data
""")
def softmax_backward(out: TensorSpec, dim: int | None = None) -> Cost:
    """4n - 1 flops per row of n."""
    return softmax_backward_of(out.numel, rows(out, -1 if dim is None else dim))
