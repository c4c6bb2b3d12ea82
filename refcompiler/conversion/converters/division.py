"""Remainders and rounded quotients, exact for operands of any size."""

import math

import torch

from refcompiler.conversion.converters.pointwise import promote, trunc
from refcompiler.conversion.network import Network
from refcompiler.conversion.value import Operand, Value
from refcompiler.ir.ops import aten
from refcompiler.support.registry import converter

_LEAST_EXPONENT = -149  # of float32
_STEP = 37  # bits that a 26-bit mantissa can gain within int64


def _integer_remainder(x: Value, divisor: Value) -> Value:
    """C's `%`, whose result has the sign of `x`."""
    return x - x / divisor * divisor


def _float_remainder(net: Network, x: Value, divisor: Value) -> Value:
    """C's `fmod` on float32. `x - trunc(x / d) * d` would lose every digit for a large quotient.

    With both operands as `mantissa * 2**exponent`, this is long division on the mantissas.
    """
    top, bottom = abs(x), abs(divisor)
    regular = (top < math.inf) & (bottom > 0) & ~(top < bottom)
    powers = Value(net, torch.arange(_LEAST_EXPONENT, 128).double().exp2().float())

    def exponent(size: Value) -> Value:
        """The index in `powers` of the mantissa's unit, with a spare bit for the log's rounding."""
        rough = net.unary("FLOOR", net.unary("LOG", size) * (1 / math.log(2))).to(torch.int32)
        return net.elementwise("MAX", rough - (24 + _LEAST_EXPONENT), 0)

    top, bottom = net.where(regular, top, 1), net.where(regular, bottom, 1)
    low = exponent(bottom)
    high = net.elementwise("MAX", exponent(top), low)
    modulus = (bottom / powers.take(low)).to(torch.int64)
    rest, gap = (top / powers.take(high)).to(torch.int64), high - low
    factors = Value(net, 1 << torch.arange(_STEP + 1))
    for done in range(0, 128 - 24 - _LEAST_EXPONENT, _STEP):
        # Not `%`: with a chain of its floor divisions, TensorRT-RTX can take minutes to build.
        rest = _integer_remainder(rest * factors.take((gap - done).clip(0, _STEP)), modulus)
    size = rest.to(torch.float32) * powers.take(low)
    irregular = net.where(abs(x) < abs(divisor), x, math.nan)
    return net.where(regular, net.where(x < 0, -size, size), irregular)


def _crosses_zero(rest: Value, divisor: Value) -> Value:
    """Whether a remainder is nonzero and has the opposite sign to the divisor."""
    return ~rest.equals(0) & ((rest < 0) ^ (divisor < 0))


@converter(aten.fmod.Tensor, aten.fmod.Scalar)
def fmod(net: Network, x: Operand, other: Operand) -> Value:
    x, other = (net.constant(operand, net.dtype).widened() for operand in (x, other))
    is_float = x.dtype.is_floating_point
    return _float_remainder(net, x, other) if is_float else _integer_remainder(x, other)


@converter(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def remainder(net: Network, x: Operand, other: Operand) -> Value:
    x, other = (net.constant(operand, net.dtype).widened() for operand in (x, other))
    if not x.dtype.is_floating_point:
        return x % other
    rest = _float_remainder(net, x, other)
    return net.where(_crosses_zero(rest, other), rest + other, rest)


@converter(aten.div.Tensor_mode, aten.div.Scalar_mode, aten.floor_divide.default)
def divide(net: Network, x: Value, other: Operand, rounding_mode: str | None = "floor") -> Value:
    x, other = promote(net, x, other)
    if rounding_mode != "floor":
        return trunc(net, x / other) if rounding_mode else x / other
    if not x.dtype.is_floating_point:
        return x // other
    # The quotient may round up to a whole number, as 1.0 / 0.1 does, so work from the remainder.
    x, other = x.widened(), other.widened()
    rest = _float_remainder(net, x, other)
    near = (x - rest) / other - _crosses_zero(rest, other).to(torch.float32)
    whole = net.unary("FLOOR", near)
    whole = net.where(near - whole > 0.5, whole + 1, whole)
    return net.where(other.equals(0), x / other, net.where(near.equals(0), x / other * 0, whole))
