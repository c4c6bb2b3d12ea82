"""Ops that work element by element."""

import functools
import math
from typing import Any

import torch

from refcompiler.conversion.network import Network
from refcompiler.conversion.value import Operand, Value
from refcompiler.conversion.workarounds.producers import PRODUCTS
from refcompiler.ir.ops import aten
from refcompiler.support.registry import FLOAT8, FLOATS, NUMBERS, converter

BOOL = {torch.bool}
_FLOAT8_RANGE = [torch.finfo(FLOAT8).min, torch.finfo(FLOAT8).max]


def promote(net: Network, *operands: Operand, dtype: torch.dtype | None = None) -> list[Value]:
    """Cast operands to the dtype to compute in: the result's, unless `dtype` is given.

    In a half-precision op PyTorch keeps scalars in float32. So if rounding could change a scalar,
    the whole op is done in float32.
    """
    dtype = dtype or net.dtype
    if dtype in (torch.float16, torch.bfloat16) and not all(_fits(x, dtype) for x in operands):
        narrowed = [x.to(dtype) if isinstance(x, Value) and x.rank else x for x in operands]
        return [net.constant(x, torch.float32) for x in narrowed]
    return [net.constant(x, dtype) for x in operands]


def _fits(operand: Operand, dtype: torch.dtype) -> bool:
    if isinstance(operand, Value):
        return bool(operand.rank) or operand.dtype == dtype
    return math.isnan(operand) or torch.tensor(float(operand)).to(dtype).item() == operand


def _is_one(number: Operand) -> bool:
    return not isinstance(number, Value) and number == 1


@converter(aten.add.Tensor, aten.add.Scalar)
def add(net: Network, x: Value, other: Operand, alpha: Operand) -> Value:
    if net.dtype == torch.bool:
        left, right, gate = promote(net, x, other, alpha)
        return left | (right & gate)
    left, right = _scaled(net, x, other, alpha)
    return left + right


@converter(aten.sub.Tensor, aten.sub.Scalar, dtypes=NUMBERS)
def sub(net: Network, x: Value, other: Operand, alpha: Operand) -> Value:
    left, right = _scaled(net, x, other, alpha)
    return left - right


def _scaled(net: Network, x: Operand, other: Operand, alpha: Operand) -> list[Value]:
    if _is_one(alpha):
        return promote(net, x, other)
    left, right, factor = (value.widened() for value in promote(net, x, other, alpha))
    return [left, right * factor]


@converter(aten.mul.Tensor, aten.mul.Scalar)
def mul(net: Network, x: Value, other: Operand) -> Value:
    left, right = promote(net, x, other)
    return left & right if net.dtype == torch.bool else left * right


@converter(aten.div.Tensor, aten.div.Scalar)
def div(net: Network, x: Value, other: Operand) -> Value:
    left, right = promote(net, x, other)
    return left / right


def _unary(layer_op: str, net: Network, x: Value) -> Value:
    return net.unary(layer_op, x.to(net.dtype))


def _rounding(layer_op: str, net: Network, x: Value) -> Value:
    return net.unary(layer_op, x) if x.dtype.is_floating_point else x


_TRIGONOMETRY = [
    f"{a}{name}{h}" for name in ("sin", "cos", "tan") for a in ("", "a") for h in ("", "h")
]
for _name in {"exp", "log", "sqrt", "erf", *_TRIGONOMETRY} - {"tanh"}:
    converter(getattr(aten, _name).default)(functools.partial(_unary, _name.upper()))
for _name in ("abs", "neg"):
    converter(getattr(aten, _name).default, dtypes=NUMBERS)(
        functools.partial(_unary, _name.upper())
    )
for _name in ("floor", "ceil", "round"):
    converter(getattr(aten, _name).default, dtypes=NUMBERS)(
        functools.partial(_rounding, _name.upper())
    )
converter(aten.reciprocal.default)(functools.partial(_unary, "RECIP"))


@converter(aten.tanh.default)
def tanh(net: Network, x: Value) -> Value:
    return net.activation("TANH", x.to(net.dtype))


@converter(aten.sigmoid.default)
def sigmoid(net: Network, x: Value) -> Value:
    x = x.to(net.dtype)
    # After a product the layer may join its kernel, and errs less than the product's own sum.
    is_fine = x.dtype == torch.float16 or (
        x.dtype == torch.float32 and x.producer.follows(PRODUCTS)
    )
    if is_fine or not net.needs("sigmoid-tail"):
        return net.activation("SIGMOID", x)
    return 1 / (1 + net.unary("EXP", -x.widened()))


@converter(aten.trunc.default, dtypes=NUMBERS)
def trunc(net: Network, x: Value) -> Value:
    if not x.dtype.is_floating_point:
        return x
    return net.where(x < 0, net.unary("CEIL", x), net.unary("FLOOR", x))


@converter(aten.sign.default)
def sign(net: Network, x: Value) -> Value:
    return x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@converter(aten.rsqrt.default)
def rsqrt(net: Network, x: Value) -> Value:
    return net.unary("RECIP", net.unary("SQRT", x.to(net.dtype).widened()))


@converter(aten.relu.default, dtypes=NUMBERS)
def relu(net: Network, x: Value) -> Value:
    if not x.dtype.is_floating_point:
        return net.elementwise("MAX", x, 0)
    if ("rectified", x) not in net.memo:
        x = net.activation("RELU", x)
        net.memo["rectified", x] = True
    return x


@converter(aten.leaky_relu.default, dtypes=FLOATS)
def leaky_relu(net: Network, x: Value, slope: Operand) -> Value:
    return net.where(x > 0, x, mul(net, x, slope).to(x.dtype))


@converter(aten.gelu.default, dtypes=FLOATS)
def gelu(net: Network, x: Value, approximate: str) -> Value:
    if approximate == "tanh" or x.producer.follows(PRODUCTS):  # it may join a product's kernel
        return net.activation("GELU_TANH" if approximate == "tanh" else "GELU_ERF", x)
    x = x.widened()  # TensorRT's own form divides, which takes a sixth longer
    return x * (net.unary("ERF", x * math.sqrt(0.5)) * 0.5 + 0.5)


@converter(aten.hardswish.default, dtypes=FLOATS)
def hardswish(net: Network, x: Value) -> Value:
    """Written as `x * hard_sigmoid(x)`, which TensorRT can fuse into a preceding convolution."""
    return x * net.activation("HARD_SIGMOID", x, alpha=1 / 6, beta=0.5)


def extremum(net: Network, op: str, left: Value, right: Value) -> Value:
    """MAX or MIN that returns NaN if either operand is NaN."""
    if left.dtype == torch.bool:
        return left | right if op == "MAX" else left & right
    result = net.elementwise(op, left, right)
    for operand in (left, right) if left.dtype.is_floating_point else ():
        if operand.constant is None or operand.constant.isnan().any():
            result = net.where(net.isnan(operand), operand, result)
    return result


@converter(aten.maximum.default)
def maximum(net: Network, x: Value, other: Value) -> Value:
    return extremum(net, "MAX", x.to(net.dtype), other.to(net.dtype))


@converter(aten.minimum.default)
def minimum(net: Network, x: Value, other: Value) -> Value:
    return extremum(net, "MIN", x.to(net.dtype), other.to(net.dtype))


@converter(aten.clamp.default, aten.clamp.Tensor, aten.hardtanh.default)
def clamp(net: Network, x: Value, low: "Operand | None", high: "Operand | None") -> Value:
    result = x = x.to(net.dtype)
    for op, bound in (("MAX", low), ("MIN", high)):
        if bound is not None:
            result = extremum(net, op, result, net.constant(bound, net.dtype))
    if [bound for bound in (low, high) if not isinstance(bound, Value)] == _FLOAT8_RANGE:
        result.unclamped = x
    return result


@converter(aten.where.self, dtypes=BOOL)
def where(net: Network, condition: Value, x: Value, other: Value) -> Value:
    return net.where(condition, x.to(net.dtype), other.to(net.dtype))


@converter(aten._to_copy.default, aten.clone.default, aten.lift_fresh_copy.default)
def cast(net: Network, x: Value, *_: Any) -> Value:
    return x.to(net.dtype)


@converter(aten.copy.default)
def copy(net: Network, x: Value, source: Operand, non_blocking: bool) -> Value:
    return net.constant(source, net.dtype).expand(net.shape)
