"""Comparisons, and logic on booleans and on the bits of integers."""

import functools

import torch

from refcompiler.conversion.network import Network
from refcompiler.conversion.value import Operand, Value
from refcompiler.ir.ops import aten
from refcompiler.support.registry import INTEGERS, MAX_RANK, converter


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


def _classify(layer_op: str, net: Network, x: Value) -> Value:
    if x.dtype.is_floating_point:
        return net.unary(layer_op, x)
    return net.constant(False, torch.bool).expand(net.shape)


converter(aten.isnan.default)(functools.partial(_classify, "ISNAN"))
converter(aten.isinf.default)(functools.partial(_classify, "ISINF"))


@converter(aten.logical_not.default)
def logical_not(net: Network, x: Value) -> Value:
    return ~x.to(torch.bool)


@converter(aten.bitwise_not.default, dtypes=INTEGERS | {torch.bool})
def bitwise_not(net: Network, x: Value) -> Value:
    return ~x if x.dtype == torch.bool else -1 - x


def _bitwise(layer_op: str, net: Network, x: Operand, other: Operand) -> Value:
    left, right = net.constant(x, net.dtype), net.constant(other, net.dtype)
    if net.dtype == torch.bool:
        return net.elementwise(layer_op, left, right)
    if isinstance(other, int) and other & (other + 1) == 0 <= other < torch.iinfo(net.dtype).max:
        common = left % (other + 1)  # a mask of the low bits
    else:
        common = _common_bits(net, left, right)
    return common if layer_op == "AND" else left + right - common * (1 + (layer_op == "XOR"))


def _common_bits(net: Network, left: Value, right: Value) -> Value:
    """Bitwise AND. TensorRT has none for integers, so the bits are spread over a new dimension."""
    limits = torch.iinfo(net.dtype)
    weights = _powers_of_two(net, limits.max.bit_length())
    first, second = (x.unsqueeze(-1) // weights % 2 for x in (left, right))
    magnitude = net.reduce("SUM", first * second * weights, [-1], False)
    return net.where((left < 0) & (right < 0), magnitude + limits.min, magnitude)


def _powers_of_two(net: Network, count: int) -> Value:
    return Value(net, 1 << torch.arange(count)).to(net.dtype)


def _room_for_bits(*operands: object) -> str | None:
    full = any(isinstance(x, torch.Tensor) and x.dim() == MAX_RANK for x in operands)
    return "too many dimensions" if full else None


for _name in ("and", "or", "xor"):
    _convert = functools.partial(_bitwise, _name.upper())
    _packet = getattr(aten, f"bitwise_{_name}")
    converter(getattr(aten, f"logical_{_name}").default)(_convert)
    converter(
        _packet.Tensor,
        _packet.Scalar,
        _packet.Scalar_Tensor,
        dtypes=INTEGERS | {torch.bool},
        check=_room_for_bits,
    )(_convert)


def _shift(leftwards: bool, net: Network, x: Operand, other: Operand) -> Value:
    """A count that is negative, or past the width, shifts every bit out."""
    x, count = net.constant(x, net.dtype), net.constant(other, net.dtype)
    limits = torch.iinfo(net.dtype)
    width = limits.bits if leftwards else limits.max.bit_length()
    factor = _powers_of_two(net, width).take(count.clip(0, width - 1))
    emptied = 0 if leftwards else -(x < 0).to(x.dtype)
    return net.where(
        (count > -1) & (count < width), x * factor if leftwards else x // factor, emptied
    )


for _packet, _method in (
    (aten.bitwise_left_shift, aten.__lshift__),
    (aten.bitwise_right_shift, aten.__rshift__),
):
    converter(
        _packet.Tensor,
        _packet.Tensor_Scalar,
        _packet.Scalar_Tensor,
        _method.Tensor,
        _method.Scalar,
        dtypes=INTEGERS,
    )(functools.partial(_shift, _packet is aten.bitwise_left_shift))
