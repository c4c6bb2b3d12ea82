"""A strongly typed TensorRT network, with PyTorch's broadcasting and scalars on top."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from refcompiler.conversion.library import Library
from refcompiler.conversion.value import Operand, Size, Value, axes
from refcompiler.registry import INTEGERS
from refcompiler.settings import Settings

# Over so few elements, the softmax and normalization layers have the fault that `_spread` avoids.
SHORT_REDUCTION = 7
# With a longer one, TensorRT-RTX's convolution kernels read the wrong pixels.
MAX_STRIDE = 8
PRODUCTS = {"matrix_multiply", "convolution_nd", "deconvolution_nd"}


class Network:
    """What a converter writes to. `dtype` and `shape` describe the result it has to produce."""

    def __init__(self, library: Library, settings: Settings) -> None:
        self.library, self.trt, self.settings = library, library.trt, settings
        typed = getattr(self.trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
        self.builder = library.new_builder()  # its own, since one is not thread-safe
        created = self.builder.create_network(0 if typed is None else 1 << int(typed))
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
            stored.append(item.cpu().contiguous().resolve_neg())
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
        operands = self._aligned(left, right)
        if op == "PROD":  # TensorRT-RTX would drop the bias in `relu(x @ w + b) * y`
            operands = [x.apart() if "activation" in x.epilogue and x.rank else x for x in operands]
        return self.layer("elementwise", *_spread(operands), operation)

    def unary(self, op: str, x: Value) -> Value:
        return self.layer("unary", x, getattr(self.trt.UnaryOperation, op))

    def activation(self, kind: str, x: Value, **attributes: float) -> Value:
        result = self.layer("activation", x, getattr(self.trt.ActivationType, kind), **attributes)
        if "matrix_multiply" in self.kinds and kind not in ("SIGMOID", "TANH"):
            result.epilogue = frozenset({"activation"})
        return result

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        """Always a layer. Of two casts in a row, TensorRT-RTX may drop either.

        It drops the second after a product. It drops the first if it takes that for exact, as it
        does any cast from an integer to a float, or between the short floats.
        """
        source = x.apart() if "rounding" in x.epilogue and x.rank else x
        if "inexact" in source.epilogue:
            source = x.with_rank(max(x.rank, 1)).apart().reshape(x.shape)
        result = self.layer("cast", source, self.library.dtypes[dtype])
        result.sizes, result.epilogue = lambda: x.shape, source.epilogue
        rounds = x.dtype.is_floating_point and dtype not in (torch.float32, torch.bool)
        if rounds and self.kinds & PRODUCTS:
            result.epilogue |= {"rounding"}
        if dtype.is_floating_point and (x.dtype in INTEGERS or x.dtype.itemsize == dtype.itemsize):
            result.epilogue |= {"inexact"}
        return result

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
        return [self.cast(x, torch.float32) for x in operands]


def _spread(operands: list[Value]) -> list[Value]:
    """Broadcast explicitly, except constant numbers. It costs no kernel, and avoids two faults.

    Ahead of a reduction, TensorRT-RTX takes an implicitly broadcast `x[..., :1]` for `x` itself,
    and it turns short reductions into such slices. It also fails to build `mask & False`.
    """

    def explicit(x: Value) -> Value:
        wider = {d: y for y in operands for d in range(x.rank) if x.dims[d] == 1 != y.dims[d]}
        if not wider or (x.constant is not None and x.dtype != torch.bool):
            return x
        return x.expand([wider.get(dim, x).shape[dim] for dim in range(x.rank)])

    return [explicit(x) for x in operands]
