"""Ops that work element by element."""

import functools
import math
from typing import Any

import torch

from refcompiler.conversion.network import Network, Operand, Value
from refcompiler.graphs import aten
from refcompiler.registry import FLOATS, INTEGERS, NUMBERS, converter

BOOL = {torch.bool}


def promote(net: Network, *operands: Operand, dtype: torch.dtype | None = None) -> list[Value]:
    """Operands in the dtype to compute in, which is the result's unless one is given.

    PyTorch keeps a scalar in float32 beside a short float, so where rounding would change the
    scalar, the whole op is done in float32.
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


def _rounded_floats(x: Any, other: Any, rounding_mode: str | None) -> str | None:
    if rounding_mode and torch.result_type(x, other).is_floating_point:
        return "TensorRT rounds a float quotient differently"
    return None


@converter(aten.div.Tensor_mode, aten.div.Scalar_mode, dtypes=NUMBERS, check=_rounded_floats)
def div_mode(net: Network, x: Value, other: Operand, rounding_mode: str | None) -> Value:
    left, right = promote(net, x, other)
    return left // right if rounding_mode == "floor" else left / right


def _float_power(x: Any, exponent: Any) -> str | None:
    small = type(exponent) is int and 0 <= exponent <= 4
    if small or torch.result_type(x, exponent).is_floating_point:
        return None
    return "TensorRT has no exact integer power"


@converter(aten.pow.Tensor_Scalar, dtypes=NUMBERS, check=_float_power)
def power(net: Network, x: Value, exponent: Operand) -> Value:
    base = x.to(net.dtype).widened()
    if isinstance(exponent, Value) or exponent not in (0, 1, 2, 3, 4, 0.5, -0.5, -1):
        return net.elementwise("POW", base, net.constant(exponent, base.dtype))
    if exponent == 0:
        return net.constant(1, net.dtype).expand(net.shape)
    if abs(exponent) == 0.5:
        base = net.unary("SQRT", base)
    if exponent < 0:
        return net.unary("RECIP", base)
    return functools.reduce(Value.__mul__, [base] * math.ceil(exponent))


def _unary(layer_op: str, net: Network, x: Value) -> Value:
    return net.unary(layer_op, x.to(net.dtype))


def _rounding(layer_op: str, net: Network, x: Value) -> Value:
    return net.unary(layer_op, x) if x.dtype.is_floating_point else x


def _activation(kind: str, net: Network, x: Value) -> Value:
    return net.activation(kind, x.to(net.dtype))


for _name in ("exp", "log", "sqrt", "sin", "cos", "erf"):
    converter(getattr(aten, _name).default)(functools.partial(_unary, _name.upper()))
for _name in ("abs", "neg"):
    converter(getattr(aten, _name).default, dtypes=NUMBERS)(
        functools.partial(_unary, _name.upper())
    )
for _name in ("floor", "ceil", "round"):
    converter(getattr(aten, _name).default, dtypes=NUMBERS)(
        functools.partial(_rounding, _name.upper())
    )
for _name in ("sigmoid", "tanh"):
    converter(getattr(aten, _name).default)(functools.partial(_activation, _name.upper()))
converter(aten.reciprocal.default)(functools.partial(_unary, "RECIP"))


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
    return net.activation("GELU_TANH" if approximate == "tanh" else "GELU_ERF", x)


def extremum(net: Network, op: str, left: Value, right: Value) -> Value:
    """MAX or MIN that returns NaN if either operand is NaN."""
    if left.dtype == torch.bool:
        return left | right if op == "MAX" else left & right
    result = net.elementwise(op, left, right)
    for operand in (left, right) if left.dtype.is_floating_point else ():
        if operand.constant is None or operand.constant.isnan().any():
            result = net.where(net.unary("ISNAN", operand), operand, result)
    return result


@converter(aten.maximum.default)
def maximum(net: Network, x: Value, other: Value) -> Value:
    return extremum(net, "MAX", x.to(net.dtype), other.to(net.dtype))


@converter(aten.minimum.default)
def minimum(net: Network, x: Value, other: Value) -> Value:
    return extremum(net, "MIN", x.to(net.dtype), other.to(net.dtype))


@converter(aten.clamp.default, aten.clamp.Tensor, aten.hardtanh.default, dtypes=NUMBERS)
def clamp(net: Network, x: Value, low: "Operand | None", high: "Operand | None") -> Value:
    x = x.to(net.dtype)
    for op, bound in (("MAX", low), ("MIN", high)):
        if bound is not None:
            x = extremum(net, op, x, net.constant(bound, net.dtype))
    return x


def _compare(name: str, net: Network, x: Value, other: Operand) -> Value:
    stand_ins = [
        {torch.SymInt: 0, torch.SymFloat: 0.0}.get(type(example), example)
        for example in net.examples
    ]
    dtype = torch.result_type(*stand_ins)
    left, right = net.constant(x, dtype), net.constant(other, dtype)
    if dtype == torch.bool:
        left, right = left.to(torch.int32), right.to(torch.int32)
    if name in ("eq", "ne"):
        return left.equals(right) if name == "eq" else ~left.equals(right)
    strict = left < right if name[0] == "l" else left > right
    return strict if name[1] == "t" else strict | left.equals(right)


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _packet = getattr(aten, _name)
    converter(_packet.Tensor, _packet.Scalar)(functools.partial(_compare, _name))


def _logical(layer_op: str, net: Network, x: Value, other: Operand) -> Value:
    return net.elementwise(layer_op, x.to(torch.bool), net.constant(other, torch.bool))


def _both_bool(x: Any, other: Any) -> str | None:
    return (
        None if torch.result_type(x, other) == torch.bool else "TensorRT has no bitwise integer ops"
    )


for _name in ("and", "or", "xor"):
    _convert, _packet = (
        functools.partial(_logical, _name.upper()),
        getattr(aten, f"bitwise_{_name}"),
    )
    converter(getattr(aten, f"logical_{_name}").default)(_convert)
    converter(_packet.Tensor, _packet.Scalar, dtypes=BOOL, check=_both_bool)(_convert)


@converter(aten.logical_not.default)
def logical_not(net: Network, x: Value) -> Value:
    return ~x.to(torch.bool)


@converter(aten.bitwise_not.default, dtypes=INTEGERS | BOOL)
def bitwise_not(net: Network, x: Value) -> Value:
    return ~x if x.dtype == torch.bool else -1 - x


@converter(aten.isnan.default, dtypes=FLOATS)
def isnan(net: Network, x: Value) -> Value:
    return net.unary("ISNAN", x)


@converter(aten.isinf.default, dtypes=FLOATS)
def isinf(net: Network, x: Value) -> Value:
    return net.unary("ISINF", x)


@converter(aten.where.self, dtypes=BOOL)
def where(net: Network, condition: Value, x: Value, other: Value) -> Value:
    return net.where(condition, x.to(net.dtype), other.to(net.dtype))


@converter(aten._to_copy.default, aten.clone.default, aten.lift_fresh_copy.default)
def cast(net: Network, x: Value, *_: Any) -> Value:
    return x.to(net.dtype)


@converter(aten.copy.default)
def copy(net: Network, x: Value, source: Operand, non_blocking: bool) -> Value:
    return net.constant(source, net.dtype).expand(net.shape)
