"""Matmuls and linear layers."""

from typing import Any

from refcompiler.conversion.network import Network
from refcompiler.conversion.value import Value, product
from refcompiler.conversion.workarounds.table import MATMUL_ALIGNMENT, SHORT_MATMUL
from refcompiler.ir.ops import aten
from refcompiler.support.registry import FLOATS, converter


def multiply(net: Network, left: Value, right: Value, transpose_right: bool = False) -> Value:
    """A batched matmul. With `use_fp32_acc`, float16 operands give a float32 result."""
    if left.rank > right.rank == 2 and right.producer.follows(["DEQUANTIZE"]):
        # A reshape of the weight would stop TensorRT from dequantising it inside the matmul.
        *batch, terms = left.shape
        rows = multiply(net, left.reshape([product(batch), terms]), right, transpose_right)
        return rows.reshape([*batch, rows.shape[1]])
    rank = max(left.rank, right.rank)
    left, right = left.with_rank(rank), right.with_rank(rank)
    if left.dims[-1] == 1 and net.needs("matmul-of-one-term"):
        return left * (right.permute([*range(rank - 2), -1, -2]) if transpose_right else right)
    if _needs_second_copy(net, left, -2):
        return multiply(net, _doubled(left, -2), right, transpose_right).narrow(-2, 0, 1)
    if _needs_second_copy(net, right, columns := -2 if transpose_right else -1):
        return multiply(net, left, _doubled(right, columns), transpose_right).narrow(-1, 0, 1)
    if right.constant is None and net.needs("matmul-with-vector", left):
        left, right = (x.fusion_barrier() if 1 in x.dims[-2:] else x for x in (left, right))
    is_one_tensor = right.constant is None and left.producer.origin is right.producer.origin
    if left.dims[-1] % MATMUL_ALIGNMENT:  # a dynamic size, which is -1, may be padded too
        left, right = (
            x.fusion_barrier() if net.needs("padded-matmul", x) else x for x in (left, right)
        )
    # After that step, since TensorRT would merge two equal barriers on one tensor.
    if is_one_tensor and net.needs("matmul-with-itself"):
        right = right.fusion_barrier()
    if 0 < left.dims[-1] <= SHORT_MATMUL and net.needs("short-matmul"):
        left, right = (x.fusion_barrier() if x.constant is None else x for x in (left, right))
    left, right = net.accumulated(left, right)
    operations = net.trt.MatrixOperation
    second = operations.TRANSPOSE if transpose_right else operations.NONE
    result = net.layer("matrix_multiply", left, operations.NONE, right, second)
    is_dot = all(size == 1 for size in result.dims[-2:])
    return result.fusion_barrier() if is_dot and net.needs("scaled-dot-product") else result


def _needs_second_copy(net: Network, x: Value, dim: int) -> bool:
    return x.dims[dim] == 1 and -1 not in x.dims and net.needs("vector-of-dynamic-tensor", x)


def _doubled(x: Value, dim: int) -> Value:
    return x.expand([2 if axis == dim % x.rank else size for axis, size in enumerate(x.dims)])


@converter(aten.matmul.default, aten.mm.default, aten.bmm.default, dtypes=FLOATS, is_matmul=True)
def matmul(net: Network, x: Value, other: Value) -> Value:
    if min(x.rank, other.rank) > 1:
        return multiply(net, x, other)
    column = other if other.rank > 1 else other.reshape([*other.shape, 1])
    return multiply(net, x.with_rank(max(x.rank, 2)), column).reshape(net.shape)


@converter(aten.linear.default, dtypes=FLOATS, is_matmul=True)
def linear(net: Network, x: Value, weight: Value, bias: Value | None) -> Value:
    result = multiply(net, x.with_rank(max(x.rank, 2)), weight.with_rank(2), transpose_right=True)
    if min(x.rank, weight.rank) == 1:
        result = result.reshape(net.shape)
    return result if bias is None else result + bias.to(result.dtype)


def _plain_sum(bias: Any, left: Any, right: Any, beta: Any, alpha: Any) -> str | None:
    return None if beta == alpha == 1 else "scaled by alpha or beta"


@converter(aten.addmm.default, dtypes=FLOATS, is_matmul=True, check=_plain_sum)
def addmm(net: Network, bias: Value, left: Value, right: Value, beta: Any, alpha: Any) -> Value:
    result = multiply(net, left, right)
    return result + bias.to(result.dtype)
