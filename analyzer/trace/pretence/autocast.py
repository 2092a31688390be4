"""CUDA's autocast. Torch's own casts only tensors that are really on a GPU."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from analyzer.trace.operators import Operator
from analyzer.trace.tensors import swap, tensors_in
from analyzer.trace.torch_internals.gpu_state import is_view

LOWER, FLOAT32, FLOAT32_RESULT, WIDEST, REFUSED = "lower", "float32", "float32 result", "widest", "refused"
# Every overload that any supported torch has a rule for. Whether the one at hand has is asked of its dispatcher.
_LISTS = {
    LOWER: """
        _convolution _convolution.deprecated convolution conv1d conv2d conv3d conv_tbc conv_transpose1d
        conv_transpose2d.input conv_transpose3d.input cudnn_convolution cudnn_convolution_transpose prelu addmm addmv
        addr addbmm baddbmm matmul einsum mm mv bmm linear linalg_vecdot linalg_multi_dot chain_matmul
        lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell _thnn_fused_lstm_cell _thnn_fused_gru_cell
        scaled_dot_product_attention _scaled_dot_product_flash_attention
    """,
    FLOAT32: """
        acos asin cosh sinh tan erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt softplus logsumexp
        pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor layer_norm native_layer_norm rms_norm group_norm
        norm.Scalar norm.ScalarOpt_dim frobenius_norm.dim nuclear_norm nuclear_norm.dim renorm linalg_matrix_sqrth
        dist pdist cdist cosine_similarity nll_loss nll_loss2d poisson_nll_loss kl_div l1_loss smooth_l1_loss huber_loss
        mse_loss cosine_embedding_loss hinge_embedding_loss margin_ranking_loss multilabel_margin_loss soft_margin_loss
        triplet_margin_loss multi_margin_loss binary_cross_entropy_with_logits
        upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d
        _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d _upsample_bilinear2d_aa upsample_trilinear3d
        upsample_bicubic2d _upsample_bicubic2d_aa
    """,
    FLOAT32_RESULT: """
        softmax.int log_softmax.int sum sum.dim_IntList prod prod.dim_int cumsum cumprod linalg_vector_norm
        linalg_matrix_norm linalg_matrix_norm.str_ord
    """,
    WIDEST: "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add",
    REFUSED: "binary_cross_entropy",
}
RULES = {name: rule for rule, names in _LISTS.items() for name in names.split()}
# Torch has rules only for the pieces of these, which a shape rule or a meta kernel would skip.
BY_THEIR_PIECES = {
    **dict.fromkeys(("conv1d.padding", "conv2d.padding", "conv3d.padding"), LOWER),
    **dict.fromkeys(("square", "trace", "mvlgamma"), FLOAT32),
}
RULES.update(BY_THEIR_PIECES)


class Autocast:
    """Like torch, it keeps the cast of each weight until the outermost autocast block ends."""

    def __init__(self) -> None:
        self._casts: dict[int, tuple[Tensor, Tensor]] = {}

    def clear(self) -> None:
        self._casts.clear()

    def apply(self, rule: str, operator: Operator, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        """The arguments that the operator is to run with."""
        if rule == REFUSED:
            raise RuntimeError("binary_cross_entropy is unsafe to autocast on CUDA; use it with logits")
        if rule == FLOAT32_RESULT:
            if not _is_eligible(args[0]) or operator.bind(args, kwargs).get("dtype") is not None:
                return args, kwargs
            return args[: operator.parameters.index("dtype")], {**kwargs, "dtype": torch.float32}
        dtype = torch.get_autocast_dtype("cuda")
        has_float32 = any(x.dtype is torch.float32 and _is_eligible(x) for x in tensors_in((args, kwargs)))
        if rule == FLOAT32 or (rule == WIDEST and has_float32):
            dtype = torch.float32
        # Torch casts the last argument first, and the allocator's blocks follow from the order.
        cast = [swap(value, Tensor, lambda tensor: self.cast(tensor, dtype)) for value in reversed(args)]
        return tuple(reversed(cast)), swap(kwargs, Tensor, lambda tensor: self.cast(tensor, dtype))

    def cast(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if tensor.dtype is dtype or not _is_eligible(tensor):
            return tensor
        is_weight = tensor.dtype is torch.float32 and tensor.requires_grad and tensor.is_leaf and not is_view(tensor)
        if not (is_weight and dtype is torch.get_autocast_dtype("cuda") and torch.is_autocast_cache_enabled()):
            return tensor.to(dtype)
        if id(tensor) not in self._casts:
            with torch.enable_grad():  # a first use without gradients must not cut a later one off from the weight
                self._casts[id(tensor)] = tensor, tensor.to(dtype).requires_grad_()  # which matmul looks at
        return self._casts[id(tensor)][1]


def is_on_gpu(tensor: Tensor) -> bool:
    """A tensor that the model reaches outside itself is no stand-in yet, and is taken to be on the GPU."""
    return tensor.is_cuda or not hasattr(tensor, "standin_layout")


def _is_eligible(tensor: Tensor) -> bool:
    return is_on_gpu(tensor) and tensor.is_floating_point() and tensor.dtype is not torch.float64
