"""The spellings of an operator's name, and the one key that they share in a report."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Any

_CACHED = 4096
_PYTHON_OP = "prim::PythonOp."  # what follows is a class name, not an overload
_SPELLING = re.compile(r"(?:torch\.ops\.)?(?:(\w+)(?:::|\.))?(\w+)(?:\.\w+)?")
_OVERLOADS = ("default", "Tensor", "Scalar")  # so that "mm.default" is not read as a namespace and a name


def normalise(name: Any) -> str:
    """``namespace::name`` from any spelling of an operator, or from one of torch's operator objects."""
    return _parse(name if isinstance(name, str) else _name_of(name))


@lru_cache(maxsize=_CACHED)
def _parse(text: str) -> str:
    if text.startswith(_PYTHON_OP):
        return text
    match = _SPELLING.fullmatch(text.strip())
    if match is None:
        raise ValueError(f"{text!r} is not an operator's name; write it like 'aten::mm' or 'mylib::op'")
    namespace, name = match.groups()
    if namespace and name in _OVERLOADS and "::" not in text:
        namespace, name = None, namespace
    return f"{namespace or 'aten'}::{name}"


def _name_of(operator: Any) -> str:
    if not isinstance(operator, type):
        if hasattr(operator, "overloads"):  # torch.ops.mylib.op
            return str(operator)
        if hasattr(operator, "namespace") and callable(getattr(operator, "name", None)):  # an overload, or higher-order
            return f"{operator.namespace}::{operator.name().rpartition('::')[2]}"
        if hasattr(operator, "register_fake") and (found := re.search(r"\w+::\w+", repr(operator))):  # @custom_op
            return found.group()
    raise TypeError(f"an operator is named by a string such as 'mylib::op' or by torch.ops.mylib.op, not {operator!r}")


def out_of_place(name: str) -> str:
    """``aten::add`` for ``aten::add_``; any other name as it is."""
    return name[:-1] if name.endswith("_") and not name.endswith("__") else name


_OURS = "aten quantized _quantized onednn mkldnn mkl sparse torch_nn torch_attn torchvision higher_order".split()

# Kernels of one operation, by a pattern for the bare name. The first that fits decides.
_KERNELS = (
    (r"deform_conv2d", "deform_conv2d"),
    (r"(^|_)q?conv(olution|\dd|_|$)(?!.*pack)", "conv"),
    (r"scaled_dot|(flash|efficient|cudnn)_attention|varlen_attn", "scaled_dot_product_attention"),
    (r"batch_norm", "batch_norm"),
    (r"(^|_)q?linear(_|$)(?!.*(prepack$|prepack_|unpack|combination))", "linear"),
    (r"grid_sampler", "grid_sampler"),
    (r"affine_grid", "affine_grid_generator"),
    (r"embedding_bag", "embedding_bag"),
    (r"^_?embedding(?!_renorm)", "embedding"),
    (r"weight_norm", "weight_norm"),
    (r"nll_loss(2d|_nd|_forward|_backward)", "nll_loss"),
    (r"log_softmax", "log_softmax"),
    (r"softmax", "softmax"),
    (r"dropout", "dropout"),
    (r"lstm_cell", "lstm_cell"),
    (r"gru_cell", "gru_cell"),
    (r"lstm|mkldnn_rnn_layer(_backward)?$", "lstm"),
    (r"(cudnn|miopen)_rnn(_backward)?$", "rnn"),
)
_DECORATION = re.compile(
    r"^_*(native_|special_|mkldnn_|quantized_|fused_|unsafe_)?"
    r"|(_with_indices|_with_noise|_kernel)?(_forward|_backward(_data)?|_functional)?_*$"
)
_ALIASES = {
    "absolute": "abs",
    "and": "bitwise_and",
    "arccos": "acos",
    "arccosh": "acosh",
    "arcsin": "asin",
    "arcsinh": "asinh",
    "arctan": "atan",
    "arctan2": "atan2",
    "arctanh": "atanh",
    "clip": "clamp",
    "concat": "cat",
    "concatenate": "cat",
    "divide": "div",
    "expit": "sigmoid",
    "fix": "trunc",
    "gammaln": "lgamma",
    "ger": "outer",
    "greater": "gt",
    "greater_equal": "ge",
    "iand": "bitwise_and",
    "ilshift": "bitwise_left_shift",
    "ior": "bitwise_or",
    "irshift": "bitwise_right_shift",
    "ixor": "bitwise_xor",
    "less": "lt",
    "less_equal": "le",
    "linalg_matmul": "matmul",
    "local_scalar_dense": "item",
    "lshift": "bitwise_left_shift",
    "multiply": "mul",
    "negative": "neg",
    "not_equal": "ne",
    "or": "bitwise_or",
    "psi": "digamma",
    "rshift": "bitwise_right_shift",
    "rsub": "sub",
    "subtract": "sub",
    "to_copy": "to",
    "trilinear": "bilinear",
    "true_divide": "div",
    "type_as": "to",
    "xor": "bitwise_xor",
}


@lru_cache(maxsize=_CACHED)
def operator_key(name: str) -> str:
    """The key of an operator in ``by_operator``: one for all its spellings and kernels, forward and backward."""
    namespace, _, bare = name.rpartition("::")
    if namespace not in (*_OURS, ""):
        return out_of_place(bare)
    if bare == "threshold_backward":  # autograd's name for ReLU's gradient
        return "relu"
    for pattern, key in _KERNELS:
        if re.search(pattern, bare):
            return key
    bare = _DECORATION.sub("", bare)
    return _ALIASES.get(bare, bare)


_WHOLES = (
    (r"(quantized_)?(lstm|gru|rnn_tanh|rnn_relu)(_cell)?", "recurrent"),
    (r"scaled_dot_product_attention(_math)?|flex_attention", "attention"),
    (r"(adaptive_|fractional_)?(avg|max|lp)_pool\dd(_with_indices)?", "pooling"),
    (r"(fused_)?(batch|layer|group|instance|rms|local_response)_norm", "norm"),
    (r"interpolate|upsample(_\w+)?|grid_sampler?(_\dd)?|affine_grid(_generator)?", "resample"),
    (
        r"(log_)?softmax|softmin|softsign|softplus|(tanh|soft|hard)shrink|hard(tanh|sigmoid|swish)|log_?sigmoid"
        r"|(leaky_|p|r)?relu6?|[cgs]?elu|silu|mish|glu",
        "activation",
    ),
)


@lru_cache(maxsize=_CACHED)
def category_within(function_name: str) -> str | None:
    """The category that the pieces of a torch function keep when it is decomposed; None if each has its own."""
    bare = function_name.rpartition("::")[2].strip("_")
    return next((category for pattern, category in _WHOLES if re.fullmatch(pattern, bare)), None)
