"""A strongly typed TensorRT network, with PyTorch's broadcasting and scalars on top."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import torch

from refcompiler.conversion.library import Library
from refcompiler.registry import SHORT_INTEGERS
from refcompiler.settings import Settings
from refcompiler.support import network_dtype

Size: TypeAlias = "int | Value"  # a dynamic size is a 0-dim int64 value
Operand: TypeAlias = "bool | int | float | Value"

# Over so few elements, the softmax and normalization layers have the fault that `_spread` avoids.
SHORT_REDUCTION = 7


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
        self.within: torch.dtype | None = None  # a short integer whose range holds every element
        if isinstance(source, torch.Tensor) and source.dtype in SHORT_INTEGERS:
            source = source.int()
        self.constant: torch.Tensor | None = source if isinstance(source, torch.Tensor) else None
        self._tensor = None if self.constant is not None else source
        self._casts: dict[torch.dtype, Value] = {}
        self.sizes: Callable[[], list[Size]] | None = None  # a better source than a shape layer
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
        """Cast as PyTorch does. The result's `dtype` is the one that the network holds it in."""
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
            else:
                cast = self.net.layer("cast", self, self.net.library.dtypes[dtype])
                cast.sizes = lambda: self.shape
            self._casts[dtype] = cast
        return self._casts[dtype]

    def widened(self) -> Value:
        """In float32 if this is a shorter float."""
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
            layer.set_input(1, self.net.vector(shape).tensor)
        return self.net.output_of(layer, shape)

    def permute(self, order: Iterable[int]) -> Value:
        order = [dim % self.rank for dim in order]
        if order == sorted(order):
            return self
        if self.constant is not None:
            return Value(self.net, self.constant.permute(order))
        result = self.net.layer("shuffle", self, first_transpose=tuple(order))
        result.sizes = lambda: [self.shape[dim] for dim in order]
        return result

    def with_rank(self, rank: int) -> Value:
        """With leading dimensions of size 1."""
        return self if rank == self.rank else self.reshape([1] * (rank - self.rank) + self.shape)

    def slice(self, start: Sequence[Size], shape: Sequence[Size], stride: Sequence[Size]) -> Value:
        """Element `i` is `self[start + i * stride]`."""
        # A reversal of one element would be moved above the reduction that made it.
        stride = [1 if _same(size, 1) else step for size, step in zip(shape, stride, strict=True)]
        parts = (start, shape, stride)
        known = [[size if isinstance(size, int) else 1 for size in part] for part in parts]
        layer = self.net.add("slice", self, *known)
        for index, part in enumerate(parts, start=1):
            if not all(isinstance(size, int) for size in part):
                layer.set_input(index, self.net.vector(part).tensor)
        return self.net.output_of(layer, shape)

    def pad(self, start: Sequence[Size], shape: Sequence[Size], fill: Operand) -> Value:
        """Element `i` is `self[start + i]`, or `fill` where that is out of bounds.

        The slice layer can fill too, but TensorRT-RTX then gives wrong results between convolutions.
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
        """Replace a dimension with those of the indices."""
        if self.constant is not None and indices.constant is not None and indices.rank == 1:
            return Value(
                self.net, self.constant[(slice(None),) * (dim % self.rank) + (indices.constant,)]
            )
        return self.net.layer("gather", self, indices, dim % self.rank)

    def apart(self) -> Value:
        """The same values, behind a gather that TensorRT does not look through when it fuses."""
        dim = min(range(self.rank), key=lambda dim: (self.dims[dim] < 0, self.dims[dim]))
        return self.take(self.net.iota(self.shape[dim]), dim)

    def along(self, dim: int, rank: int) -> Value:
        """A vector, shaped to broadcast along one dimension of a tensor of this rank."""
        return self.reshape([*self.shape, *[1] * (rank - 1 - dim % rank)])

    def unsqueeze(self, dim: int) -> Value:
        dim %= self.rank + 1
        return self.reshape([*self.shape[:dim], 1, *self.shape[dim:]])

    def clip(self, low: Operand, high: Operand) -> Value:
        """A NaN becomes a bound."""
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
        """Of integers, with the divisor's sign."""
        return self - self // divisor * divisor

    def __neg__(self) -> Value:
        return self.net.unary("NEG", self)

    def __abs__(self) -> Value:
        return self.net.unary("ABS", self)

    def __invert__(self) -> Value:
        return self.net.unary("NOT", self)

    def __bool__(self) -> bool:
        raise TypeError("a network value is not known at compile time")


class Network:
    """What a converter writes to. `dtype` and `shape` describe the result it has to produce."""

    def __init__(self, library: Library, settings: Settings) -> None:
        self.library, self.trt, self.settings = library, library.trt, settings
        typed = getattr(self.trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
        created = library.builder.create_network(0 if typed is None else 1 << int(typed))
        self.definition = library.checked(created, "create a network")
        # By layer name. TensorRT borrows their memory, and cannot give bfloat16 weights back.
        self.layer_weights: dict[str, list[torch.Tensor]] = {}
        self.kinds: set[str] = set()  # of the layers so far
        self.memo: dict[Any, Any] = {}  # for work that several nodes share
        self.dtype = torch.float32
        self.examples: list[Any] = []  # the arguments as eager PyTorch has them
        self.result_shapes: Callable[[], list[list[Size]]] = list

    @property
    def shape(self) -> list[Size]:
        return self.result_shapes()[0]

    def add(self, kind: str, *arguments: Any, **attributes: Any) -> Any:
        """Call `add_<kind>`, passing torch tensors as weights, and set attributes on the layer."""
        stored = []

        def unwrap(item: Any) -> Any:
            if not isinstance(item, torch.Tensor):
                return item.tensor if isinstance(item, Value) else item
            # A copy, so that the simulator is as deaf to later writes as an engine is.
            stored.append(torch.empty(item.shape, dtype=item.dtype).copy_(item))
            dtype = self.library.dtypes[item.dtype]
            return self.trt.Weights(dtype, stored[-1].data_ptr(), item.numel())

        self.kinds.add("transpose" if "first_transpose" in attributes else kind)
        layer = getattr(self.definition, f"add_{kind}")(*map(unwrap, arguments))
        self.library.checked(layer, f"add a {kind} layer")
        if stored:
            self.layer_weights[layer.name] = stored
        for name, setting in attributes.items():
            setattr(layer, name, setting)
        return layer

    def layer(self, kind: str, *arguments: Any, **attributes: Any) -> Value:
        """Like `add`, returning the layer's output."""
        return self.output_of(self.add(kind, *arguments, **attributes))

    def output_of(self, layer: Any, shape: Sequence[Size] | None = None) -> Value:
        result = Value(self, layer.get_output(0))
        if shape is not None:
            result.sizes = lambda: list(shape)
        return result

    def constant(self, number: Operand, dtype: torch.dtype = torch.int64) -> Value:
        """A Python number, or a value, in a dtype."""
        if isinstance(number, Value):
            return number.to(dtype)
        key = (repr(number), dtype)
        if key not in self.memo:
            exact = torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else None)
            self.memo[key] = Value(self, exact).to(dtype)
        return self.memo[key]

    def vector(self, sizes: Sequence[Size]) -> Value:
        """Sizes as a 1-D shape tensor."""
        key = ("vector", *sizes)
        if key not in self.memo:
            if all(isinstance(size, int) for size in sizes):
                self.memo[key] = Value(self, torch.tensor(sizes, dtype=torch.int64))
            else:
                self.memo[key] = self.concatenate([self.constant(s).reshape([1]) for s in sizes], 0)
        return self.memo[key]

    def concatenate(self, parts: Sequence[Value], dim: int) -> Value:
        if len(parts) == 1:
            return parts[0]
        tensors = [part.tensor for part in parts]
        return self.layer("concatenation", tensors, axis=dim % parts[0].rank)

    def _aligned(self, *operands: Operand) -> list[Value]:
        dtype = next(item.dtype for item in operands if isinstance(item, Value))
        values = [
            item if isinstance(item, Value) else self.constant(item, dtype) for item in operands
        ]
        return [value.with_rank(max(other.rank for other in values)) for value in values]

    def elementwise(self, op: str, left: Operand, right: Operand) -> Value:
        operation = getattr(self.trt.ElementWiseOperation, op)
        return self.layer("elementwise", *_spread(self._aligned(left, right)), operation)

    def unary(self, op: str, x: Value) -> Value:
        return self.layer("unary", x, getattr(self.trt.UnaryOperation, op))

    def activation(self, kind: str, x: Value, **attributes: float) -> Value:
        return self.layer("activation", x, getattr(self.trt.ActivationType, kind), **attributes)

    def where(self, condition: Value, then: Operand, otherwise: Operand) -> Value:
        values = [condition, *self._aligned(then, otherwise)]
        rank = max(value.rank for value in values)
        return self.layer("select", *_spread([value.with_rank(rank) for value in values]))

    def reduce(self, op: str, x: Value, dims: Iterable[int], keepdim: bool) -> Value:
        if x.rank == 0:
            return x
        operation = getattr(self.trt.ReduceOperation, op)
        return self.layer("reduce", x, operation, axes(x, dims), keepdim)

    def isnan(self, x: Value) -> Value:
        return self.unary("ISNAN", x)

    def any(self, mask: Value, dims: Iterable[int], keepdim: bool) -> Value:
        return self.reduce("MAX", mask.to(torch.bool).to(torch.int32), dims, keepdim) > 0

    def softmax(self, x: Value, dim: int) -> Value:
        if x.rank == 0 or 0 <= x.dims[dim] <= SHORT_REDUCTION:
            powers = self.unary("EXP", x.widened() - self.reduce("MAX", x.widened(), [dim], True))
            return (powers / self.reduce("SUM", powers, [dim], True)).to(x.dtype)
        if x.rank < 2:  # the layer needs two dimensions
            return self.softmax(x.with_rank(2), -1).reshape(x.shape)
        result = self.layer("softmax", x, axes=axes(x, [dim]))
        self.memo["normalized", result] = True  # so it is no slice of anything
        return result

    def iota(self, length: Size) -> Value:
        """0, 1, ... as int64."""
        if isinstance(length, int):
            return Value(self, torch.arange(length))
        linspace, int32 = self.trt.FillOperation.LINSPACE, self.library.dtypes[torch.int32]
        layer = self.add("fill", (1,), linspace, int32)
        layer.set_input(0, self.vector([length]).tensor)
        layer.set_input(1, self.constant(0, torch.int32).tensor)
        layer.set_input(2, self.constant(1, torch.int32).reshape([1]).tensor)
        return self.output_of(layer, [length]).to(torch.int64)

    def maximum(self, left: Size, right: Size) -> Size:
        """Of two sizes."""
        static = isinstance(left, int) and isinstance(right, int)
        return max(left, right) if static else self.elementwise("MAX", left, right)

    def accumulated(self, *operands: Value) -> list[Value]:
        """The operands of a product, in the dtype that its sum should be kept in."""
        widen = self.settings.use_fp32_acc and operands[0].dtype == torch.float16
        if not widen:
            return list(operands)
        # Casting in the network, not before it, lets TensorRT keep float16 weights and kernels.
        return [self.layer("cast", x, self.library.dtypes[torch.float32]) for x in operands]


def _same(left: Size, right: Size) -> bool:
    return left is right or (isinstance(left, int) and left == right)


def _spread(operands: list[Value]) -> list[Value]:
    """Broadcast explicitly, except constant numbers. It costs no kernel, and avoids two faults.

    Ahead of a reduction, TensorRT-RTX takes an implicitly broadcast `x[..., :1]` for `x` itself, and
    it turns short reductions into such slices. It also fails to build `mask & False`.
    """

    def explicit(x: Value) -> Value:
        wider = {d: y for y in operands for d in range(x.rank) if x.dims[d] == 1 != y.dims[d]}
        if not wider or (x.constant is not None and x.dtype != torch.bool):
            return x
        return x.expand([wider.get(dim, x).shape[dim] for dim in range(x.rank)])

    return [explicit(x) for x in operands]


def axes(x: Value, dims: Iterable[int]) -> int:
    """Dimensions as TensorRT's bit mask."""
    return sum({1 << (dim % x.rank) for dim in dims})


def product(sizes: Iterable[Size]) -> Size:
    sizes = list(sizes)
    dynamic = [size for size in sizes if isinstance(size, Value)]
    static = math.prod(size for size in sizes if isinstance(size, int))
    return functools.reduce(operator.mul, dynamic + [static] * (static != 1 or not dynamic))
