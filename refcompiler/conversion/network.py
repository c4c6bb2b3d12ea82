"""A strongly typed TensorRT network, with PyTorch's broadcasting and scalars on top."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from refcompiler.conversion.library import INT4, Library
from refcompiler.conversion.value import Operand, Size, Value, axes
from refcompiler.conversion.workarounds.producers import Producers
from refcompiler.conversion.workarounds.table import (
    SHORT_REDUCTION,
    WORKAROUNDS,
    is_added_too_soon,
    is_row_statistic,
)
from refcompiler.options.settings import Settings
from refcompiler.support.registry import INTEGERS


class Network:
    """The network that converters add layers to.

    `dtype`, `shape` and `examples` describe the node being converted, and are set for each node.
    """

    def __init__(self, library: Library, settings: Settings) -> None:
        self.library, self.trt, self.settings = library, library.trt, settings
        typed = getattr(self.trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
        self.builder = library.new_builder()  # one per network: a builder is not thread-safe
        created = self.builder.create_network(0 if typed is None else 1 << int(typed))
        self.definition = library.checked(created, "create a network")
        # Each layer's weights, by layer name. TensorRT does not copy them, so they must stay alive.
        # The simulator reads them here, since TensorRT cannot return bfloat16 weights.
        self.layer_weights: dict[str, list[torch.Tensor]] = {}
        self.producers = Producers(self.trt)
        self.memo: dict[Any, Any] = {}  # for work that several nodes share
        self.written: dict[Value, Value] = {}  # the new value of each input written in place
        self.dtype = torch.float32
        self.examples: list[Any] = []  # the arguments as eager PyTorch has them
        self.result_shapes: Callable[[], list[list[Size]]] = list

    @property
    def shape(self) -> list[Size]:
        return self.result_shapes()[0]

    def add(self, kind: str, *arguments: Any, loop: Any = None, **attributes: Any) -> Any:
        """Call `add_<kind>`, passing torch tensors as weights, and set attributes on the layer.

        The layers on the boundary of a loop are added to that `loop`.
        """
        stored = []

        def unwrap(item: Any) -> Any:
            if not isinstance(item, torch.Tensor):
                return item.tensor if isinstance(item, Value) else item
            stored.append(item.cpu().contiguous().resolve_neg())
            dtype = self.library.dtypes[item.dtype]
            count = item.numel() * (2 if item.dtype == INT4 else 1)
            return self.trt.Weights(dtype, stored[-1].data_ptr(), count)

        layer = getattr(loop or self.definition, f"add_{kind}")(*map(unwrap, arguments))
        self.library.checked(layer, f"add a {kind} layer")
        if stored:
            self.layer_weights[layer.name] = stored
        for name, setting in attributes.items():
            setattr(layer, name, setting)
        self.producers.record(layer)
        return layer

    def set_input(self, layer: Any, index: int, value: Value) -> None:
        """Replace one of a layer's fixed settings, such as its shape, with a computed value."""
        layer.set_input(index, value.tensor)
        self.producers.record(layer)

    def needs(self, workaround: str, *values: Value) -> bool:
        """Whether the library needs a workaround and, given values, any of them is at risk."""
        applies_to = WORKAROUNDS[workaround].applies_to
        if workaround not in self.library.workarounds:
            return False
        return not values or any(applies_to(value.producer) for value in values)

    def layer(self, kind: str, *arguments: Any, **attributes: Any) -> Value:
        """Like `add`, returning the layer's output."""
        return self.output_of(self.add(kind, *arguments, **attributes))

    def output_of(self, layer: Any, shape: Sequence[Size] | None = None) -> Value:
        result = Value(self, layer.get_output(0))
        if shape is not None:
            result.sizes = lambda: list(shape)
        return result

    def constant(self, number: Operand, dtype: torch.dtype = torch.int64) -> Value:
        """A Python number as a constant of `dtype`. A `Value` is cast to `dtype` instead."""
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
        if op in ("PROD", "DIV"):  # TensorRT may turn a division into a product
            operands = [
                x.fusion_barrier() if x.rank and self.needs("lost-bias", x) else x for x in operands
            ]
        if op == "SUM" and operands[0].dtype == torch.float32 and self.needs("added-too-soon"):
            operands = [
                x.fusion_barrier() if is_added_too_soon(x.producer, other.producer) else x
                for x, other in zip(operands, reversed(operands), strict=True)
            ]
        if op in ("AND", "OR") and any(self._may_be_all(x, op == "OR") for x in operands):
            integers = [x.to(torch.int32) for x in operands]
            return self.elementwise("MAX" if op == "OR" else "MIN", *integers) > 0
        if op == "DIV" and left is right and self.needs("quotient-with-itself"):
            operands[1] = operands[1].fusion_barrier()
        return self.layer("elementwise", *self._broadcast(operands), operation)

    def _may_be_all(self, mask: Value, truth: bool) -> bool:
        """Whether a faulty library may find, as it builds, that a mask is `truth` throughout."""
        return self.needs("constant-mask", mask) and (
            mask.constant is None or bool((mask.constant == truth).all())
        )

    def unary(self, op: str, x: Value) -> Value:
        if op == "NEG" and not x.dtype.is_floating_point:  # standard TensorRT negates only floats
            return 0 - x
        if op == "NEG" and self.needs("negated-zero", x):
            return x * -1
        return self.layer("unary", x, getattr(self.trt.UnaryOperation, op))

    def activation(self, kind: str, x: Value, **attributes: float) -> Value:
        return self.layer("activation", x, getattr(self.trt.ActivationType, kind), **attributes)

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        """Add a cast layer, even for a constant. Converters usually want `Value.to`."""
        source = x.fusion_barrier() if x.rank and self.needs("lost-second-cast", x) else x
        if self.needs("lost-first-cast", source):
            source = x.fusion_barrier()
        result = self.layer("cast", source, self.library.dtypes[dtype])
        result.sizes = lambda: x.shape
        truncates = x.dtype.is_floating_point and dtype in INTEGERS
        if truncates and self.needs("integers-after-matmul", x):
            return result.fusion_barrier()
        return result

    def quantize(self, x: Value, dtype: torch.dtype) -> Value:
        """Round to int8 or float8, and saturate. Only `dequantize` can read the result."""
        if x.rank == 0:  # the layer needs a dimension
            return self.quantize(x.with_rank(1), dtype).reshape([])
        x = x if x.dtype.is_floating_point else x.to(torch.float32)
        return self.layer("quantize", x, self.constant(1, x.dtype), self.library.dtypes[dtype])

    def dequantize(self, x: Value, dtype: torch.dtype) -> Value:
        """The same numbers as an int8 or float8 value has, in a wider float dtype."""
        return self.layer("dequantize", x, self.constant(1, dtype), self.library.dtypes[dtype])

    def where(self, condition: Value, then: Operand, otherwise: Operand) -> Value:
        values = [condition, *self._aligned(then, otherwise)]
        rank = max(value.rank for value in values)
        return self.layer("select", *self._broadcast([value.with_rank(rank) for value in values]))

    def reduce(self, op: str, x: Value, dims: Iterable[int], keepdim: bool) -> Value:
        if x.rank == 0:
            return x
        operation = getattr(self.trt.ReduceOperation, op)
        return self.layer("reduce", x, operation, axes(x, dims), keepdim)

    def isnan(self, x: Value) -> Value:
        return self.unary("ISNAN", x)

    def any(self, mask: Value, dims: Iterable[int], keepdim: bool) -> Value:
        return self.reduce("MAX", mask.to(torch.bool).to(torch.int32), dims, keepdim) > 0

    def writes_out_softmax(self, length: int) -> bool:
        """Whether a softmax over this many elements is too short for TensorRT's own layer."""
        return 0 <= length <= SHORT_REDUCTION and self.needs("short-reduction")

    def softmax(self, x: Value, dim: int) -> Value:
        if x.rank == 0 or self.writes_out_softmax(x.dims[dim]):
            powers = self.unary("EXP", x.widened() - self.reduce("MAX", x.widened(), [dim], True))
            return (powers / self.reduce("SUM", powers, [dim], True)).to(x.dtype)
        if x.rank < 2:  # the layer needs two dimensions
            return self.softmax(x.with_rank(2), -1).reshape(x.shape)
        return self.layer("softmax", x, axes=axes(x, [dim]))

    def iota(self, length: Size) -> Value:
        """0, 1, ... as int64."""
        if isinstance(length, int):
            return Value(self, torch.arange(length))
        linspace, int32 = self.trt.FillOperation.LINSPACE, self.library.dtypes[torch.int32]
        layer = self.add("fill", (1,), linspace, int32)
        self.set_input(layer, 0, self.vector([length]))
        self.set_input(layer, 1, self.constant(0, torch.int32))
        self.set_input(layer, 2, self.constant(1, torch.int32).reshape([1]))
        return self.output_of(layer, [length]).to(torch.int64)

    def maximum(self, left: Size, right: Size) -> Size:
        """The larger of two sizes."""
        static = isinstance(left, int) and isinstance(right, int)
        return max(left, right) if static else self.elementwise("MAX", left, right)

    def accumulated(self, *operands: Value) -> list[Value]:
        """Cast a matmul's or convolution's float16 operands to float32 if `use_fp32_acc` is set."""
        widen = self.settings.use_fp32_acc and operands[0].dtype == torch.float16
        if not widen:
            return list(operands)
        # Casting in the network, not before it, lets TensorRT keep float16 weights and kernels.
        return [self.cast(x, torch.float32) for x in operands]

    def _broadcast(self, operands: list[Value]) -> list[Value]:
        """Broadcast operands of equal rank explicitly, if the library has "implicit-broadcast"."""

        def expanded(x: Value) -> Value:
            wider = {d: y for y in operands for d in range(x.rank) if x.dims[d] == 1 != y.dims[d]}
            is_number = x.constant is not None and x.dtype != torch.bool
            is_per_image = x.rank > 3 and x.dims[0] > 1 and set(x.dims[1:]) == {1}
            is_misread = is_per_image and self.needs("batch-taken-for-bias", *operands)
            if not wider or (is_number and not is_misread):
                return x
            if list(wider) == [x.rank - 1] and is_row_statistic(x.producer):
                return x
            return x.expand([wider.get(dim, x).shape[dim] for dim in range(x.rank)])

        return list(map(expanded, operands)) if self.needs("implicit-broadcast") else operands
