"""The ops whose rounding a backend may change: those that sum many terms, and those that quantise.

They are listed by name, since not every supported release of torch has them all.
"""

from typing import Any


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


MATRIX_MULTIPLIES = _names("mm bmm addmm addbmm baddbmm")
CONVOLUTIONS = _names(
    """
    convolution convolution_backward _convolution convolution_overrideable
    convolution_backward_overrideable cudnn_convolution cudnn_convolution_add_relu
    cudnn_convolution_relu cudnn_convolution_transpose miopen_convolution mkldnn_convolution
    """
)
_ATTENTION = _names(
    """
    scaled_dot_product_attention _scaled_dot_product_attention_math flex_attention
    _scaled_dot_product_cudnn_attention _scaled_dot_product_efficient_attention
    _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu
    _scaled_dot_product_fused_attention_overrideable _cudnn_attention_forward
    _efficient_attention_forward _flash_attention_forward _native_multi_head_attention
    _transformer_encoder_layer_fwd _scaled_dot_product_cudnn_attention_backward
    _scaled_dot_product_efficient_attention_backward _scaled_dot_product_flash_attention_backward
    _scaled_dot_product_flash_attention_for_cpu_backward
    _scaled_dot_product_fused_attention_overrideable_backward
    """
)
_RECURRENT = _names(
    """
    gru lstm rnn_relu rnn_tanh gru_cell lstm_cell rnn_relu_cell rnn_tanh_cell _cudnn_rnn miopen_rnn
    mkldnn_rnn_layer _thnn_fused_gru_cell _thnn_fused_lstm_cell _cudnn_rnn_backward
    miopen_rnn_backward mkldnn_rnn_layer_backward
    """
)
_QUANTIZED_MATMULS = _names(
    "_int_mm _scaled_mm _weight_int8pack_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu"
)
# Everything that sums products, and so may use TF32 or a half-precision accumulator.
MATMULS = (
    MATRIX_MULTIPLIES
    | CONVOLUTIONS
    | _ATTENTION
    | _RECURRENT
    | _QUANTIZED_MATMULS
    | _names(
        "mv addmv dot vdot linear _trilinear cdist _cdist_forward _cdist_backward _euclidean_dist"
    )
)

SUMS = _names(
    """
    sum nansum cumsum mean var var_mean std std_mean trace avg_pool1d avg_pool2d avg_pool3d
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d
    _adaptive_avg_pool3d avg_pool2d_backward avg_pool3d_backward _adaptive_avg_pool2d_backward
    _adaptive_avg_pool3d_backward
    """
)

SOFTMAXES = _names(
    """
    softmax log_softmax _softmax _log_softmax _safe_softmax _masked_softmax _softmax_backward_data
    _log_softmax_backward_data
    """
)
_CENTRING_NORMS = _names("layer_norm native_layer_norm group_norm native_group_norm")
# Their sixth argument says whether they use the batch's own statistics. Instance norm calls them.
_BATCH_NORMS = _names("native_batch_norm cudnn_batch_norm miopen_batch_norm")
_OTHER_NORMS = _names(
    """
    norm linalg_norm linalg_vector_norm linalg_matrix_norm _foreach_norm rms_norm _fused_rms_norm
    _weight_norm_interface instance_norm batch_norm native_batch_norm cudnn_batch_norm
    miopen_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training _batch_norm_no_update _batch_norm_with_update
    _batch_norm_with_update_functional native_batch_norm_backward cudnn_batch_norm_backward
    miopen_batch_norm_backward batch_norm_backward native_group_norm_backward
    native_layer_norm_backward _fused_rms_norm_backward _weight_norm_interface_backward
    """
)
_LOSSES = _names(
    """
    _ctc_loss _cudnn_ctc_loss cross_entropy_loss huber_loss l1_loss mse_loss multi_margin_loss
    multilabel_margin_loss_forward nll_loss_forward nll_loss2d_forward smooth_l1_loss
    soft_margin_loss _ctc_loss_backward
    """
)
SCANS = _names("cumsum cumprod")
# A product is a sum of logarithms, and its relative error grows in the same way.
_OTHER_SUMS = _names("logsumexp prod cumprod")
CONTAIN_A_SUM = SOFTMAXES | _CENTRING_NORMS | _OTHER_NORMS | _LOSSES | _OTHER_SUMS

# In a quantised model, these round their first argument to a grid. So does a cast to float8.
QUANTIZERS = _names(
    """
    round quantize_per_tensor quantize_per_channel quantize_per_channel_group quantize_per_token
    fake_quantize_per_tensor_affine_cachemask fake_quantize_per_channel_affine_cachemask
    _fake_quantize_per_tensor_affine_cachemask_tensor_qparams quantize_affine_float8_non_decomposed
    """
)


def is_quantized(op: Any) -> bool:
    """Whether only a quantised model would run this op."""
    name, namespace = name_of(op), getattr(op, "namespace", "")
    is_atens = name in _QUANTIZED_MATMULS or "fake_quantize" in name
    return is_atens or namespace in ("quantized_decomposed", "torchao")


def is_torchao(kind: type) -> bool:
    """Whether this is the class of one of torchao's quantised tensors."""
    return kind.__module__.startswith("torchao.")


def subtracts_its_mean(name: str, args: Any) -> bool:
    """Whether an op subtracts a mean that it has summed, which magnifies the error of that sum."""
    return name in _CENTRING_NORMS or (name in _BATCH_NORMS and args[5])


def name_of(op: Any) -> str:
    """An op's name without its overload: `sum` for `aten.sum.dim_IntList`."""
    return str(op.__name__.partition(".")[0])
