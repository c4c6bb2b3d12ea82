"""The ops that quantised layers become, whichever library quantised them.

Each runs in PyTorch too, for a node that ends up there.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from refcompiler.ir import graphs, ops, symbols
from refcompiler.ir.ops import aten
from refcompiler.support.registry import FLOAT8, FLOAT8S, has_float8
from refcompiler.torch_compat import OpOverload

FAKE_QUANTIZE = ops.family(
    """
    fake_quantize_per_tensor_affine fake_quantize_per_tensor_affine_cachemask
    fake_quantize_per_channel_affine fake_quantize_per_channel_affine_cachemask
    _fake_quantize_per_tensor_affine_cachemask_tensor_qparams
    """
)
PACKED_MATMULS = ops.family("_weight_int4pack_mm _weight_int4pack_mm_for_cpu")
# The ops of ATen that quantise, or that read quantised values.
ATEN_OPS = (
    FAKE_QUANTIZE
    | PACKED_MATMULS
    | ops.family("_scaled_mm _weight_int8pack_mm fused_moving_avg_obs_fake_quant")
)
# The names of ops whose scale and zero point are numbers in the graph, but belong with the weights.
WITH_LITERAL_SCALES = [f"quantized_decomposed.{x}quantize_per_tensor.default" for x in ("", "de")]
DTYPES = frozenset({torch.int8, torch.uint8, *FLOAT8S})
# A smaller constant is not worth keeping narrow. Some libraries pack a weight into a vector.
_MIN_MATRIX, _MIN_VECTOR = 1 << 8, 1 << 14
_PRODUCTS = ops.family("addmm bmm convolution linear matmul mm") | ops.CONVOLUTIONS


def is_weight(constant: Tensor | None) -> bool:
    """Whether a constant is a quantised weight, which must not be widened at compile time."""
    if constant is None or constant.dtype not in DTYPES or constant.layout != torch.strided:
        return False
    is_large = constant.numel() >= (_MIN_MATRIX if constant.dim() > 1 else _MIN_VECTOR)
    return is_large and bool(constant.view(torch.uint8).max() > 1)  # zeros and ones are a mask


def weights_in(graph: Graph) -> dict[Node, torch.dtype]:
    """The quantised weights, and what is computed from them and other constants alone.

    Each comes with the dtype that the weight is stored in.
    """
    constants, found = set[Node](), dict[Node, torch.dtype]()
    for node in graph.nodes:
        operands = node.all_input_nodes
        if node.target in _PRODUCTS or node.target in (LINEAR, INT4_LINEAR):
            continue
        if node.op in ("get_attr", "call_function") and constants.issuperset(operands):
            constants.add(node)
            if is_weight(graphs.constant_of(node)):
                found[node] = graphs.value(node).dtype
            elif sources := [x for x in operands if x in found]:
                found[node] = found[sources[0]]
    return found


def dequantize(q: Tensor, scale: Tensor, zero_point: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`(q - zero_point) * scale`. Each dimension of those two has one entry for each block."""
    blocked, shape = in_blocks(q.float(), scale)
    if zero_point is not None:
        blocked = blocked - zero_point.reshape(shape).float()
    return (blocked * scale.reshape(shape).float()).reshape(q.shape).to(dtype)


def in_blocks(x: Tensor, scale: Tensor) -> tuple[Tensor, list[int]]:
    """`x` with each blocked dimension split in two, and the shape that `scale` broadcasts in."""
    shape = list(scale.shape)
    for dim, count in reversed(list(enumerate(scale.shape))):
        if isinstance(count, int) and count not in (1, x.shape[dim]):
            x = x.unflatten(dim, (count, -1))
            shape.insert(dim + 1, 1)
    return x, shape


def quantized_linear(
    x: Tensor,
    weight: Tensor,
    x_scale: Tensor | None,
    weight_scale: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
    fast_accum: bool,
) -> Tensor:
    """`x @ weight.T * x_scale * weight_scale + bias`, for 8-bit `x` and `weight`.

    `x_scale` is a column and `weight_scale` a row. Either may have a single entry.
    """
    if not has_kernel(x, weight):
        sums = x.double() @ weight.double().T
    elif weight.dtype == torch.int8:
        sums = aten._int_mm(x.contiguous(), weight.contiguous().T)
    else:
        assert x_scale is not None
        assert weight_scale is not None
        operands = x.contiguous(), weight.contiguous().T
        how = {"out_dtype": dtype, "use_fast_accum": fast_accum}
        # The kernels that apply the scales and the bias exist only for these dtypes.
        takes_bias = bias is None or bias.dtype == dtype != torch.float32
        if x_scale.numel() == weight_scale.numel() == 1 and takes_bias:
            return aten._scaled_mm(*operands, x_scale, weight_scale, bias, **how)
        if dtype != torch.float32 and takes_bias:
            rows, columns = x_scale.expand(len(x), 1), weight_scale.expand(1, len(weight))
            return aten._scaled_mm(*operands, rows.contiguous(), columns.contiguous(), bias, **how)
        one = x_scale.new_ones(())
        sums = aten._scaled_mm(*operands, one, one, **{**how, "out_dtype": torch.float32})
    for scale in (x_scale, weight_scale):
        sums = sums if scale is None else sums * scale
    return (sums if bias is None else sums + bias).to(dtype)


def has_kernel(x: Tensor, weight: Tensor) -> bool:
    """Whether PyTorch can multiply these in 8 bits."""
    if not x.is_cuda or x.dtype != weight.dtype:
        return False
    if weight.dtype == torch.int8:
        return not any(size % 8 for size in weight.shape) and symbols.hint(x.shape[0]) > 16
    is_aligned = not any(size % 16 for size in weight.shape)
    return weight.dtype == FLOAT8 and is_aligned and has_float8(x.device)


def engine_multiplies(x: Tensor, weight: Tensor, result: torch.dtype) -> bool:
    """Whether TensorRT can multiply these in 8 bits."""
    is_known = x.dtype == torch.int8 or (x.dtype == FLOAT8 and has_float8(x.device))
    return is_known and x.dtype == weight.dtype and result.is_floating_point


def int4_linear(x: Tensor, packed: Tensor, scale: Tensor, offset: Tensor | None) -> Tensor:
    """`x @ (unpack(packed) * scale + offset).T`, with a scale for each group along a row."""
    weight = unpack(packed).unflatten(1, (scale.shape[1], -1)) * scale.float().unsqueeze(2)
    if offset is not None:
        weight = weight + offset.unsqueeze(2)
    return x @ weight.flatten(1).to(x.dtype).T


def has_int4_kernel(x: Tensor, packed: Tensor, scale: Tensor, offset: Tensor | None) -> bool:
    """Whether `_weight_int4pack_mm` can compute an `int4_linear`."""
    is_aligned = not len(packed) % 8 and x.shape[1] // scale.shape[1] in (32, 64, 128, 256)
    dtypes = {each.dtype for each in (x, offset) if each is not None}
    return x.is_cuda and dtypes == {torch.bfloat16} and is_aligned


def for_int4_kernel(packed: Tensor, scale: Tensor, offset: Tensor | None) -> tuple[Any, ...]:
    """An `int4_linear`'s weights as the arguments of `_weight_int4pack_mm`."""
    terms = 2 * packed.shape[1]
    # It takes values from 0 to 15 that stand for 8 less, with the first of a pair in the high bits.
    swapped = (packed << 4 | packed >> 4) ^ 0x88
    tiled = aten._convert_weight_to_int4pack(swapped, math.gcd(terms // 16, 8))
    table = torch.stack([scale.T, torch.zeros_like(scale.T) if offset is None else offset.T], 2)
    return tiled, terms // scale.shape[1], table.contiguous()


def pack(q: Tensor) -> Tensor:
    """Values from -8 to 7, two to a byte. The first is in the low bits, as TensorRT has it."""
    nibbles = q.to(torch.int8).view(torch.uint8) & 15
    return (nibbles[..., ::2] | nibbles[..., 1::2] << 4).contiguous()


def unpack(packed: Tensor) -> Tensor:
    signed = packed.view(torch.int8)
    return torch.stack([signed << 4 >> 4, signed >> 4], -1).flatten(-2)


def _define(function: Callable[..., Tensor], like: Callable[..., Tensor]) -> OpOverload:
    """Make an op of a function. `like` gives its result's shape and dtype."""
    name = function.__name__
    _library.define(name + torch.library.infer_schema(function, mutates_args=()))
    _library.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"refcompiler::{name}", like, lib=_library)
    return getattr(torch.ops.refcompiler, name).default


_library = torch.library.Library("refcompiler", "FRAGMENT")
DEQUANTIZE = _define(dequantize, lambda q, _, __, dtype: torch.empty_like(q, dtype=dtype))
LINEAR = _define(
    quantized_linear, lambda x, w, *rest: x.new_empty(x.shape[0], len(w), dtype=rest[3])
)
INT4_LINEAR = _define(int4_linear, lambda x, packed, *_: x.new_empty(x.shape[0], len(packed)))
OPS = (DEQUANTIZE, LINEAR, INT4_LINEAR)
