"""Linear layers with 8-bit operands, or with 4-bit weights."""

import functools
import operator
from typing import Any

import torch

from refcompiler.conversion.converters.linear import multiply
from refcompiler.conversion.library import INT4
from refcompiler.conversion.network import Network
from refcompiler.conversion.quantized_weight import QuantizedWeight
from refcompiler.conversion.value import Value
from refcompiler.ir import quantized
from refcompiler.support.registry import FLOATS, converter

_EXACT_TERMS = 256  # float32 holds a sum of this many products of two bytes exactly
_INT4_SAFE_INPUT = 16  # float16 holds a sum of 256 products of this and a 4-bit number


def _check_terms(x: torch.Tensor, *rest: Any) -> str | None:
    *_, dtype, _ = rest
    if dtype == torch.int32 and not isinstance(x.shape[1], int):
        return "an exact integer product needs a fixed number of terms"
    return None


@converter(quantized.LINEAR, check=_check_terms)
def quantized_linear(
    net: Network,
    x: Value,
    weight: Value,
    x_scale: Value | None,
    weight_scale: Value | None,
    bias: Value | None,
    dtype: torch.dtype,
    fast_accum: bool,
) -> Value:
    if dtype == torch.int32:
        return _exact_product(net, x, weight)
    if quantized.engine_multiplies(net.examples[0], net.examples[1], dtype):
        x, weight = (_as_dequantized(net, each, net.examples[0].dtype) for each in (x, weight))
    result = multiply(net, x.to(torch.float32), weight.to(torch.float32), transpose_right=True)
    for scale in (x_scale, weight_scale):
        result = result if scale is None else result * scale.to(torch.float32)
    return result if bias is None else result + bias.to(torch.float32)


def _as_dequantized(net: Network, x: Value, kind: torch.dtype) -> Value:
    if isinstance(x, QuantizedWeight):
        return x.dequantized(torch.float32)
    return net.dequantize(net.quantize(x, kind), torch.float32)


def _exact_product(net: Network, *operands: Value) -> Value:
    """TensorRT's matmuls give only floats, so a long sum is done in parts."""
    terms, parts = operands[0].dims[1], []
    for start in range(0, terms, _EXACT_TERMS):
        count = min(_EXACT_TERMS, terms - start)
        x, weight = (each.to(torch.float32).narrow(1, start, count) for each in operands)
        parts.append(multiply(net, x, weight, transpose_right=True).to(torch.int32))
    return functools.reduce(operator.add, parts)


@converter(quantized.INT4_LINEAR, dtypes=FLOATS, is_matmul=True)
def int4_linear(net: Network, x: Value, packed: Value, scale: Value, offset: Value | None) -> Value:
    outputs, groups = scale.dims
    is_widened = x.dtype == torch.float16 and net.settings.use_fp32_acc
    if (is_widened or x.dtype == torch.float32) and net.needs("int4-in-float32"):
        weight = _looked_up(net, packed, scale, offset)
        return multiply(net, x.widened(), weight, transpose_right=True)
    nibbles = net.layer("constant", (outputs, 2 * packed.dims[1]), packed.stored.view(INT4))
    weight = net.layer("dequantize", nibbles, scale, net.library.dtypes[x.dtype], axis=1)
    if offset is None:
        return _int4_product(net, x, weight)
    # TensorRT has no zero points. Adding `offset * sum(x)` for each group would make two large
    # terms cancel. So each group's mean is taken out of `x`, and multiplied by the sum of the true
    # weights. The offset is left with what rounding leaves of the mean, which is small.
    size = weight.dims[1] // groups
    grouped = x.reshape([x.shape[0], groups, size])
    mean = net.reduce("AVG", grouped.widened(), [-1], False).to(x.dtype)
    centred = grouped - mean.unsqueeze(-1)
    rest = net.reduce("SUM", centred.widened(), [-1], False).to(x.dtype)
    totals = (
        quantized.unpack(packed.stored).unflatten(1, (groups, size)).sum(2, dtype=torch.float32)
    )
    sums = totals * scale.stored + size * offset.stored.float()
    factors = Value(net, torch.cat([sums, offset.stored], 1)).to(x.dtype)
    correction = multiply(net, net.concatenate([mean, rest], 1), factors, transpose_right=True)
    return _int4_product(net, centred.reshape(x.shape), weight) + correction


def _looked_up(net: Network, packed: Value, scale: Value, offset: Value | None) -> Value:
    """A 4-bit weight in float32, from a table of the two values in each byte."""
    pairs = quantized.unpack(torch.arange(256, dtype=torch.uint8)[:, None]).float()
    outputs, terms = packed.dims[0], 2 * packed.dims[1]
    steps = Value(net, pairs).take(packed.to(torch.int32))
    weight = steps.reshape([*scale.dims, terms // scale.dims[1]]) * scale.widened().unsqueeze(2)
    weight = weight if offset is None else weight + offset.widened().unsqueeze(2)
    return weight.reshape([outputs, terms])


def _int4_product(net: Network, x: Value, weight: Value) -> Value:
    excess = None
    if x.dtype == torch.float16 and net.needs("int4-overflow"):
        excess = net.elementwise("MAX", net.reduce("MAX", abs(x), [1], True) / _INT4_SAFE_INPUT, 1)
        x = x / excess
    result = multiply(net, x, weight, transpose_right=True)
    result = result.fusion_barrier() if net.needs("int4-split") else result
    return result if excess is None else result * excess
