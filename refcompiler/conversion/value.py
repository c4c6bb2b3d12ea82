"""A tensor in a network, with the reshaping and the operators of a torch tensor."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import torch

from refcompiler.conversion.workarounds.producers import CONSTANT, Producer
from refcompiler.support.registry import FLOAT8S, SHORT_INTEGERS, network_dtype

if TYPE_CHECKING:
    from refcompiler.conversion.network import Network

Size: TypeAlias = "int | Value"  # a dynamic size is a 0-dim int64 value
Operand: TypeAlias = "bool | int | float | Value"

_FLOAT8_OVERFLOW = 464  # anything larger rounds past 448, the largest float8_e4m3fn


def _arithmetic(op: str, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        return self.net.elementwise(op, *((other, self) if reflected else (self, other)))

    return method


class Value:
    """A tensor in the network. Operators broadcast, and need operands of one dtype.

    A constant stays a torch tensor until a layer reads it, so casts and reshapes of weights
    happen at compile time.
    """

    def __init__(self, net: Network, source: Any) -> None:
        self.net = net
        # the short integer dtype that this int32 stands for, or the float8 that this float16 does
        self.within: torch.dtype | None = None
        # If this value was clamped to float8's range, the value before that.
        self.unclamped: Value | None = None
        self.stored: Any = source  # for a constant, the tensor in its own dtype
        if isinstance(source, torch.Tensor) and source.dtype in SHORT_INTEGERS | FLOAT8S:
            self.within, source = source.dtype, source.to(network_dtype(source.dtype))
        self.constant: torch.Tensor | None = source if isinstance(source, torch.Tensor) else None
        self._tensor = None if self.constant is not None else source
        self._casts: dict[torch.dtype, Value] = {}
        self.sizes: Callable[[], list[Size]] | None = None  # if set, `shape` needs no shape layer
        try:
            self.dims = tuple(source.shape)  # -1 where TensorRT does not know the size yet
        except (RuntimeError, ValueError):
            raise net.library.failure("infer a layer's shape") from None
        self.rank = len(self.dims)
        self.dtype: torch.dtype = net.library.torch_dtypes.get(source.dtype, source.dtype)

    @property
    def tensor(self) -> Any:
        """The `ITensor`."""
        if self._tensor is None:
            assert self.constant is not None
            stored = self.constant.to(network_dtype(self.dtype))
            self._tensor = self.net.add("constant", self.dims, stored).get_output(0)
        return self._tensor

    @property
    def producer(self) -> Producer:
        """The layer that computes this value."""
        return CONSTANT if self.constant is not None else self.net.producers.of(self._tensor)

    @functools.cached_property
    def shape(self) -> list[Size]:
        if -1 not in self.dims:
            return list(self.dims)
        if self.sizes is not None:
            return self.sizes()
        whole = self.net.layer("shape", self)
        return [
            size if size >= 0 else whole.take(self.net.constant(dim))
            for dim, size in enumerate(self.dims)
        ]

    def to(self, dtype: torch.dtype) -> Value:
        """Cast as PyTorch does. The network holds the result in `network_dtype(dtype)`."""
        dtype = torch.float32 if dtype == torch.float64 else dtype
        if dtype in (self.dtype, self.within):
            return self
        if dtype not in self._casts:
            if self.constant is not None:
                cast = Value(self.net, self.constant.to(dtype))
            elif dtype in SHORT_INTEGERS:
                whole = self.to(torch.int64) if self.dtype.is_floating_point else self
                limits = torch.iinfo(dtype)
                cast = (whole.to(torch.int32) - limits.min) % (1 << limits.bits) + limits.min
                cast.within = dtype
            elif dtype in FLOAT8S:
                cast = self._rounded_to_float8(dtype)
            else:
                cast = self.net.cast(self, dtype)
            self._casts[dtype] = cast
        return self._casts[dtype]

    def _rounded_to_float8(self, dtype: torch.dtype) -> Value:
        x = self if self.dtype.is_floating_point else self.to(torch.float32)
        large, infinite = _become_nan(dtype, self.net.settings.device)
        if (source := self.unclamped) is not None:  # rounding saturates anyway
            # This changes no value, but keeps TensorRT from scaling by a slow division.
            x = self.net.where(self.net.isnan(source), math.nan, source)
        elif infinite:
            limit = _FLOAT8_OVERFLOW if large else torch.finfo(x.dtype).max
            x = self.net.where(abs(x) > limit, math.nan, x)
        result = self.net.dequantize(self.net.quantize(x, dtype), network_dtype(dtype))
        result.within, result.sizes = dtype, lambda: self.shape
        return result

    def widened(self) -> Value:
        """Cast half precision to float32, and leave other dtypes alone."""
        return self.to(torch.float32) if self.dtype.is_floating_point else self

    def reshape(self, shape: Sequence[Size]) -> Value:
        static = all(isinstance(size, int) for size in shape)
        if static and tuple(shape) == self.dims:
            return self
        if static and self.constant is not None:
            return Value(self.net, self.constant.reshape(shape))  # type: ignore[arg-type]
        layer = self.net.add("shuffle", self)
        layer.zero_is_placeholder = False
        if static:
            layer.reshape_dims = tuple(shape)
        else:
            self.net.set_input(layer, 1, self.net.vector(shape))
        result = self.net.output_of(layer, shape)
        result.within = self.within
        return result

    def permute(self, order: Iterable[int]) -> Value:
        order = [dim % self.rank for dim in order]
        if order == sorted(order):
            return self
        if self.constant is not None:
            return Value(self.net, self.constant.permute(order))
        result = self.net.layer("shuffle", self, first_transpose=tuple(order))
        result.within, result.sizes = self.within, lambda: [self.shape[dim] for dim in order]
        return result

    def with_rank(self, rank: int) -> Value:
        """Add leading dimensions of size 1, up to `rank`."""
        return self if rank == self.rank else self.reshape([1] * (rank - self.rank) + self.shape)

    def slice(self, start: Sequence[Size], shape: Sequence[Size], stride: Sequence[Size]) -> Value:
        """Element `i` is `self[start + i * stride]`."""
        if self.net.needs("reversal-of-one-element"):
            stride = [1 if _same(n, 1) else step for n, step in zip(shape, stride, strict=True)]
        if self.net.needs("strided-slice", self):
            for dim, step in enumerate(stride):
                if not (isinstance(step, int) and abs(step) < 2):
                    picked = self.take(self.net.iota(shape[dim]) * step + start[dim], dim)
                    start, stride = list(start), list(stride)
                    start[dim], stride[dim] = 0, 1
                    return picked.slice(start, shape, stride)
        parts = (start, shape, stride)
        known = [[size if isinstance(size, int) else 1 for size in part] for part in parts]
        layer = self.net.add("slice", self, *known)
        for index, part in enumerate(parts, start=1):
            if not all(isinstance(size, int) for size in part):
                self.net.set_input(layer, index, self.net.vector(part))
        return self.net.output_of(layer, shape)

    def pad(self, start: Sequence[Size], shape: Sequence[Size], fill: Operand) -> Value:
        """Element `i` is `self[start + i]`, or `fill` where that is out of bounds.

        It uses a gather and a select: the slice layer's fill mode has the fault "filling-slice".
        """
        x = self
        for dim, (first, size, own) in enumerate(zip(start, shape, self.shape, strict=True)):
            if not (_same(first, 0) and _same(size, own)):
                places = self.net.iota(size) + first
                inside = ((places > -1) & (places < own)).along(dim, x.rank)
                x = self.net.where(inside, x.take(places.clip(0, own - 1), dim), fill)
        return x

    def narrow(self, dim: int, start: Size, length: Size, step: Size = 1) -> Value:
        def along(rest: Sequence[Size], size: Size) -> list[Size]:
            return [size if axis == dim % self.rank else other for axis, other in enumerate(rest)]

        rank = self.rank
        return self.slice(
            along([0] * rank, start), along(self.shape, length), along([1] * rank, step)
        )

    def take(self, indices: Value, dim: int = 0) -> Value:
        """Gather along `dim`, which the dimensions of `indices` replace in the result."""
        if self.constant is not None and indices.constant is not None and indices.rank == 1:
            return Value(
                self.net, self.constant[(slice(None),) * (dim % self.rank) + (indices.constant,)]
            )
        return self.net.layer("gather", self, indices, dim % self.rank)

    def fusion_barrier(self) -> Value:
        """The same values, behind a gather that TensorRT does not look through when it fuses."""
        if self.rank == 0:
            return self.with_rank(1).fusion_barrier().reshape([])
        dim = min(range(self.rank), key=lambda dim: (self.dims[dim] < 0, self.dims[dim]))
        return self.take(self.net.iota(self.shape[dim]), dim)

    def along(self, dim: int, rank: int) -> Value:
        """A vector, shaped to broadcast along one dimension of a tensor of this rank."""
        return self.reshape([*self.shape, *[1] * (rank - 1 - dim % rank)])

    def unsqueeze(self, dim: int) -> Value:
        dim %= self.rank + 1
        return self.reshape([*self.shape[:dim], 1, *self.shape[dim:]])

    def clip(self, low: Operand, high: Operand) -> Value:
        """Clamp to the bounds. Unlike `torch.clamp`, it turns a NaN into one of them."""
        return self.net.elementwise("MIN", high, self.net.elementwise("MAX", low, self))

    def expand(self, shape: Sequence[Size]) -> Value:
        source = self.with_rank(len(shape))
        if all(map(_same, source.shape, shape)):
            return source
        stride = [0 if isinstance(size, int) and size == 1 else 1 for size in source.shape]
        return source.slice([0] * len(shape), shape, stride)

    __add__, __radd__ = _arithmetic("SUM"), _arithmetic("SUM", True)
    __sub__, __rsub__ = _arithmetic("SUB"), _arithmetic("SUB", True)
    __mul__, __rmul__ = _arithmetic("PROD"), _arithmetic("PROD", True)
    __truediv__, __rtruediv__ = _arithmetic("DIV"), _arithmetic("DIV", True)
    __floordiv__, __rfloordiv__ = _arithmetic("FLOOR_DIV"), _arithmetic("FLOOR_DIV", True)
    __and__, __or__, __xor__ = _arithmetic("AND"), _arithmetic("OR"), _arithmetic("XOR")
    __lt__, __gt__, equals = _arithmetic("LESS"), _arithmetic("GREATER"), _arithmetic("EQUAL")

    def __mod__(self, divisor: Operand) -> Value:
        """The integer remainder, with the divisor's sign as in Python."""
        return self - self // divisor * divisor

    def __neg__(self) -> Value:
        return self.net.unary("NEG", self)

    def __abs__(self) -> Value:
        return self.net.unary("ABS", self)

    def __invert__(self) -> Value:
        return self.net.unary("NOT", self)

    def __bool__(self) -> bool:
        raise TypeError("a network value is not known at compile time")


@functools.cache
def _become_nan(dtype: torch.dtype, device: torch.device | None) -> list[bool]:
    """Whether a large number and an infinity do, in this PyTorch. TensorRT saturates both."""
    return torch.tensor([1e4, math.inf], device=device).to(dtype).float().isnan().tolist()


def _same(left: Size, right: Size) -> bool:
    return left is right or (isinstance(left, int) and left == right)


def axes(x: Value, dims: Iterable[int]) -> int:
    """Dimensions as TensorRT's bit mask."""
    return sum({1 << (dim % x.rank) for dim in dims})


def product(sizes: Iterable[Size]) -> Size:
    sizes = list(sizes)
    dynamic = [size for size in sizes if isinstance(size, Value)]
    static = math.prod(size for size in sizes if isinstance(size, int))
    return functools.reduce(operator.mul, dynamic + [static] * (static != 1 or not dynamic))
