import pytest

from handles.names import category_within, operator_key
from handles.table import qualify

KEYS = {
    "conv": """conv1d conv2d _convolution _convolution_mode convolution conv_transpose2d convolution_backward
        cudnn_convolution quantized::conv2d_relu onednn::qconv_pointwise""",
    "deform_conv2d": "torchvision::deform_conv2d torchvision::_deform_conv2d_backward",
    "linear": "linear linear_backward quantized::linear_dynamic onednn::qlinear_pointwise",
    "bilinear": "bilinear _trilinear",
    "addmm": "addmm addmm_",
    "matmul": "matmul linalg_matmul quantized::matmul",
    "batch_norm": """batch_norm native_batch_norm cudnn_batch_norm _native_batch_norm_legit_no_training
        native_batch_norm_backward""",
    "layer_norm": "layer_norm native_layer_norm native_layer_norm_backward",
    "rms_norm": "rms_norm _fused_rms_norm _fused_rms_norm_backward",
    "scaled_dot_product_attention": """scaled_dot_product_attention _scaled_dot_product_flash_attention_for_cpu
        _scaled_dot_product_cudnn_attention_backward _flash_attention_forward _efficient_attention_backward""",
    "flex_attention": "higher_order::flex_attention higher_order::flex_attention_backward",
    "softmax": "softmax _softmax _safe_softmax _softmax_backward_data",
    "log_softmax": "log_softmax special_log_softmax _log_softmax_backward_data",
    "max_pool2d": "max_pool2d max_pool2d_with_indices max_pool2d_with_indices_backward",
    "adaptive_avg_pool2d": "adaptive_avg_pool2d _adaptive_avg_pool2d _adaptive_avg_pool2d_backward",
    "upsample_linear1d": "upsample_linear1d upsample_linear1d_backward",
    "upsample_bilinear2d": "upsample_bilinear2d upsample_bilinear2d_backward",
    "grid_sampler": "grid_sampler grid_sampler_2d cudnn_grid_sampler grid_sampler_3d_backward",
    "lstm": "lstm mkldnn_rnn_layer_backward quantized_lstm",
    "relu": "relu relu_ threshold_backward",
    "sub": "sub sub_ subtract rsub",
    "div": "div true_divide_ divide",
    "bitwise_and": "bitwise_and __and__ __iand__",
    "to": "to _to_copy type_as",
    "my_conv": "mylib::my_conv mylib::my_conv_",
    "PythonOp.Scale": "prim::PythonOp.Scale",
}


@pytest.mark.parametrize("key", KEYS)
def test_spellings_share_a_key(key):
    assert {operator_key(name) for name in qualify(KEYS[key])} == {key}


@pytest.mark.parametrize(
    ("category", "functions"),
    [
        ("recurrent", "lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell"),
        ("attention", "scaled_dot_product_attention"),
        ("pooling", "adaptive_avg_pool2d lp_pool1d max_pool1d"),
        ("norm", "instance_norm rms_norm local_response_norm"),
        ("resample", "interpolate upsample_bilinear2d grid_sample"),
        ("activation", "silu_ softsign relu6"),
        (None, "linear norm einsum multi_head_attention_forward"),
    ],
)
def test_the_category_that_pieces_keep(category, functions):
    assert {category_within(name) for name in functions.split()} == {category}
