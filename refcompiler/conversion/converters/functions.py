"""Powers, logarithms and other functions that take several layers to get right."""

import functools
import math

import torch

from refcompiler.conversion.network import Network
from refcompiler.conversion.value import Operand, Value, product
from refcompiler.ir.ops import aten
from refcompiler.support.registry import FLOATS, converter


def _float32(net: Network, x: Operand) -> Value:
    return net.constant(x, net.dtype if isinstance(x, Value) else torch.float32).widened()


@converter(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar)
def power(net: Network, x: Operand, exponent: Operand) -> Value:
    if not net.dtype.is_floating_point:
        dtype = torch.int32 if net.dtype == torch.bool else net.dtype
        return _integer_power(net, net.constant(x, dtype), exponent, dtype)
    base = _float32(net, x)
    if isinstance(exponent, Value) or exponent not in (1, 2, 3, 4, 0.5, -0.5, -1):
        return net.elementwise("POW", base, _float32(net, exponent))
    if abs(exponent) == 0.5:
        base = net.unary("SQRT", base)
    if exponent < 0:
        return net.unary("RECIP", base)
    return functools.reduce(Value.__mul__, [base] * math.ceil(exponent))


def _integer_power(net: Network, base: Value, exponent: Operand, dtype: torch.dtype) -> Value:
    """An exact integer power. TensorRT's POW computes in floats, so this multiplies instead.

    It goes by the exponent's hexadecimal digits. Repeated squaring would need fewer layers, but the
    build time doubles with each squaring.
    """
    if not isinstance(exponent, Value) and 1 <= exponent <= 16:
        return functools.reduce(Value.__mul__, [base] * int(exponent))
    count, places = product(net.shape), math.ceil(torch.iinfo(dtype).max.bit_length() / 4)
    base, exponent = (
        net.constant(x, dtype).expand(net.shape).reshape([count, 1, 1]) for x in (base, exponent)
    )
    powers = [base]
    while len(powers) < places:
        powers.append(net.reduce("PROD", powers[-1].expand([count, 1, 16]), [2], True))
    whole = net.where(exponent < 0, exponent % 2, exponent)
    digits = whole // Value(net, 16 ** torch.arange(places)[:, None]).to(dtype) % 16
    factors = net.where(net.iota(15).to(dtype) < digits, net.concatenate(powers, 1), 1)
    result = net.reduce("PROD", factors, [1, 2], True)
    return net.where((exponent < 0) & ~abs(base).equals(1), 0, result).reshape(net.shape)


@converter(aten.exp2.default)
def exp2(net: Network, x: Value) -> Value:
    return net.elementwise("POW", 2, _float32(net, x))


@converter(aten.expm1.default)
def expm1(net: Network, x: Value) -> Value:
    x = _float32(net, x)
    near_zero = net.unary("SINH", x * 0.5) * net.unary("EXP", x * 0.5) * 2
    return net.where(abs(x) < 1e-8, x, net.where(abs(x) < 1, near_zero, net.unary("EXP", x) - 1))


@converter(aten.log1p.default)
def log1p(net: Network, x: Value) -> Value:
    x = _float32(net, x)
    near_zero = net.unary("ATANH", x / (x + 2)) * 2
    return net.where(abs(x) < 1e-8, x, net.where(abs(x) < 0.5, near_zero, net.unary("LOG", x + 1)))


def _logarithm(base: int, reach: int, net: Network, x: Value) -> Value:
    """Exact at the powers of the base, so that a `floor` or `ceil` after it is right."""
    x, scale = _float32(net, x), 1 / math.log(base)
    whole = net.unary("ROUND", net.unary("LOG", x) * scale).to(torch.int32).clip(-reach, reach)
    powers = Value(net, (base ** torch.arange(-reach, reach + 1).double()).float())
    return whole.to(torch.float32) + net.unary("LOG", x / powers.take(whole + reach)) * scale


converter(aten.log2.default)(functools.partial(_logarithm, 2, 127))
converter(aten.log10.default)(functools.partial(_logarithm, 10, 37))


@converter(aten.atan2.default)
def atan2(net: Network, y: Value, x: Value) -> Value:
    def is_negative(operand: Value) -> Value:
        return (operand < 0) | (1 / operand < 0)  # the second test finds -0.0

    y, x = _float32(net, y), _float32(net, x)
    # Equal magnitudes are a special case, since 0 / 0 and inf / inf would give NaN.
    slope = net.where(abs(y).equals(abs(x)), (~y.equals(0)).to(torch.float32), abs(y / x))
    angle = net.unary("ATAN", slope)
    angle = net.where(is_negative(x), math.pi - angle, angle)
    return net.where(is_negative(y), -angle, angle)


@converter(aten.hypot.default, dtypes=FLOATS)
def hypot(net: Network, x: Value, other: Value) -> Value:
    x, other = abs(_float32(net, x)), abs(_float32(net, other))
    large, small = net.where(x > other, x, other), net.where(x > other, other, x)
    ratio = net.where(small.equals(0), 0, small / large)  # squaring a side itself could overflow
    infinite = x.equals(math.inf) | other.equals(math.inf)
    return net.where(infinite, math.inf, large * net.unary("SQRT", ratio * ratio + 1))
