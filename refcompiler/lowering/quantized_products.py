"""Makes linear layers and convolutions read quantised operands, in place of dequantised ones."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from refcompiler import support
from refcompiler.ir import graphs, ops, quantized, symbols
from refcompiler.ir.ops import aten
from refcompiler.lowering import folding
from refcompiler.lowering.subgraphs import SubgraphTracer
from refcompiler.options.settings import Settings
from refcompiler.support.registry import FLOAT8, FLOATS, has_int4

_PADS = ops.family("pad constant_pad_nd")
_UNPACKING_OPS = 10  # what a 4-bit layer counts as, since PyTorch would have to unpack its weights
_MAX_GROUP = 256  # the most weights that share a scale in TensorRT's 4-bit matmul


class _Operand(NamedTuple):
    """The arguments of a `dequantize` node."""

    q: Node
    scale: Node
    zero_point: Node | None  # None if it is known to be zero


def fuse(graph: Graph, tracer: SubgraphTracer, settings: Settings) -> None:
    if not any(
        x.target is quantized.DEQUANTIZE or x.target in quantized.PACKED_MATMULS
        for x in graph.nodes
    ):
        return
    folding.fold_constants(graph)  # quantises float weights, and shapes the scales
    for node in list(graph.nodes):
        rewrite = _from_packed if node.target in quantized.PACKED_MATMULS else _linear
        if node.target in ops.CONVOLUTIONS or node.target is aten.convolution.default:
            rewrite = _convolution
        if node.op == "call_function" and not support.exclusion(node, settings):
            with graph.inserting_before(node):
                if (result := rewrite(node, tracer)) is not None:
                    node.replace_all_uses_with(result)
    graphs.remove_dead_code(graph)


def _operand(node: Any, transposed: bool = False) -> _Operand | None:
    """What a node dequantises, if it does so and then at most casts and transposes."""
    while node.target in ops.CASTS or _transposes(node):
        if graphs.value(node).dtype not in FLOATS or graphs.PINNED in node.meta:
            return None
        transposed, node = transposed != _transposes(node), node.args[0]
    if node.target is not quantized.DEQUANTIZE or transposed:
        return None
    q, scale, zero_point, _ = node.args
    is_zero = (known := graphs.constant_of(zero_point)) is not None and not known.any()
    return _Operand(q, scale, None if is_zero else zero_point)


def _transposes(node: Any) -> bool:
    """Whether a node transposes a matrix."""
    if node.target not in (
        aten.t.default,
        aten.numpy_T.default,
        aten.transpose.int,
        aten.permute.default,
    ):
        return False
    before, after = graphs.value([node.args[0], node])
    if node.target is aten.transpose.int:
        return before.dim() == 2 and node.args[1] % 2 != node.args[2] % 2
    return after.dim() == 2 and (len(node.args) < 2 or node.args[1][0] % 2 == 1)


def _linear(node: Any, tracer: SubgraphTracer) -> Node | None:
    if node.target is aten.linear.default:
        x, factor, bias = graphs.arguments(node).values()
    elif node.target in (aten.mm.default, aten.matmul.default):
        (x, factor), bias = node.args, None
    elif node.target is aten.addmm.default and not node.kwargs:
        bias, x, factor = node.args
    else:
        return None
    weight = _operand(factor, transposed=node.target is not aten.linear.default)
    dtype = graphs.value(node).dtype
    if weight is None or graphs.value(weight.q).dim() != 2 or dtype not in FLOATS:
        return None
    if bias is not None and graphs.value(bias).shape != graphs.value(weight.q).shape[:1]:
        return None
    if (rows := _operand(x)) is not None and _multiply_in_8_bits(rows, weight):
        return tracer.splice(node, _product, *rows, *weight[:2], bias, dtype)
    known = [graphs.constant_of(part) for part in weight if part is not None]
    return None if any(x is None for x in known) else _in_4_bits(node, tracer, x, bias, *known)


def _is_per_row(operand: _Operand) -> bool:
    """Whether each row, which is each output's weights, has one scale."""
    q, scale = graphs.value(operand[:2])
    is_column = all(symbols.same_size(size, 1) for size in scale.shape[1:])
    return is_column and scale.shape[0] in (1, q.shape[0])


def _multiply_in_8_bits(x: _Operand, weight: _Operand) -> bool:
    q, scale, w = graphs.value([x.q, x.scale, weight.q])
    rows = [*q.shape[:-1], 1]
    is_per_token = all(map(symbols.same_size, scale.shape, rows))
    if not (is_per_token or symbols.same_size(scale.numel(), 1)):
        return False
    kinds = q.dtype, w.dtype
    is_known = kinds in [(torch.int8, torch.int8), (torch.uint8, torch.int8), (FLOAT8, FLOAT8)]
    return is_known and weight.zero_point is None and _is_per_row(weight)


def _product(
    q: Tensor, scale: Tensor, zero: Any, w: Tensor, w_scale: Tensor, bias: Any, dtype: torch.dtype
) -> Tensor:
    """A zero point comes out of the sum: `(q - zero) @ w.T` is `q @ w.T - zero * w.sum(1)`."""
    scale, w_scale = scale.float().reshape(-1, 1), w_scale.float().reshape(1, -1)
    zero = None if zero is None else zero.float().reshape(-1, 1)
    if q.dtype == torch.uint8:
        q, zero = (q.int() - 128).to(torch.int8), -128 if zero is None else zero - 128
    rows = q.reshape(-1, q.shape[-1])
    if zero is None:
        result = quantized.LINEAR(rows, w, scale, w_scale, bias, dtype, False)
    else:
        result = quantized.LINEAR(rows, w, scale, w_scale, bias, torch.float32, False)
        result = result - zero * scale * (w.sum(1, dtype=torch.float32) * w_scale)
    return result.to(dtype).reshape(*q.shape[:-1], w.shape[0])


def _convolution(node: Any, tracer: SubgraphTracer) -> Node | None:
    """Convolve the integers, and scale after. TF32 holds them exactly, unlike their real values."""
    given = graphs.arguments(node)
    x, weight, result = _operand(given["input"]), _operand(given["weight"]), graphs.value(node)
    if x is None or weight is None or given.get("transposed") or result.dtype != torch.float32:
        return None
    if not (_is_per_row(weight) and symbols.same_size(graphs.value(x.scale).numel(), 1)):
        return None

    def centred(q: Tensor, zero_point: Tensor | None) -> Tensor:
        return q.float() if zero_point is None else q.float() - zero_point.float()

    def scaled(sums: Tensor, scale: Tensor, w_scale: Tensor, bias: Tensor | None) -> Tensor:
        shape = [-1, *[1] * (graphs.value(weight.q).dim() - 2)]
        sums = sums * (scale.float().reshape(()) * w_scale.float().reshape(shape))
        return sums if bias is None else sums + bias.reshape(shape)

    operands = [tracer.splice(node, centred, each.q, each.zero_point) for each in (x, weight)]
    sums = tracer.add(node, node.target, *operands, None, *list(given.values())[3:])
    return tracer.splice(node, scaled, sums, x.scale, weight.scale, given["bias"])


def _in_4_bits(
    node: Node, tracer: SubgraphTracer, x: Node, bias: Any, q: Any, scale: Any, zero_point: Any = 0
) -> Node | None:
    """None unless the weight's values fit."""
    if q.dtype not in (torch.int8, torch.uint8) or not quantized.is_weight(q):
        return None
    low, high = map(int, q.aminmax())
    middle = 0 if high < 8 else 8
    if not middle - 8 <= low <= high < middle + 8:
        return None
    scale = scale.to(graphs.value(node).dtype)
    offset = (middle - torch.as_tensor(zero_point).to(scale.device).float()) * scale.float()
    return _int4_linear(node, tracer, x, bias, q.to(torch.int8) - middle, scale, offset)


def _from_packed(node: Any, tracer: SubgraphTracer) -> Node | None:
    """PyTorch's layout depends on the device, so its own kernel reads the values out."""
    x, weight, size, table = node.args
    weight, table = graphs.constant_of(weight), graphs.constant_of(table)
    if weight is None or table is None:
        return None
    if x.target in _PADS and symbols.same_shape(*graphs.value([x, x.args[0]])):
        x = x.args[0]  # torchao pads even by nothing
    identity = torch.eye(graphs.value(x).shape[1], dtype=table.dtype, device=weight.device)
    unit = torch.tensor([1, 0]).to(table).expand_as(table).contiguous()
    q = node.target(identity, weight, size, unit).T
    return _int4_linear(node, tracer, x, None, q, table[..., 0].T, table[..., 1].T)


def _int4_linear(
    node: Node, tracer: SubgraphTracer, x: Node, bias: Any, q: Tensor, scale: Tensor, offset: Tensor
) -> Node | None:
    length = q.shape[1] // scale.shape[1]
    size = length if length <= _MAX_GROUP else math.gcd(length, _MAX_GROUP)
    if size % 2 or not (scale > 0).all() or not has_int4(q.device):
        return None

    def for_each_group(values: Tensor) -> Node:
        values = values.repeat_interleave(len(q) // len(values), 0)
        values = values.repeat_interleave(length // size, 1).contiguous()
        rounded = values.to(graphs.value(node).dtype)
        return constant(rounded if rounded.eq(values).all() else values)

    def layer(x: Tensor, bias: Tensor | None, *weights: Tensor) -> Tensor:
        result = quantized.INT4_LINEAR(x.reshape(-1, x.shape[-1]), *weights)
        result = result.reshape(*x.shape[:-1], len(q))
        return result if bias is None else result + bias

    constant = functools.partial(tracer.constant, node.graph)
    offsets = for_each_group(offset) if offset.any() else None
    weights = constant(quantized.pack(q)), for_each_group(scale), offsets
    result = tracer.splice(node, layer, x, bias, *weights)
    [product] = weights[0].users
    product.meta[graphs.STANDS_FOR] = _UNPACKING_OPS
    return result
