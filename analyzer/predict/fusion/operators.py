"""How Inductor treats the operators that need no rule of their own."""

from __future__ import annotations

from handles.table import qualify


def named(names: str) -> frozenset[str]:
    return frozenset(qualify(names))


# Element-wise, although torch does not tag all of them so.
ELEMENTWISE = named("""
    _to_copy clone copy lift_fresh_copy where masked_fill tril triu floor_divide rsub hardswish hardswish_backward
    hardsigmoid_backward hardtanh_backward leaky_relu_backward elu_backward mish_backward softplus_backward
    softshrink_backward hardshrink_backward log_sigmoid_forward log_sigmoid_backward _prelu_kernel
    _prelu_kernel_backward native_dropout_backward mse_loss_backward smooth_l1_loss_backward huber_loss_backward
    binary_cross_entropy_backward __and__ __or__ __xor__ __iand__ __ior__ __ixor__ __lshift__ __rshift__
    abs copysign mish threshold eq ne lt le gt ge soft_margin_loss_backward alias_copy view_copy expand_copy
    permute_copy transpose_copy t_copy squeeze_copy unsqueeze_copy
""")
# Their formulas name the input more than once.
REUSING = named("""
    silu gelu hardswish mish leaky_relu elu celu softplus _prelu_kernel silu_backward gelu_backward hardswish_backward
    mish_backward softplus_backward hardsigmoid_backward hardtanh_backward
""")
# These take only a shape from their operands.
CONSTANTS = named("""
    zeros ones full eye arange linspace scalar_tensor zeros_like ones_like full_like new_zeros new_ones new_full fill
    zero
""")
RANDOM = named("rand randn randint rand_like randn_like randint_like bernoulli")
ALLOCATIONS = named("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
REDUCTIONS = named("""
    sum nansum mean prod amax amin aminmax max min argmax argmin any all var std var_mean std_mean logsumexp norm
    linalg_vector_norm count_nonzero
""")
# Element-wise, and then a mean or a sum unless the caller asks for none.
LOSSES = named("mse_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits")
# Each element of the result is one of the first operand's, or a constant.
REARRANGEMENTS = named("""
    constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
    replication_pad3d roll flip repeat pixel_shuffle pixel_unshuffle channel_shuffle im2col slice_backward
    select_backward diagonal_backward slice_scatter select_scatter diagonal_scatter diag_embed glu glu_backward
    rot90 as_strided_scatter
""")
LOOKUPS = named("embedding index _unsafe_index index_select gather take narrow_copy")
# For each, how many elements make one of the result. None where that follows from the window or the sizes.
WINDOWS: dict[str, int | None] = {
    name: taps
    for names, taps in (
        ("upsample_nearest1d upsample_nearest2d upsample_nearest3d", 1),
        ("_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d", 1),
        ("upsample_linear1d", 2),
        ("upsample_bilinear2d grid_sampler_2d", 4),
        ("upsample_trilinear3d", 8),
        ("upsample_bicubic2d", 16),
        ("avg_pool2d avg_pool3d _adaptive_avg_pool2d adaptive_max_pool2d upsample_nearest2d_backward", None),
        ("max_pool2d_with_indices max_pool3d_with_indices avg_pool2d_backward avg_pool3d_backward", None),
    )
    for name in qualify(names)
}
SCATTERS = named("""
    index_put _index_put_impl _unsafe_index_put index_add index_copy scatter scatter_add scatter_reduce
""")
# They add a gradient into zeros, with atomic operations.
ACCUMULATIONS = named("""
    embedding_dense_backward max_pool2d_with_indices_backward upsample_bilinear2d_backward unfold_backward col2im
""")
# The host needs a value, or a size that depends on values.
GRAPH_BREAKS = named("""
    item _local_scalar_dense is_nonzero equal allclose nonzero masked_select _unique2 unique_dim unique_consecutive
    bincount
""")

# The scalar operations of those that take more than one or two, casts to float32 and back included.
COSTS = {
    name: cost
    for names, cost in (
        ("silu hardtanh clamp leaky_relu hardtanh_backward leaky_relu_backward native_dropout_backward", 5),
        ("sigmoid_backward tanh_backward _prelu_kernel", 5),
        ("gelu hardswish hardsigmoid mish elu softplus silu_backward hardsigmoid_backward", 10),
        ("gelu_backward hardswish_backward mish_backward elu_backward softplus_backward", 17),
    )
    for name in qualify(names)
}
