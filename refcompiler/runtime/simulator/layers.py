"""What each kind of TensorRT layer computes.

Each function reads a layer's attributes and returns the computation, which outlives the network.
tests/runtime/test_simulator_against_engine.py checks each against the real engine.
"""

import functools
import itertools
import math
from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from refcompiler.conversion.library import INT4
from refcompiler.runtime.simulator.models import Compute, LayerModel, require

LAYERS: dict[str, LayerModel] = {}


def _layer(
    kind: str, class_name: str, /, inputs: float = 1, free: str = "", **only: Collection[Any]
) -> Callable[[Callable[..., Compute]], Callable[..., Compute]]:
    """Register a kind of layer. `LayerModel` explains the arguments."""

    def register(prepare: Callable[..., Compute]) -> Callable[..., Compute]:
        LAYERS[kind] = LayerModel(class_name, prepare, inputs, free.split(), only)
        return prepare

    return register


def _dims(mask: int) -> list[int]:
    return [dim for dim in range(mask.bit_length()) if mask >> dim & 1]


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast as TensorRT does: floats saturate, and NaN becomes 0 in int32, the minimum in int64."""
    if dtype == INT4:
        return x  # held unpacked, as int8
    if not x.is_floating_point() or dtype not in (torch.int32, torch.int64):
        return x.to(dtype)
    limits, x = torch.iinfo(dtype), x.double()
    x = x.nan_to_num(0 if dtype == torch.int32 else limits.min).clamp(min=limits.min)
    return torch.where(x >= limits.max, limits.max, x.to(dtype))


def _as_tf32(x: Tensor) -> Tensor:
    """A matmul or convolution operand in float32, rounded to TF32 as TensorRT-RTX rounds it."""
    if x.dtype != torch.float32:
        return x.float()
    rounded = ((x.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
    return torch.where(x.isfinite(), rounded, x)


def _accumulate(
    over: Callable[[slice], Tensor], count: int, terms: int, dtype: torch.dtype
) -> Tensor:
    """Sum a matmul or convolution over its `count` inner items, each of `terms` terms.

    `over(part)` gives the partial sum for a slice of the items. TensorRT-RTX keeps a float16 sum in
    float16, rounding it after about every 16 terms. We round at most 64 times, which shows the loss
    and any overflow at a bearable cost.
    """
    if dtype != torch.float16:
        return over(slice(None))
    step = max(math.ceil(16 / terms), math.ceil(count / 64))
    total = over(slice(step)).half()
    for start in range(step, count, step):
        total = (total + over(slice(start, start + step))).half()
    return total


@_layer("CONSTANT", "IConstantLayer", free="shape")
def constant(layer: Any, weights: Tensor | None) -> Compute:
    if weights is not None and weights.dtype == INT4:  # the first of a pair is in the low bits
        pairs = weights.view(torch.uint8).flatten()
        weights = (torch.stack([pairs % 16, pairs // 16], 1).to(torch.int8) + 8) % 16 - 8
    shaped = (torch.empty(0) if weights is None else weights).reshape(tuple(layer.shape))
    return lambda: shaped


@_layer("RECURRENCE", "IRecurrenceLayer", inputs=2)
@_layer("IDENTITY", "IIdentityLayer")
@_layer("CAST", "ICastLayer", free="to_type")
def identity(layer: Any) -> Compute:
    return lambda x: x  # every result is then cast to the dtype that the network declares


@_layer("QUANTIZE", "IQuantizeLayer", inputs=2, free="axis to_type", block_shape=[None])
def quantize(layer: Any) -> Compute:
    is_int8 = layer.get_output(0).dtype.name == "INT8"

    def compute(x: Tensor, scale: Tensor) -> Tensor:
        require(not scale.dim(), "only one scale for the whole tensor is modelled")
        scaled = x.float() / scale.float()
        return scaled.round().nan_to_num().clamp(-128, 127) if is_int8 else scaled.clamp(-448, 448)

    return compute


@_layer("DEQUANTIZE", "IDequantizeLayer", inputs=2, free="axis to_type", block_shape=[None])
def dequantize(layer: Any) -> Compute:
    axis = layer.axis

    def compute(x: Tensor, scale: Tensor) -> Tensor:
        require(scale.dim() in (0, x.dim()), "a scale for each channel is not modelled")
        if scale.dim():
            scale = scale.repeat_interleave(x.shape[axis] // scale.shape[axis], axis)
        return x.float() * scale.float()

    return compute


@_layer("SHAPE", "IShapeLayer")
def shape(layer: Any) -> Compute:
    return lambda x: torch.tensor(x.shape, dtype=torch.int64)


def _divide(left: Tensor, right: Tensor, rounding: str) -> Tensor:
    if left.is_floating_point():
        return (left / right).floor() if rounding == "floor" else left / right
    return torch.div(left, right, rounding_mode=rounding)


_ELEMENTWISE: dict[str, Compute] = {
    "SUM": torch.add,
    "SUB": torch.sub,
    "PROD": torch.mul,
    "DIV": lambda left, right: _divide(left, right, "trunc"),
    "FLOOR_DIV": lambda left, right: _divide(left, right, "floor"),
    "POW": torch.pow,
    # The engine ignores a NaN in one operand, and which one depends on the dtype. Ignore it in
    # both.
    "MAX": torch.fmax,
    "MIN": torch.fmin,
    "AND": torch.logical_and,
    "OR": torch.logical_or,
    "XOR": torch.logical_xor,
    "EQUAL": torch.eq,
    "GREATER": torch.gt,
    "LESS": torch.lt,
}


@_layer("ELEMENTWISE", "IElementWiseLayer", inputs=2, op=_ELEMENTWISE)
def elementwise(layer: Any) -> Compute:
    return _ELEMENTWISE[layer.op.name]


_AS_IN_TORCH = """
    abs acos acosh asin asinh atan atanh ceil cos cosh erf exp floor isinf isnan log neg round sin
    sinh sqrt tan
"""
_UNARY: dict[str, Compute] = {
    **{name.upper(): getattr(torch, name) for name in _AS_IN_TORCH.split()},
    "NOT": torch.logical_not,
    "RECIP": torch.reciprocal,
    "SIGN": lambda x: torch.where(x.isnan(), x, x.sign()),
}


@_layer("UNARY", "IUnaryLayer", op=_UNARY)
def unary(layer: Any) -> Compute:
    return _UNARY[layer.op.name]


_ACTIVATIONS: dict[str, Compute] = {
    "RELU": torch.relu,
    "SIGMOID": torch.sigmoid,
    "TANH": torch.tanh,
    "GELU_ERF": F.gelu,
    "GELU_TANH": lambda x: F.gelu(x, approximate="tanh"),
}


@_layer("ACTIVATION", "IActivationLayer", free="alpha beta", type=[*_ACTIVATIONS, "HARD_SIGMOID"])
def activation(layer: Any) -> Compute:
    if layer.type.name == "HARD_SIGMOID":
        slope, shift = layer.alpha, layer.beta
        return lambda x: (x.float() * slope + shift).clamp(0, 1)
    return _ACTIVATIONS[layer.type.name]


@_layer("SELECT", "ISelectLayer", inputs=3)
def select(layer: Any) -> Compute:
    return torch.where


@_layer(
    "SHUFFLE",
    "IShuffleLayer",
    inputs=2,
    free="first_transpose reshape_dims second_transpose zero_is_placeholder",
)
def shuffle(layer: Any) -> Compute:
    first, second = list(layer.first_transpose), list(layer.second_transpose)
    zero_copies = layer.zero_is_placeholder
    fixed = None if layer.reshape_dims is None else tuple(layer.reshape_dims)

    def compute(x: Tensor, given: Tensor | None = None) -> Tensor:
        x = x.permute(first[: x.dim()])
        sizes = fixed if given is None else given.tolist()
        if sizes is not None:
            x = x.reshape([x.shape[d] if zero_copies and not n else n for d, n in enumerate(sizes)])
        return x.permute(second[: x.dim()])

    return compute


@_layer(
    "SLICE", "ISliceLayer", inputs=4, free="start shape stride", mode=["STRICT_BOUNDS"], axes=[None]
)
def slice_(layer: Any) -> Compute:
    dynamic = {i for i in range(1, layer.num_inputs) if layer.get_input(i) is not None}
    names = enumerate(("start", "shape", "stride"), start=1)
    fixed = [None if index in dynamic else list(getattr(layer, name)) for index, name in names]

    def compute(x: Tensor, *given: Any) -> Tensor:
        parts = [
            given[index].tolist() if part is None else part for index, part in enumerate(fixed)
        ]
        for dim, (start, size, stride) in enumerate(zip(*parts, strict=True)):
            if (start, size, stride) == (0, x.shape[dim], 1):
                continue
            positions = start + stride * torch.arange(size)
            inside = (positions >= 0) & (positions < x.shape[dim])
            require(bool(inside.all()), "the slice is out of bounds")
            x = x.index_select(dim, positions)
        return x

    return compute


@_layer("CONCATENATION", "IConcatenationLayer", inputs=math.inf, free="axis")
def concatenation(layer: Any) -> Compute:
    axis = layer.axis
    return lambda *parts: torch.cat(parts, axis)


@_layer(
    "GATHER",
    "IGatherLayer",
    inputs=2,
    free="axis",
    mode=["DEFAULT", "ELEMENT"],
    num_elementwise_dims=[0],
)
def gather(layer: Any) -> Compute:
    axis, by_element = layer.axis, layer.mode.name == "ELEMENT"
    is_dynamic = layer.get_input(0).shape[axis] < 0

    def compute(x: Tensor, indices: Tensor) -> Tensor:
        if is_dynamic:
            require(not (indices < 0).any(), "a negative index is undefined on a dynamic axis")
        # A negative index counts from the end, and one out of bounds reads zero.
        size, padded = x.shape[axis], x
        indices = torch.where(indices < 0, indices + size, indices).long()
        outside = (indices < 0) | (indices >= size)
        if outside.any():
            padded = torch.cat([x, torch.zeros_like(x.narrow(axis, 0, 1))], axis)
            indices = indices.masked_fill(outside, size)
        if by_element:
            return padded.gather(axis, indices)
        picked = padded.index_select(axis, indices.flatten())
        return picked.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))

    return compute


@_layer("SCATTER", "IScatterLayer", inputs=3, free="axis", mode=["ND"])
def scatter(layer: Any) -> Compute:
    return lambda x, indices, updates: x.index_put(indices.unbind(-1), updates)


@_layer(
    "KV_CACHE_UPDATE",
    "IKVCacheUpdateLayer",
    inputs=3,
    cache_mode=["LINEAR"],
    update_form=["PADDED_BHND"],
    update_lengths=[None],
)
def kv_cache_update(layer: Any) -> Compute:
    def compute(cache: Tensor, rows: Tensor, starts: Tensor) -> Tensor:
        for whole, part, start in zip(cache, rows, starts.tolist(), strict=True):
            require(start >= 0, "it writes before the start of its cache")
            whole.narrow(1, start, part.shape[1]).copy_(part)
        return cache

    return compute


@_layer(
    "RESIZE",
    "IResizeLayer",
    free="scales cubic_coeff exclude_outside",
    shape=[None],
    resize_mode=["NEAREST"],
    coordinate_transformation=["ASYMMETRIC"],
    nearest_rounding=["FLOOR"],
    selector_for_single_pixel=["FORMULA"],
)
def resize(layer: Any) -> Compute:
    scales = list(layer.scales)

    def compute(x: Tensor) -> Tensor:
        for dim, scale in enumerate(scales):
            x = x.index_select(dim, (torch.arange(int(x.shape[dim] * scale)) / scale).long())
        return x

    return compute


@_layer("FILL", "IFillLayer", inputs=3, free="shape alpha beta to_type", operation=["LINSPACE"])
def fill(layer: Any) -> Compute:
    fixed: list[Any] = [layer.shape, layer.alpha, [layer.beta]]

    def compute(*given: Any) -> Tensor:
        pairs = itertools.zip_longest(fixed, given)
        sizes, start, steps = (setting if x is None else x.tolist() for setting, x in pairs)
        dtype = torch.float64 if isinstance(start + steps[0], float) else torch.int64
        ramps = [step * torch.arange(n, dtype=dtype) for n, step in zip(sizes, steps, strict=True)]
        return start + sum(torch.meshgrid(ramps, indexing="ij"))

    return compute


def _skipping_nan(x: Tensor, neutral: float) -> Tensor:
    return torch.where(x.isnan(), neutral, x) if x.is_floating_point() else x


_REDUCTIONS: dict[str, Compute] = {
    "SUM": torch.sum,
    "AVG": torch.mean,
    "PROD": lambda x, dims, keep: functools.reduce(lambda y, d: y.prod(d, keep), dims[::-1], x),
    "MAX": lambda x, *how: torch.amax(_skipping_nan(x, -math.inf), *how),
    "MIN": lambda x, *how: torch.amin(_skipping_nan(x, math.inf), *how),
}


@_layer("REDUCE", "IReduceLayer", free="axes keep_dims", op=_REDUCTIONS)
def reduce(layer: Any) -> Compute:
    function, dims, keep = _REDUCTIONS[layer.op.name], _dims(layer.axes), layer.keep_dims
    return lambda x: function(x, dims, keep)


@_layer("TOPK", "ITopKLayer", inputs=2, free="axes k indices_type", op=["MAX", "MIN"])
def topk(layer: Any) -> Compute:
    [dim], largest, fixed = _dims(layer.axes), layer.op.name == "MAX", layer.k

    def compute(x: Tensor, k: Tensor | int = fixed) -> tuple[Tensor, ...]:
        x = _skipping_nan(x, -math.inf if largest else math.inf)
        ranked = x.sort(dim=dim, descending=largest, stable=True)
        return tuple(part.narrow(dim, 0, int(k)) for part in ranked)

    return compute


@_layer("CUMULATIVE", "ICumulativeLayer", inputs=2, op=["SUM"], exclusive=[False], reverse=[False])
def cumulative(layer: Any) -> Compute:
    return lambda x, axis: x.cumsum(int(axis))


@_layer("SOFTMAX", "ISoftMaxLayer", free="axes")
def softmax(layer: Any) -> Compute:
    [dim] = _dims(layer.axes)
    return lambda x: x.float().softmax(dim)


@_layer(
    "NORMALIZATION",
    "INormalizationLayer",
    inputs=3,
    free="axes epsilon is_v2",
    num_groups=[1],
    compute_precision=["FLOAT"],
)
def normalization(layer: Any) -> Compute:
    dims, epsilon = _dims(layer.axes), layer.epsilon

    def compute(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
        centred = x.float() - x.float().mean(dims, keepdim=True)
        variance = centred.square().mean(dims, keepdim=True)
        return centred * (variance + epsilon).rsqrt() * scale + bias

    return compute


# The layers on a loop's boundary. `interpreter` runs the loop, and says what each is called with.


@_layer("TRIP_LIMIT", "ITripLimitLayer", kind=["COUNT"])
def trip_limit(layer: Any) -> Compute:
    return int


@_layer("ITERATOR", "IIteratorLayer", free="axis reverse")
def iterator(layer: Any) -> Compute:
    axis, reverse = layer.axis, layer.reverse
    return lambda x, turn: x.select(axis, -1 - turn if reverse else turn)


@_layer("LOOP_OUTPUT", "ILoopOutputLayer", inputs=2, free="axis kind")
def loop_output(layer: Any) -> Compute:
    axis, kind = layer.axis, layer.kind.name

    def compute(turns: list[Tensor], last: Tensor, length: Tensor | None = None) -> Tensor:
        if kind == "LAST_VALUE":
            return last
        require(length is not None and int(length) == len(turns), "padding is not modelled")
        return torch.stack(turns[::-1] if kind == "REVERSE" else turns, axis)

    return compute


_OF_MATRICES = ["NONE", "TRANSPOSE"]


@_layer("MATRIX_MULTIPLY", "IMatrixMultiplyLayer", inputs=2, op0=_OF_MATRICES, op1=_OF_MATRICES)
def matrix_multiply(layer: Any) -> Compute:
    transposed = [op.name == "TRANSPOSE" for op in (layer.op0, layer.op1)]

    def compute(*operands: Tensor) -> Tensor:
        left, right = (x.mT if flag else x for x, flag in zip(operands, transposed, strict=True))
        dtype, left, right = left.dtype, _as_tf32(left), _as_tf32(right)
        return _accumulate(
            lambda part: left[..., part] @ right[..., part, :], left.shape[-1], 1, dtype
        )

    return compute


_WINDOW = "stride_nd padding_nd pre_padding post_padding"
_FILTER = f"{_WINDOW} kernel_size_nd dilation_nd num_groups num_output_maps"
_EXPLICIT = ["EXPLICIT_ROUND_DOWN"]


def _padding(layer: Any) -> list[int]:
    """In the order that `F.pad` takes."""
    pairs = zip(layer.pre_padding, layer.post_padding, strict=True)
    return [size for pair in reversed(list(pairs)) for size in pair]


def _with_weights(convolve: Compute, kernel: Tensor | None, bias: Tensor | None) -> Compute:
    """Give `convolve` its kernel, and add the bias. An input of the layer replaces either."""

    def compute(x: Tensor, taps: Tensor | None = None, shift: Tensor | None = None) -> Tensor:
        result = convolve(x, kernel if taps is None else taps)
        shift = bias if shift is None else shift
        return result if shift is None else result + shift.float().view(-1, *[1] * (x.dim() - 2))

    return compute


@_layer("CONVOLUTION", "IConvolutionLayer", inputs=3, free=_FILTER, padding_mode=_EXPLICIT)
def convolution(layer: Any, kernel: Tensor | None, bias: Tensor | None) -> Compute:
    window, padding, maps = tuple(layer.kernel_size_nd), _padding(layer), layer.num_output_maps
    stride, dilation, groups = tuple(layer.stride_nd), tuple(layer.dilation_nd), layer.num_groups
    convolve = {2: F.conv2d, 3: F.conv3d}[len(window)]

    def compute(x: Tensor, given: Tensor) -> Tensor:
        weight = _as_tf32(given.reshape(maps, -1, *window))
        grouped = F.pad(_as_tf32(x), padding).unflatten(1, (groups, -1))

        def over(part: slice) -> Tensor:
            channels = grouped[:, :, part].flatten(1, 2)
            return convolve(channels, weight[:, part], None, stride, 0, dilation, groups)

        return _accumulate(over, weight.shape[1], math.prod(window), x.dtype)

    return _with_weights(compute, kernel, bias)


@_layer("DECONVOLUTION", "IDeconvolutionLayer", inputs=3, free=_FILTER, padding_mode=_EXPLICIT)
def deconvolution(layer: Any, kernel: Tensor | None, bias: Tensor | None) -> Compute:
    window, maps, groups = tuple(layer.kernel_size_nd), layer.num_output_maps, layer.num_groups
    stride, dilation, padding = tuple(layer.stride_nd), tuple(layer.dilation_nd), _padding(layer)
    convolve = {2: F.conv_transpose2d, 3: F.conv_transpose3d}[len(window)]

    def compute(x: Tensor, given: Tensor) -> Tensor:
        weight = _as_tf32(given.reshape(groups, -1, maps // groups, *window))
        grouped = _as_tf32(x).unflatten(1, (groups, -1))

        def over(part: slice) -> Tensor:
            operands = grouped[:, :, part].flatten(1, 2), weight[:, part].flatten(0, 1)
            return convolve(*operands, None, stride, 0, 0, groups, dilation)

        result = _accumulate(over, weight.shape[1], math.prod(window), x.dtype)
        return F.pad(result, [-size for size in padding])

    return _with_weights(compute, kernel, bias)


@_layer(
    "POOLING",
    "IPoolingLayer",
    free=f"{_WINDOW} window_size_nd average_count_excludes_padding blend_factor",
    type=["MAX", "AVERAGE"],
    padding_mode=_EXPLICIT,
)
def pooling(layer: Any) -> Compute:
    window, stride, padding = tuple(layer.window_size_nd), tuple(layer.stride_nd), _padding(layer)
    is_max, excludes_padding = layer.type.name == "MAX", layer.average_count_excludes_padding

    def windows(x: Tensor, outside: float) -> Tensor:
        x = F.pad(x, padding, value=outside)
        for dim, (size, step) in enumerate(zip(window, stride, strict=True), x.dim() - len(window)):
            x = x.unfold(dim, size, step)
        return x.flatten(-len(window))

    def compute(x: Tensor) -> Tensor:
        if is_max:
            return windows(_skipping_nan(x, -math.inf), -math.inf).amax(-1)
        counts = windows(torch.ones_like(x).float(), 0 if excludes_padding else 1).sum(-1)
        return windows(x.float(), 0).sum(-1) / counts

    return compute
