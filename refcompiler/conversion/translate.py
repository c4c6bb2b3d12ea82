"""Walks a segment's graph and calls each node's converter."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from refcompiler.conversion.library import Library
from refcompiler.conversion.network import Network
from refcompiler.conversion.sizes import Sizes
from refcompiler.conversion.value import Value
from refcompiler.errors import TensorRTError, first_line
from refcompiler.ir import graphs, symbols
from refcompiler.options.settings import Settings
from refcompiler.support import registry
from refcompiler.support.registry import network_dtype


@dataclasses.dataclass(frozen=True)
class InputBinding:
    """How one of a segment's arguments is passed to its engine."""

    name: str
    argument: int  # its position among the segment's arguments
    dtype: torch.dtype  # in the network
    profile: list[tuple[int, ...]]  # min, opt and max shape
    # Whether it is an integer n, passed as an empty tensor of shape (n, 0) so that TensorRT treats
    # it like any other dynamic size.
    is_size: bool


@dataclasses.dataclass(frozen=True)
class OutputBinding:
    """How one of an engine's outputs becomes the tensor that the segment returns."""

    name: str
    dtype: torch.dtype  # in the network
    returned_dtype: torch.dtype
    # The network writes the dimensions in eager's memory order; this permutation undoes that.
    restore: tuple[int, ...] | None


@dataclasses.dataclass(frozen=True)
class Bindings:
    inputs: list[InputBinding]
    outputs: list[OutputBinding]
    is_dynamic: bool


@dataclasses.dataclass(frozen=True)
class Translation:
    net: Network
    bindings: Bindings


def translate(
    graph: Graph, ranges: symbols.Ranges, library: Library, settings: Settings
) -> Translation:
    """Convert a graph. The network shares its constants' memory, so they must not change."""
    library.take_errors()  # discard errors from earlier networks
    net = Network(library, settings)
    sizes = Sizes(net)
    values, inputs = _add_inputs(net, sizes, graphs.placeholders(graph), ranges)

    def read(node: Node) -> Any:
        return values[node] if node in values else sizes(graphs.value(node))

    for node in graph.nodes:
        if (constant := graphs.constant_of(node)) is not None:
            values[node] = Value(net, constant)
        elif graphs.is_getitem(node):
            values[node] = values[node.args[0]][node.args[1]]
        elif node.op == "call_function":
            try:
                values[node] = _convert(net, sizes, node, read)
            except Exception as error:
                reason = str(error) if isinstance(error, TensorRTError) else first_line(error)
                raise TensorRTError(f"converting {graphs.describe(node)}: {reason}") from error
    outputs = [
        _add_output(net, f"output{index}", values[node], graphs.value(node))
        for index, node in enumerate(graphs.outputs(graph))
    ]
    is_dynamic = bool(symbols.symbols_in(graphs.value(graphs.placeholders(graph))))
    return Translation(net, Bindings(inputs, outputs, is_dynamic))


def _convert(net: Network, sizes: Sizes, node: Node, read: Any) -> Any:
    entry = registry.CONVERTERS.get(node.target)  # type: ignore[call-overload]
    if entry is None:  # a loaded graph may need a user's converter that is not registered
        raise TensorRTError("it has no converter")
    expected = graphs.tensors_in(graphs.value(node))[: entry.results]
    net.dtype = torch.float32 if expected[0].dtype == torch.float64 else expected[0].dtype
    net.result_shapes = lambda: [list(map(sizes, example.shape)) for example in expected]
    net.examples = graphs.value(list(graphs.arguments(node).values()))
    arguments = map_arg(list(graphs.arguments(node).values()), read)
    made = entry.convert(net, *arguments)
    made = list(made) if isinstance(made, list | tuple) else [made]
    if len(made) != len(expected) or not all(isinstance(result, Value) for result in made):
        kinds = [type(result).__name__ for result in made]
        raise TensorRTError(
            f"its converter must return {len(expected)} network value(s), not {kinds}"
        )
    results = [_conform(*pair, sizes) for pair in zip(made, expected, strict=True)]
    return results[0] if isinstance(graphs.value(node), torch.Tensor) else results


def _conform(result: Value, example: torch.Tensor, sizes: Sizes) -> Value:
    """Cast a converter's result to eager's dtype, and check its shape against eager's."""
    wanted = [symbols.expression(size) for size in example.shape]
    if result.rank != len(wanted) or any(
        got >= 0 and size.is_Integer and got != size
        for got, size in zip(result.dims, wanted, strict=True)
    ):
        raise TensorRTError(
            f"the network has shape {result.dims} where PyTorch has {tuple(wanted)}"
        )
    result = result.to(example.dtype)
    if any(got < 0 and size.is_Integer for got, size in zip(result.dims, wanted, strict=True)):
        return result.reshape(list(map(sizes, wanted)))  # tell TensorRT what it failed to infer
    result.sizes = lambda: list(map(sizes, wanted))
    return result


def _add_inputs(
    net: Network, sizes: Sizes, nodes: Sequence[Node], ranges: symbols.Ranges
) -> tuple[dict[Any, Any], list[InputBinding]]:
    values, bindings = {}, []

    def add(index: int, shape: Sequence[Any], dtype: torch.dtype, is_size: bool) -> Value:
        name, shape = f"input{index}", [symbols.expression(size) for size in shape]
        dims = [int(size) if size.is_Integer else -1 for size in shape]
        tensor = net.definition.add_input(name, net.library.dtypes[dtype], dims)
        net.library.checked(tensor, f"add the input {nodes[index].name}")
        # Sizes are read from a separate `Value`. The one that converters get looks its shape up in
        # `sizes`, so reading from that one would recurse.
        measured = Value(net, tensor)
        for dim, size in enumerate(shape):
            if not size.is_Integer:
                tensor.set_dimension_name(dim, str(size))  # equal names promise equal sizes
                sizes.offer(size, functools.partial(lambda at: measured.shape[at], dim))
        bindings.append(InputBinding(name, index, dtype, symbols.profile(shape, ranges), is_size))
        value = Value(net, tensor)
        value.sizes = lambda: list(map(sizes, shape))
        return value

    examples = graphs.value(list(nodes))
    for index, example in enumerate(examples):
        if isinstance(example, torch.Tensor):
            values[nodes[index]] = add(index, example.shape, network_dtype(example.dtype), False)
            if example.dtype in registry.SHORT_INTEGERS:
                values[nodes[index]].within = example.dtype
    for index, example in enumerate(examples):
        size = symbols.expression(example) if isinstance(example, torch.SymInt) else None
        if size is not None and size.is_Symbol and size not in sizes:
            add(index, [size, 0], torch.float32, True)
    return values, bindings


def _add_output(net: Network, name: str, value: Value, example: torch.Tensor) -> OutputBinding:
    order = _memory_order(example)
    # The identity layer lets an input, or another output, be an output too.
    tensor = net.layer("identity", value.permute(order)).tensor
    tensor.name = name
    net.definition.mark_output(tensor)
    restore = None if order == sorted(order) else tuple(map(order.index, range(len(order))))
    return OutputBinding(name, network_dtype(example.dtype), example.dtype, restore)


def _memory_order(example: torch.Tensor) -> list[int]:
    """Dimensions from outermost to innermost in memory. Those of size 1 or stride 0 stay put."""
    strides = list(map(symbols.hint, example.stride()))
    telling = [
        dim for dim, size in enumerate(example.shape) if strides[dim] and symbols.hint(size) > 1
    ]
    by_stride = iter(sorted(telling, key=lambda dim: -strides[dim]))
    return [next(by_stride) if dim in telling else dim for dim in range(example.dim())]
