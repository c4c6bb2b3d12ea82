"""Takes apart weights that are tensor subclasses, as torchao's quantised weights are."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from refcompiler import torch_compat
from refcompiler.errors import ExportError, first_line
from refcompiler.ir import graphs
from refcompiler.torch_compat import FakeTensorMode, is_wrapper_subclass, pytree


@dataclasses.dataclass
class Flattened:
    """A subclass instance, with something else in place of each plain tensor inside it."""

    rebuild: Callable[[dict[str, Any]], torch.Tensor]
    inner: dict[str, Any]  # by attribute; a subclass inside a subclass is `Flattened` too


def flatten(x: Any, replace: Callable[[str, Any], Any], path: str = "") -> Any:
    """`replace` gets each plain tensor, after its path, such as `weight.qdata`."""
    if not is_wrapper_subclass(x):
        return replace(path, x)
    names, context = x.__tensor_flatten__()
    kind, layout = type(x), (x.shape, x.stride())
    inner = {name: flatten(getattr(x, name), replace, f"{path}.{name}") for name in names}
    return Flattened(lambda parts: kind.__tensor_unflatten__(parts, context, *layout), inner)


def unflatten(x: Any, tensors: Iterator[Any]) -> Any:
    """The instance again, around the next of these tensors."""
    if not isinstance(x, Flattened):
        return next(tensors)
    return x.rebuild({name: unflatten(part, tensors) for name, part in x.inner.items()})


def leaves(x: Any) -> list[Any]:
    return (
        [y for part in x.inner.values() for y in leaves(part)] if isinstance(x, Flattened) else [x]
    )


def plain_tensors(named: Mapping[str, Any]) -> dict[str, Any]:
    """A state dict, with the tensors inside each subclass in its place."""
    found: dict[str, Any] = {}
    for name, x in named.items():
        flatten(x, found.__setitem__, name)
    return found


def unwrap_weights(graph: Graph, fake_mode: FakeTensorMode, name_key: str) -> None:
    """Make a constant of each tensor inside a weight. `meta[name_key]` has a weight's path."""
    held: dict[Node, Flattened] = {}

    def constant(weight: Node, path: str, tensor: torch.Tensor) -> Node:
        node = graph.node_copy(weight)
        node.meta[graphs.ATTRIBUTE] = tensor = tensor.detach()
        node.meta["val"] = fake_mode.from_tensor(tensor, static_shapes=True)
        if name_key in weight.meta:
            node.meta[name_key] += path
        return node

    for node in list(graph.nodes):
        with graph.inserting_before(node):
            if is_wrapper_subclass(weight := graphs.constant_of(node)):
                result = flatten(weight, functools.partial(constant, node))
            elif held.keys().isdisjoint(node.all_input_nodes):
                continue
            elif node.op == "output":
                raise ExportError("the model returns a tensor subclass; return a plain tensor")
            elif graphs.op_name(node) == "export.access_subclass_inner_tensor.default":
                result = held[node.args[0]].inner[node.args[1]]
            else:
                result = _inline(node, held, fake_mode)
        if isinstance(result, Flattened):
            held[node] = result
        else:
            graphs.substitute(node, result)
    for node in reversed(held):
        graph.erase_node(node)


def _inline(node: Node, held: Mapping[Node, Flattened], fake_mode: FakeTensorMode) -> Any:
    """Insert what the subclass does for an op, and return the nodes of the result."""
    operands = {x: held.get(x, x) for x in node.all_input_nodes}
    inputs = [leaf for x in operands.values() for leaf in leaves(x)]
    made: list[Any] = []

    def run(*values: Any) -> Any:
        given = iter(values)
        rebuilt = {x: unflatten(parts, given) for x, parts in operands.items()}
        args, kwargs = map_arg((node.args, node.kwargs), rebuilt.__getitem__)
        made.append(flatten(node.target(*args, **kwargs), lambda _, x: x))  # type: ignore[operator]
        if any(map(is_wrapper_subclass, pytree.tree_leaves(made))):
            raise NotImplementedError("it returns several of them")
        return leaves(made[0])

    try:
        with fake_mode, torch_compat.enable_python_dispatcher():
            examples = [x.detach() if torch.is_tensor(x) else x for x in graphs.value(inputs)]
            traced = graphs.from_module(torch_compat.make_fx(run, *examples))
    except Exception as error:
        raise ExportError(
            f"{graphs.describe(node)} cannot be traced on a tensor subclass: {first_line(error)}"
        ) from error
    results = iter(graphs.inline(node.graph, traced, inputs, node))

    def with_nodes(x: Any) -> Any:
        if not isinstance(x, Flattened):
            return next(results)
        return Flattened(x.rebuild, {name: with_nodes(part) for name, part in x.inner.items()})

    return with_nodes(made[0])
