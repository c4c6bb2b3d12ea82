"""Walks a segment's graph and calls each node's converter."""

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from refcompiler.conversion.library import Library
from refcompiler.conversion.network import Network
from refcompiler.conversion.quantized_weight import QuantizedWeight
from refcompiler.conversion.sizes import Sizes
from refcompiler.conversion.value import Value
from refcompiler.conversion.workarounds.producers import PRODUCTS
from refcompiler.errors import TensorRTError, first_line
from refcompiler.ir import graphs, in_place, quantized, symbols
from refcompiler.ir.ops import aten
from refcompiler.options.settings import Settings
from refcompiler.support import registry
from refcompiler.support.registry import FLOAT8, bound_dtype, network_dtype

PRODUCT = "[product]"  # in the metadata of a layer that has a matmul or a convolution in it
_LAST = [0, 2, 3, 1]  # the order of a channels-last tensor's dimensions in memory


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
    written_dim: int | None = None  # if the engine writes to it in place; see `in_place.as_cache`
    # Its min, opt and max shape in the engine's other profiles, which come before `profile`.
    narrower: list[list[tuple[int, ...]]] = dataclasses.field(default_factory=list)
    order: tuple[int, ...] | None = None  # of its dimensions in the network, if channels come last


@dataclasses.dataclass(frozen=True)
class OutputBinding:
    """How one of an engine's outputs becomes the tensor that the segment returns."""

    name: str
    dtype: torch.dtype  # in the network
    returned_dtype: torch.dtype
    # The network writes the dimensions in eager's memory order; this permutation undoes that.
    restore: tuple[int, ...] | None
    aliases: int | None = None  # the position of the input whose memory it is


@dataclasses.dataclass(frozen=True)
class Bindings:
    inputs: list[InputBinding]
    outputs: list[OutputBinding]
    is_dynamic: bool
    has_counts: bool = False  # some of its sizes depend on data, and so change from call to call
    # What `places_in` says of the graph. It is not stored with an engine.
    places: Mapping[str, str] = dataclasses.field(default_factory=dict, compare=False)

    @property
    def profiles(self) -> list[tuple[list[tuple[int, ...]], ...]]:
        """For each of the engine's profiles, each input's min, opt and max shape."""
        found = list(zip(*([*x.narrower, x.profile] for x in self.inputs), strict=True))
        return [profile for index, profile in enumerate(found) if profile not in found[:index]]


@dataclasses.dataclass(frozen=True)
class Translation:
    net: Network
    bindings: Bindings


def translate(
    graph: Graph,
    ranges: symbols.Ranges,
    library: Library,
    settings: Settings,
    names: Sequence[str] = (),
    narrower: symbols.Profiles = (),
) -> Translation:
    """Convert a graph. The network shares its constants' memory, so they must not change.

    An engine that stands alone is given `names` for its inputs and outputs, and all of them are
    contiguous. `narrower` are further profiles, within `ranges`.
    """
    library.take_errors()  # discard errors from earlier networks
    net = Network(library, settings)
    sizes = Sizes(net)
    arguments, results = graphs.placeholders(graph), graphs.outputs(graph)
    input_names = names[: len(arguments)] or [f"input{i}" for i in range(len(arguments))]
    output_names = names[len(arguments) :] or [f"output{i}" for i in range(len(results))]
    counts = symbols.count_ranges(graphs.value(arguments))
    profiles = [{**ranges, **counts}] if counts else [*narrower, ranges]
    values, inputs = _add_inputs(net, sizes, arguments, input_names, profiles, bool(names))
    owners: list[Node] = []  # the node that each layer was added for

    def claim_layers(node: Node) -> None:
        owners.extend([node] * (net.definition.num_layers - len(owners)))

    def read(node: Node) -> Any:
        return values[node] if node in values else sizes(graphs.value(node))

    for node in graph.nodes:
        if (constant := graphs.constant_of(node)) is not None:
            values[node] = (QuantizedWeight if quantized.is_weight(constant) else Value)(
                net, constant
            )
        elif graphs.is_getitem(node):
            values[node] = values[node.args[0]][node.args[1]]
        # A step on the way to a size has no example value, and `sizes` computes the size itself.
        elif node.op == "call_function" and "val" in node.meta and not graphs.is_size(node):
            try:
                values[node] = _convert(net, sizes, node, read)
            except Exception as error:
                reason = str(error) if isinstance(error, TensorRTError) else first_line(error)
                raise TensorRTError(f"converting {graphs.describe(node)}: {reason}") from error
            claim_layers(node)
    outputs = []
    for name, node in zip(output_names, results, strict=True):
        if node.target is in_place.WRITE_ROWS:
            outputs.append(_add_alias(net, name, values[node.args[0]], inputs))
            continue
        example = graphs.value(node)
        order = list(range(example.dim())) if names else _memory_order(example)
        dtype = torch.int8 if _quantizes(node) and not names else bound_dtype(example)
        outputs.append(_add_output(net, name, values[node], dtype, example.dtype, order))
        claim_layers(node.all_input_nodes[0] if graphs.is_getitem(node) else node)
    _name_layers(net, owners)
    is_dynamic = bool(symbols.symbols_in(graphs.value(arguments)))
    return Translation(net, Bindings(inputs, outputs, is_dynamic, bool(counts), places_in(graph)))


def _name_layers(net: Network, owners: Sequence[Node]) -> None:
    """This comes last, as it also renames the tensors, which `net.producers` looks up by name."""
    weights, net.layer_weights = net.layer_weights, {}
    for index, node in enumerate(owners):
        layer, name = net.definition.get_layer(index), f"{graphs.origin_name(node)}/{index}"
        if layer.name in weights:
            net.layer_weights[name] = weights[layer.name]
        # A fused layer gets a name of TensorRT's, but keeps the metadata of all its parts.
        is_product = net.trt.ILayer.type.fget(layer).name in PRODUCTS
        layer.name, layer.metadata = name, f"[{name}]{PRODUCT * is_product}"


def nodes_named_in(text: str) -> list[str]:
    """The nodes whose layers a built layer's name or metadata mentions."""
    return list(dict.fromkeys(re.findall(r"(\w+)/\d+", text)))


def places_in(graph: Graph) -> dict[str, str]:
    """Each node's module and source line, by the name that its layers carry."""
    return {graphs.origin_name(n): place for n in graph.nodes if (place := graphs.place(n))}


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
    # Only the graph, and not the network, tells whether a value has other readers.
    if any(len(x.users) > 1 for x in node.all_input_nodes):
        made = [x.fusion_barrier() if net.needs("shared-gather", x) else x for x in made]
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
    net: Network,
    sizes: Sizes,
    nodes: Sequence[Node],
    names: Sequence[str],
    profiles: symbols.Profiles,
    is_contiguous: bool,
) -> tuple[dict[Any, Any], list[InputBinding]]:
    values, bindings = {}, list[InputBinding]()
    dynamic: list[Any] = []

    def add(index: int, shape: Sequence[Any], dtype: torch.dtype, is_size: bool) -> Value:
        order = None
        if (written_dim := in_place.written_dim(nodes[index])) is not None:
            shape = in_place.as_cache(shape, written_dim)
        elif len(shape) == 4 and not is_contiguous and _memory_order(examples[index]) == _LAST:
            order, shape = tuple(_LAST), [shape[dim] for dim in _LAST]
        name, shape = names[index], [symbols.expression(size) for size in shape]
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
                dynamic.append(size)
        *narrower, whole = (symbols.profile(shape, ranges) for ranges in profiles)
        binding = InputBinding(name, index, dtype, whole, is_size, written_dim, narrower, order)
        bindings.append(binding)
        value = Value(net, tensor)
        if dtype == FLOAT8:
            value = net.dequantize(value, network_dtype(dtype))
        value.sizes = lambda: list(map(sizes, shape))
        return value.permute(map(order.index, range(4))) if order else value

    examples = graphs.value(list(nodes))
    for index, example in enumerate(examples):
        if isinstance(example, torch.Tensor):
            values[nodes[index]] = add(index, example.shape, bound_dtype(example), False)
            if example.dtype in (FLOAT8, *registry.SHORT_INTEGERS):
                values[nodes[index]].within = example.dtype
    for index, example in enumerate(examples):
        size = symbols.expression(example) if isinstance(example, torch.SymInt) else None
        if size is not None and size.is_Symbol and size not in sizes:
            add(index, [size, 0], torch.float32, True)

    def solve(size: Any, factor: int, offset: int) -> Value:
        return net.elementwise("FLOOR_DIV", sizes(size) - offset, factor)

    for size in dynamic:  # an input may show only a size such as 2 * n + 1, and n be needed
        if form := symbols.linear_form(size):
            sizes.offer(form[0], functools.partial(solve, size, *form[1:]))
    return values, bindings


def _quantizes(node: Any) -> bool:
    """Whether a node is a float rounded to int8, which a kernel of PyTorch's may read next."""
    source = graphs.before_views(node)
    is_cast = source.target is aten._to_copy.default and graphs.value(node).dtype == torch.int8
    return is_cast and graphs.value(source.args[0]).is_floating_point()


def _add_output(
    net: Network,
    name: str,
    value: Value,
    dtype: torch.dtype,
    returned: torch.dtype,
    order: list[int],
) -> OutputBinding:
    # The identity layer lets an input, or another output, be an output too.
    value, is_narrow = value.permute(order), dtype in (torch.int8, FLOAT8)
    tensor = (net.quantize(value, dtype) if is_narrow else net.layer("identity", value)).tensor
    tensor.name = name
    net.definition.mark_output(tensor)
    restore = None if order == sorted(order) else tuple(map(order.index, range(len(order))))
    return OutputBinding(name, dtype, returned, restore)


def _add_alias(net: Network, name: str, cache: Value, inputs: list[InputBinding]) -> OutputBinding:
    tensor = net.written[cache].tensor
    tensor.name = name
    net.definition.mark_output(tensor)
    position = [binding.name for binding in inputs].index(cache.tensor.name)
    return OutputBinding(name, cache.dtype, cache.dtype, None, position)


def _memory_order(example: torch.Tensor) -> list[int]:
    """Dimensions from outermost to innermost in memory. Those of size 1 or stride 0 stay put."""
    strides = list(map(symbols.hint, example.stride()))
    telling = [
        dim for dim, size in enumerate(example.shape) if strides[dim] and symbols.hint(size) > 1
    ]
    by_stride = iter(sorted(telling, key=lambda dim: -strides[dim]))
    return [next(by_stride) if dim in telling else dim for dim in range(example.dim())]
