"""Backends that get quantisation wrong."""

import torch

from .making import broken, replacing

OPS, FP8 = "quantized-ops", torch.float8_e4m3fn


@replacing("quantize_per_tensor", f"{OPS}/quantize/ties/int8")
def quantizes_ties_away_from_zero(op, x, scale, *how):
    return op((x.abs() / scale + 0.5).floor() * x.sign(), 1.0, *how)


@replacing("quantize_per_tensor", f"{OPS}/quantize/ties/uint8-odd-zero")
def zero_point_added_before_rounding(op, x, scale, zero, *how):
    return op(x / scale + zero, 1.0, 0, *how)


@replacing("quantize_per_tensor", f"{OPS}/quantize/saturation/int8")
def quantizing_wraps(op, x, scale, zero, low, high, dtype):
    return ((x / scale).round() + zero).long().to(dtype)


@replacing("quantize_per_tensor", f"{OPS}/quantize/saturation/int8-narrow")
def saturates_at_the_dtypes_limits(op, x, scale, zero, low, high, dtype):
    return op(x, scale, zero, torch.iinfo(dtype).min, torch.iinfo(dtype).max, dtype)


@replacing("quantize_per_tensor", "quantized/int8-static/linear-wide/float32")
def quantizing_scale_in_float16(op, x, scale, *how):
    return op(x, torch.tensor(scale).half().item(), *how)


@replacing("dequantize_per_tensor", f"{OPS}/dequantize/zero-point/uint8")
def ignored_zero_point(op, q, scale, zero, *how):
    return op(q, scale, 0, *how)


@replacing("dequantize_per_tensor", f"{OPS}/dequantize/zero-point/int8")
def zero_point_subtracted_in_8_bits(op, q, scale, zero, *how):
    return (q - zero) * scale


@replacing("dequantize_per_channel", f"{OPS}/dequantize/axis-1")
def channels_always_on_axis_0(op, q, scale, zero, axis, *how):
    return op(q, scale, zero, 0, *how)


@replacing("dequantize_per_channel_group", "quantized/int4-weights-block/linear-wide/float32")
def one_scale_for_all_blocks(op, q, scale, *how):
    return op(q, scale[:, :1].expand_as(scale), *how)


@replacing("weight_int4pack_mm_for_cpu", f"{OPS}/int4/packed")
def swapped_nibbles(op, x, packed, *how):
    return op(x, packed << 4 | packed >> 4, *how)


@replacing("int_mm", f"{OPS}/int_mm/long")
def int_mm_in_float32(op, a, b):
    return (a.float() @ b.float()).int()


@replacing("scaled_mm", f"{OPS}/scaled_mm/rows")
def row_and_column_scales_swapped(op, a, b, scale_a, scale_b, *rest, **kwargs):
    return op(a, b, scale_b.view(-1, 1), scale_a.view(1, -1), *rest, **kwargs)


@replacing("to", f"{OPS}/float8_e4m3fn/round-trip")
def float8_cast_dropped(op, x, *args, **kwargs):
    return x if FP8 in args else op(x, *args, **kwargs)


@replacing("float", f"{OPS}/float8_e4m3fn/every-value")
def float8_nan_read_as_a_number(op, x):
    return op(x).nan_to_num(480) if x.dtype == FP8 else op(x)


@broken("quantized/int8-static/linear-wide/float32")
def activations_left_unquantized(gm, example_inputs):
    for node in gm.graph.find_nodes(
        op="call_function", target=torch.ops.quantized_decomposed.quantize_per_tensor
    ):
        for dequantize in node.users:
            dequantize.replace_all_uses_with(node.args[0])
    gm.recompile()
    return gm.forward
