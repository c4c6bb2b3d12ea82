"""Rewrites the quantisation ops of PyTorch and torchao with ATen's and those of `ir.quantized`.

The ops are known by name, since a library registers its own only when the user imports it.
"""

import functools
import logging
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from refcompiler import support, torch_compat
from refcompiler.errors import first_line
from refcompiler.ir import graphs, ops
from refcompiler.ir.quantized import DEQUANTIZE, FAKE_QUANTIZE, LINEAR, dequantize, in_blocks
from refcompiler.lowering.decompositions.table import decomposes
from refcompiler.lowering.subgraphs import SubgraphTracer
from refcompiler.options.settings import Settings
from refcompiler.support.registry import FLOATS
from refcompiler.torch_compat import OpOverload

logger = logging.getLogger(__name__)

_SCALING = ops.CASTS | ops.family("mul div")
_STILL_OBSERVING = (
    "it can update its scale on each call; to freeze it, convert the model (convert_pt2e), or "
    "prepare it with FakeQuantize in place of FusedMovingAvgObsFakeQuantize"
)

decomposes(DEQUANTIZE)(dequantize)


def expand(graph: Graph, tracer: SubgraphTracer, settings: Settings) -> None:
    for node in list(graph.nodes):
        if "fused_moving_avg_obs" in graphs.op_name(node):
            node.meta[graphs.PINNED] = _STILL_OBSERVING
        if (function := _definition(node)) is None or support.exclusion(node, settings):
            continue
        is_op = isinstance(node.target, OpOverload)
        first, *rest = graphs.arguments(node).values() if is_op else node.args
        try:
            with graph.inserting_before(node):
                rest = [_without_float64(each, tracer) for each in rest]
                result = tracer.splice(node, function, first, *rest)
        except Exception as error:  # the op stays, and runs in PyTorch
            logger.debug("rewriting %s failed", graphs.describe(node), exc_info=True)
            is_limit = isinstance(error, NotImplementedError)
            node.meta[graphs.OBSTACLE] = str(error) if is_limit else first_line(error)
            continue
        graphs.substitute(node, result)


def _definition(node: Node) -> Callable[..., Any] | None:
    op, name = node.target, graphs.op_name(node).removesuffix(".default")
    if op in FAKE_QUANTIZE:
        return functools.partial(_fake_quantize, op)
    if name == "aten._int_mm":
        return functools.partial(_int_mm, _sum_dtype(node))
    if name == "out_dtype" and node.args[:2] == (ops.aten.mm.default, torch.int32):
        return lambda _, __, *operands: _int_mm(_sum_dtype(node), *operands)
    function = _DEFINITIONS.get(re.sub(r"\.tensor2?$", "", name))
    if function is None and isinstance(op, OpOverload):
        if op.namespace == "quantized_decomposed":
            function = torch_compat.quantized_decomposed_kernel(op)
        elif op.namespace == "torchao" and torch_compat.is_composite(op):
            function = op
    if function is None or graphs.has_effect(node):
        return None
    return lambda x, *rest: function(x, *map(_narrowed, rest))


def _without_float64(argument: Any, tracer: SubgraphTracer) -> Any:
    """PyTorch casts its scales to float64, which TensorRT lacks."""
    if not isinstance(argument, Node) or argument.target not in ops.CASTS:
        return argument
    before, after = graphs.value([argument.args[0], argument])
    if before.dtype not in FLOATS or after.dtype != torch.float64 or before.device != after.device:
        return argument
    return tracer.add(argument, ops.aten._to_copy.default, argument.args[0], dtype=torch.float32)


def _narrowed(argument: Any) -> Any:
    is_wide = isinstance(argument, Tensor) and argument.dtype == torch.float64
    return argument.float() if is_wide else argument


def _along(x: Tensor, values: Any, axis: int = 0) -> Any:
    """A number, or one for each place along an axis, with the rank of `x`."""
    if values is None or isinstance(values, Tensor):
        shape = [-1 if dim == axis % max(x.dim(), 1) else 1 for dim in range(x.dim())]
        return None if values is None else _narrowed(values).to(x.device).reshape(shape)
    return torch.full([1] * x.dim(), values, device=x.device, dtype=torch.float32)


def _quantize(x: Tensor, scale: Any, zero_point: Any, low: Any, high: Any, dtype: Any) -> Tensor:
    scale, zero_point, low, high = (
        _along(x, each) if isinstance(each, Tensor) else each
        for each in (scale, zero_point, low, high)
    )
    return ((x.float() * (1.0 / scale)).round() + zero_point).clamp(low, high).to(dtype)


def _quantize_groups(x: Tensor, scale: Tensor, zero_point: Tensor, *rest: Any) -> Tensor:
    low, high, dtype, size = rest
    groups = x.reshape(-1, min(size, x.shape[1]))
    steps = groups * (1.0 / scale.reshape(-1, 1)) + zero_point.reshape(-1, 1)
    return steps.round().clamp(low, high).to(dtype).reshape(x.shape)


def _per_tensor(q: Tensor, scale: Any, zero_point: Any, *rest: Any) -> Tensor:
    return _per_channel(q, scale, zero_point, 0, *rest)


def _per_channel(q: Tensor, scale: Any, zero_point: Any, axis: int, *rest: Any) -> Tensor:
    *_, dtype = rest
    scale, zero_point = _along(q, scale, axis), _along(q, zero_point, axis)
    return DEQUANTIZE(q, scale, zero_point, dtype or torch.float32)


def _per_token(q: Tensor, scale: Tensor, zero_point: Tensor, *rest: Any) -> Tensor:
    *_, dtype = rest
    if scale.shape != (*q.shape[:-1], 1):
        return ((q - zero_point) * scale).to(dtype)
    return DEQUANTIZE(q, scale, zero_point.expand_as(scale), dtype)


def _per_group(q: Tensor, scale: Tensor, zero_point: Tensor | None, *rest: Any) -> Tensor:
    *_, size, dtype = rest
    return _per_block(q, [1, min(size, q.shape[1])], scale, zero_point, dtype)


def _per_block(q: Tensor, block: list[int], scale: Tensor, zero: Any, *rest: Any) -> Tensor:
    *_, dtype = rest
    counts = [size // length for size, length in zip(q.shape, block, strict=True)]
    zero = None if zero is None else zero.reshape(counts)
    return DEQUANTIZE(q, scale.reshape(counts), zero, dtype)


def _from_float8(q: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return DEQUANTIZE(q, scale if scale.dim() == q.dim() else _along(q, scale), None, dtype)


def _to_float8(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    blocked, shape = in_blocks(x.float(), scale if scale.dim() == x.dim() else _along(x, scale))
    limit = torch.finfo(dtype).max
    return (blocked / scale.reshape(shape)).reshape(x.shape).clamp(-limit, limit).to(dtype)


def _choose(is_symmetric: bool, x: Tensor, low: int, high: int, eps: float, dtype: Any) -> Any:
    """The scale and zero point that cover a tensor's values, and zero."""
    least, most = x.amin().clamp(max=0).reshape(1), x.amax().clamp(min=0).reshape(1)
    span = 2 * torch.maximum(-least, most) if is_symmetric else most - least
    scale = (span / (high - low)).float().clamp(min=eps)
    zero_point = (low - (least / scale).round()).clamp(low, high)
    if is_symmetric:
        zero_point = torch.full_like(scale, 128 * (dtype == torch.uint8))
    return scale.double(), zero_point.long()


def _fake_quantize(op: OpOverload, x: Tensor, scale: Any, zero_point: Any, *rest: Any) -> Any:
    """`rest` is the bounds, after a channel's axis or a tensor that switches the op on."""
    *extra, low, high = rest
    axis = extra[0] if "channel" in op.name() else 0
    scale, shift = _along(x, scale, axis), _along(x, zero_point, axis)
    steps = x.float() * (1 / scale)
    is_fractional = "channel" in op.name() and zero_point.is_floating_point()
    steps = (steps + shift).round() if is_fractional else steps.round() + shift
    fitting = (
        d
        for d in (torch.int8, torch.uint8)
        if torch.iinfo(d).min <= low <= high <= torch.iinfo(d).max
    )
    q = steps.nan_to_num(low).clamp(low, high).to(next(fitting, torch.int32))
    if x.dtype not in FLOATS:
        raise NotImplementedError(f"not supported for {x.dtype}")
    result, inside = DEQUANTIZE(q, scale, shift, x.dtype), (steps >= low) & (steps <= high)
    if extra and "channel" not in op.name():
        is_off = _along(x, extra[0]) < 1
        result, inside = torch.where(is_off, x, result), inside | is_off
    return (result, inside) if "cachemask" in op.name() else result


def _sum_dtype(product: Node) -> torch.dtype:
    """An engine gives float sums. Exact integers cost more, so they are made only if needed."""

    def reads_as_float(user: Node) -> bool:
        if user.target not in _SCALING:
            return False
        return graphs.value(user).dtype in (
            FLOATS if graphs.sets_its_dtype(user) else [torch.float32]
        )

    return torch.float32 if all(map(reads_as_float, product.users)) else torch.int32


def _int_mm(dtype: torch.dtype, left: Tensor, right: Tensor) -> Tensor:
    if left.itemsize > 1 or right.itemsize > 1:
        raise NotImplementedError("its operands have more than 8 bits")
    return LINEAR(left, right.T, None, None, None, dtype, False)


def _scaled_mm(left: Tensor, right: Tensor, *rest: Any) -> Tensor:
    left_scale, right_scale, bias, result_scale, dtype, fast_accum = rest
    scales = []
    for scale, shape in ((left_scale, (left.shape[0], 1)), (right_scale, (1, right.shape[1]))):
        if scale.dtype != torch.float32 or not (scale.shape == shape or scale.numel() == 1):
            raise NotImplementedError("it has a scale for each block")
        scales.append(scale if scale.dim() == 2 else scale.reshape(1, 1))
    if result_scale is not None or dtype not in FLOATS:
        raise NotImplementedError("it has a float8 result, or a scale for one")
    return LINEAR(left, right.T, *scales, bias, dtype, fast_accum)


def _int8_weight_mm(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    return x @ DEQUANTIZE(weight, scale[:, None], None, x.dtype).T


_DEFINITIONS: dict[str, Callable[..., Any]] = {
    "aten._scaled_mm": _scaled_mm,
    "aten._weight_int8pack_mm": _int8_weight_mm,
    "quantized_decomposed.quantize_per_tensor": _quantize,
    "quantized_decomposed.quantize_per_channel_group": _quantize_groups,
    "quantized_decomposed.dequantize_per_tensor": _per_tensor,
    "quantized_decomposed.dequantize_per_channel": _per_channel,
    "quantized_decomposed.dequantize_per_token": _per_token,
    "quantized_decomposed.dequantize_per_channel_group": _per_group,
    "quantized_decomposed.choose_qparams": functools.partial(_choose, False),
    "quantized_decomposed.choose_qparams_symmetric": functools.partial(_choose, True),
    "torchao.dequantize_affine": _per_block,
    "torchao.quantize_affine_float8_non_decomposed": _to_float8,
    "torchao.dequantize_affine_float8_non_decomposed": _from_float8,
}
