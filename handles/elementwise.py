"""Element-wise arithmetic."""

from __future__ import annotations

from typing import Any

from handles.names import out_of_place
from handles.records import Cost, Op, TensorSpec
from handles.shapes import is_complex, reals
from handles.table import Table

HANDLES = Table()

_UNARY = """
    neg reciprocal sqrt rsqrt pow exp expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh erf erfc lgamma
    floor ceil round trunc frac sign
"""
_BOUNDS = "maximum minimum clamp_min clamp_max"


@HANDLES.add(_UNARY)
@HANDLES.add(_BOUNDS)
@HANDLES.add("""
    negative fix sgn exp2 erfinv atan2 asinh acosh atanh arccos arccosh arcsin arcsinh arctan arctan2 arctanh digamma
    fmax fmin fmod remainder floor_divide copysign deg2rad rad2deg angle float_power _standard_gamma_grad
    _dirichlet_grad
""")
@HANDLES.add("logit xlogy special_xlog1py special_entr ldexp polar", each=2)
@HANDLES.add("lerp sinc", each=3)
@HANDLES.add("hypot logit_backward", each=4)
@HANDLES.add("logaddexp logaddexp2", each=6)
def pointwise(op: Op, each: int = 1) -> Cost:
    """`each` flops per output, 1 unless stated."""
    return Cost(flops=each * reals(op.outputs[0]) if op.outputs else 0)


@HANDLES.add("add sub subtract rsub")
def add(out: TensorSpec, alpha: complex = 1) -> Cost:
    """1 flop per output, 2 if `alpha` is not 1."""
    return Cost(flops=(1 + (alpha != 1)) * reals(out))


@HANDLES.add("mul multiply", a="self", b="other")
@HANDLES.add("square", a="self", b="self")
def multiply(out: TensorSpec, a: Any = None, b: Any = None) -> Cost:
    """1 flop per output; 6 if both factors are complex."""
    return Cost(flops=6 * out.numel if is_complex(a) and is_complex(b) else reals(out))


@HANDLES.add("div divide true_divide")
def divide(out: TensorSpec, other: Any = None) -> Cost:
    """1 flop per output; 11 if the divisor is complex."""
    # a * conj(b) is 6, |b|^2 is 3, and two real divisions
    return Cost(flops=11 * out.numel if is_complex(other) else reals(out))


@HANDLES.add("abs absolute")
def magnitude(x: TensorSpec) -> Cost:
    """1 flop per element; 4 if it is complex."""
    return Cost(flops=4 * x.numel if is_complex(x) else reals(x))


@HANDLES.add("addcmul addcdiv")
def add_product(out: TensorSpec, value: complex = 1) -> Cost:
    """2 flops per output, 3 if `value` is not 1."""
    return Cost(flops=(2 + 2 * is_complex(out) + (value != 1)) * reals(out))


@HANDLES.add("clamp clip quantized::clamp", low="min", high="max")
def clamp(out: TensorSpec, low: Any = None, high: Any = None) -> Cost:
    """1 flop per output for each bound."""
    if low is None and high is None:  # torch refuses such a call, so the bounds were lost on the way
        raise ValueError("the cost depends on the arguments 'min' and 'max', whose values are not known")
    return Cost(flops=((low is not None) + (high is not None)) * reals(out))


@HANDLES.add("""
    quantized::add quantized::mul quantized::add_scalar quantized::mul_scalar quantized::cat_relu _quantized::add
    onednn::qadd onednn::qmul
""")
@HANDLES.add(
    """quantized::add_relu quantized::mul_relu quantized::add_scalar_relu quantized::mul_scalar_relu onednn::qadd_relu
    _add_relu""",
    each=2,
)
def quantized(out: TensorSpec, each: int = 1) -> Cost:
    """`each` flops per output, 1 unless stated, whatever type holds the result."""
    return Cost(flops=each * out.numel)


DROPOUTS = "dropout feature_dropout alpha_dropout feature_alpha_dropout"


@HANDLES.add("dropout feature_dropout")
@HANDLES.add("alpha_dropout feature_alpha_dropout", each=2)
def dropout(out: TensorSpec, p: float, train: bool, each: int = 1) -> Cost:
    """In training, `each` flops per element to rescale it, 1 unless stated; else free."""
    return Cost(flops=each * reals(out) if train and p else 0)


@HANDLES.add("native_dropout _fused_dropout")
def dropout_kernel(out: TensorSpec, p: float, train: bool | None = None) -> Cost:
    """As `dropout`."""
    return dropout(out, p, train is not False)


HANDLES.add("native_dropout_backward _masked_scale")(pointwise)


@HANDLES.add("linalg_cross cross")
def cross(out: TensorSpec) -> Cost:
    """3 flops per output: two products and their difference."""
    return Cost(flops=14 * out.numel if is_complex(out) else 3 * reals(out))


def _listed(names: str) -> str:
    return " ".join(f"_foreach_{name}" for name in names.split())


@HANDLES.add(_listed(f"{_UNARY} {_BOUNDS} sigmoid tanh"), plain=True)
@HANDLES.add(_listed("add sub mul div abs addcmul addcdiv lerp"))
def for_each(op: Op, plain: bool = False) -> Cost:
    """The operator's cost on each tensor of the list."""
    rule = HANDLES["aten::neg" if plain else out_of_place(op.name).replace("_foreach_", "")]
    tensors = next(value for value in op.args.values() if isinstance(value, tuple))
    flops = 0
    for index, tensor in enumerate(tensors):
        args = {key: value[index] if isinstance(value, tuple) else value for key, value in op.args.items()}
        cost = rule(Op(op.name, (tensor,), (tensor,), args))
        flops += cost.flops if cost else 0
    return Cost(flops=flops)
