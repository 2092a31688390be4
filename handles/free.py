"""Free operators: those that do no floating-point arithmetic."""

from __future__ import annotations

from handles import collectives
from handles.records import Cost
from handles.table import Table

HANDLES = Table()
FREE = Cost()

VIEWS = """
    view view_as _unsafe_view reshape reshape_as _reshape_alias flatten unflatten ravel squeeze unsqueeze expand
    expand_as broadcast_to broadcast_tensors permute transpose t numpy_T mT mH matrix_H adjoint movedim moveaxis
    swapaxes swapdims select slice narrow split split_with_sizes unsafe_split unsafe_split_with_sizes chunk
    unsafe_chunk tensor_split hsplit vsplit dsplit unbind unfold diagonal as_strided alias detach data lift lift_fresh
    contiguous atleast_1d atleast_2d atleast_3d meshgrid real imag view_as_real view_as_complex conj _conj _neg_view
    resolve_conj resolve_neg positive values indices _values _indices _lazy_clone _add_batch_dim _remove_batch_dim
    _nested_get_offsets _nested_get_lengths _nested_get_min_seqlen _nested_get_max_seqlen
    prims::view_of prims::broadcast_in_dim prims::collapse_view prims::split_dim prims::squeeze prims::transpose
    prims::as_strided
"""

BOOKKEEPING = """
    size stride dim numel storage_offset sym_size sym_stride sym_numel sym_storage_offset sym_is_contiguous
    is_contiguous is_complex is_conj is_neg is_floating_point is_signed is_inference is_leaf is_pinned is_same_size
    is_set_to is_coalesced is_nonzero get_device dense_dim sparse_dim _dimI _dimV _nnz _coalesced result_type
    promote_types can_cast _has_compatible_shallow_copy_type _has_same_storage_numel _shape_as_tensor _version
    output_nr requires_grad retain_grad retains_grad set set_data record_stream resize resize_as _resize_output
    item _local_scalar_dense Int Float Bool IntImplicit FloatImplicit ScalarImplicit len
    empty empty_like empty_strided empty_permuted empty_quantized new_empty new_empty_strided _efficientzerotensor
    _empty_affine_quantized _empty_per_channel_affine_quantized
    q_scale q_zero_point qscheme q_per_channel_axis q_per_channel_scales q_per_channel_zero_points
    _assert_async _assert_scalar _assert_tensor_metadata _functional_assert_async _functional_assert_scalar
    sym_constrain_range sym_constrain_range_for_size _functional_sym_constrain_range
    _functional_sym_constrain_range_for_size _make_dep_token _print _linalg_check_errors
    _validate_compressed_sparse_indices _fused_sdp_choice _use_cudnn_ctc_loss _use_miopen_ctc_loss
    _cudnn_init_dropout_state _nested_get_jagged_dummy _nested_get_ragged_idx _nested_tensor_size
    _nested_tensor_strides _nested_tensor_storage_offsets _nested_compute_contiguous_strides_offsets
    _nested_tensor_from_mask_left_aligned
    profiler::_record_function_enter profiler::_record_function_enter_new profiler::_record_function_exit
    prim::Constant prim::ListConstruct prim::ListUnpack prim::TupleConstruct prim::TupleUnpack prim::DictConstruct
    prim::GetAttr prim::NumToTensor prim::device prim::dtype prim::layout prim::data
    prims::_make_token prims::_sink_tokens inductor::resize_storage_bytes
    _c10d_functional::wait_tensor _c10d_functional::_wrap_tensor_autograd c10d::barrier c10d::monitored_barrier
"""

CASTS = """
    to _to_copy type_as _autocast_to_reduced_precision _autocast_to_full_precision
    prims::convert_element_type prims::device_put quantized_decomposed::convert_element_type
"""

FILLS = """
    zeros ones full eye arange range linspace logspace scalar_tensor tril_indices triu_indices fft_fftfreq
    fft_rfftfreq bartlett_window blackman_window hamming_window hann_window kaiser_window
    zeros_like ones_like full_like new_zeros new_ones new_full _new_zeros_with_same_feature_meta fill zero
    rand randn randint randperm rand_like randn_like randint_like random uniform normal_functional cauchy exponential
    geometric log_normal prims::iota
"""

GATHERS = """
    embedding index _unsafe_index _unsafe_masked_index index_select gather take take_along_dim masked_select
    narrow_copy slice_copy select_copy quantized::embedding_byte quantized::embedding_4bit
"""


@HANDLES.add(VIEWS)
def view() -> Cost:
    """Views."""
    return FREE


@HANDLES.add(BOOKKEEPING)
def bookkeeping() -> Cost:
    """Sizes, allocation, assertions and other bookkeeping."""
    return FREE


@HANDLES.add(CASTS)
@HANDLES.add(GATHERS)
@HANDLES.add("""
    clone copy _copy_from _copy_from_and_resize _reshape_copy lift_fresh_copy _pin_memory cat concat concatenate
    stack _stack hstack vstack dstack _chunk_cat block_diag repeat tile repeat_interleave roll flip rot90 tril triu
    split_with_sizes_copy
    diag_embed fill_diagonal complex pixel_shuffle pixel_unshuffle channel_shuffle native_channel_shuffle im2col
    pad constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
    replication_pad3d where masked_fill masked_scatter masked_scatter_backward index_copy index_fill nan_to_num
    slice_scatter select_scatter diagonal_scatter as_strided_scatter slice_backward select_backward
    diagonal_backward _nested_select_backward _nested_sum_backward _sparse_sum_backward one_hot lu_unpack
    max_unpool2d max_unpool3d _pack_padded_sequence _pad_packed_sequence pad_sequence _cudnn_rnn_flatten_weight
    to_dense _to_dense _to_sparse _to_sparse_csr _to_sparse_csc _to_sparse_bsr _to_sparse_bsc coalesce _coalesce
    sparse_coo_tensor sparse_compressed_tensor _sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors
    _sparse_compressed_tensor_with_dims sparse_mask _sparse_mask_projection sparse_resize sparse_resize_and_clear
    resize_as_sparse copy_sparse_to_sparse _spdiags _convert_indices_from_coo_to_csr
    _convert_indices_from_csr_to_coo _to_sparse_semi_structured _cslt_compress
    to_padded_tensor _nested_from_padded _nested_from_padded_tensor _nested_from_padded_and_nested_example
    _nested_tensor_from_mask _nested_tensor_from_tensor_list _jagged_to_padded_dense_forward
    _padded_dense_to_jagged_forward to_mkldnn _mkldnn_reshape _mkldnn_transpose mkldnn_reorder_conv2d_weight
    mkldnn_reorder_conv3d_weight _foreach_copy _foreach_clone _foreach_zero quantized::cat prims::clone prims::cat
""")
def movement() -> Cost:
    """Copies, casts, padding, look-ups and selection."""
    return FREE


@HANDLES.add(FILLS)
@HANDLES.add("""
    normal bernoulli multinomial poisson binomial _standard_gamma _sample_dirichlet _philox_key_fold_in
    _philox_key_split _philox_normal _philox_uniform
""")
def creation() -> Cost:
    """Constants and random numbers."""
    return FREE


@HANDLES.add("""
    eq ne lt le gt ge greater greater_equal less less_equal not_equal equal isclose allclose isin isnan isinf isfinite
    isposinf isneginf isreal signbit logical_and logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor
    bitwise_not bitwise_left_shift bitwise_right_shift __and__ __or__ __xor__ __lshift__ __rshift__ __iand__ __ior__
    __ixor__ __ilshift__ __irshift__ all any _is_all_true _is_any_true count_nonzero nonzero nonzero_static
    nonzero_numpy argwhere argmax argmin sort argsort msort topk kthvalue median nanmedian mode searchsorted bucketize
    _unique _unique2 unique_dim unique_consecutive unique_dim_consecutive histc histogram hash_tensor
    _histogramdd_bin_edges _histogramdd_from_bin_cts _histogramdd_from_bin_tensors gcd lcm heaviside
""")
def logic() -> Cost:
    """Comparisons, logic, sorting, searching and counting."""
    return FREE


@HANDLES.add("""
    quantize_per_tensor quantize_per_tensor_dynamic quantize_per_channel dequantize int_repr
    _make_per_tensor_quantized_tensor _make_per_channel_quantized_tensor _choose_qparams_per_tensor
    fake_quantize_per_tensor_affine fake_quantize_per_channel_affine fake_quantize_per_tensor_affine_cachemask
    fake_quantize_per_channel_affine_cachemask _fake_quantize_per_tensor_affine_cachemask_tensor_qparams
    _fake_quantize_learnable_per_tensor_affine _fake_quantize_learnable_per_tensor_affine_backward
    _fake_quantize_learnable_per_channel_affine _fake_quantize_learnable_per_channel_affine_backward
    fused_moving_avg_obs_fake_quant _fused_moving_avg_obs_fq_helper _fused_moving_avg_obs_fq_helper_functional
    _convert_weight_to_int4pack _convert_weight_to_int4pack_for_cpu _dyn_quant_pack_4bit_weight
    quantized::linear_prepack quantized::linear_prepack_fp16 quantized::linear_unpack quantized::linear_unpack_fp16
    quantized::conv1d_prepack quantized::conv2d_prepack quantized::conv3d_prepack quantized::conv1d_unpack
    quantized::conv2d_unpack quantized::conv3d_unpack quantized::embedding_bag_prepack quantized::embedding_bag_unpack
    quantized::dropout onednn::qlinear_prepack onednn::qconv_prepack onednn::linear_prepack_fp16
    quantized_decomposed::quantize_per_tensor quantized_decomposed::dequantize_per_tensor
    quantized_decomposed::quantize_per_channel quantized_decomposed::dequantize_per_channel
    quantized_decomposed::quantize_per_channel_group quantized_decomposed::dequantize_per_channel_group
    quantized_decomposed::quantize_per_token quantized_decomposed::dequantize_per_token
    quantized_decomposed::choose_qparams quantized_decomposed::choose_qparams_symmetric
    quantized_decomposed::choose_qparams_per_token quantized_decomposed::choose_qparams_per_token_asymmetric
    quantized_decomposed::fake_quant_per_channel
""")
def quantization() -> Cost:
    """Quantizing, real or simulated, and weight packing: changes of format, like a cast."""
    return FREE


@HANDLES.add(" ".join(collectives.NAMES))
def communication() -> Cost:
    """Communication between processes."""
    return FREE
