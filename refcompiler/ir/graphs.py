"""The graph representation that the passes share, and helpers to query and edit it.

It is a plain `torch.fx.Graph` that needs no owning module. Besides PyTorch's own `val`,
`nn_module_stack` and `stack_trace`, a node's `meta` may hold the keys below.
"""

import operator
import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from refcompiler import torch_compat
from refcompiler.errors import ExportError
from refcompiler.ir import ops, symbols
from refcompiler.options.parsers import class_name
from refcompiler.torch_compat import FakeTensor, OpOverload, pytree, schema

ATTRIBUTE = "attribute"  # the tensor or module that a get_attr or call_module node stands for
BODY = "body"  # the lowered graph of the branch or loop body that a get_attr node stands for
COUNTED = "counted"  # set on a node whose data-dependent sizes an engine can take
GLUE = "glue"  # set on size arithmetic and output copies, which belong to no segment
PINNED = "pinned"  # why the node must run in PyTorch as it stands
PLACED = "placed"  # set on a supported node that measured placement moves to PyTorch
OBSTACLE = "obstacle"  # why the node was not decomposed
SYMBOL = "symbol"  # the symbolic size that the node reads from the inputs
GROUP = "group"  # the nodes of the lowered graph that a call to a segment stands for
MERGED = "merged"  # the exported names of the linear layers that the node computes together
SHARED = "shared"  # set on a weight that engines take as an input, instead of holding a copy
STANDS_FOR = "stands_for"  # how many ops the node counts as, if it has replaced several
ORIGIN = "origin"  # the name and op of the exported node that this one came from
WRITES_INPUT = "writes_input"  # set on nodes that come from a write to an input or a buffer
AUTOCAST = "autocast"  # the dtype of the torch.autocast region around the node; None if disabled

_P_IS_DROPOUT_RATE = ops.DROPOUTS | ops.family(
    "dropout_ feature_dropout_ alpha_dropout_ feature_alpha_dropout_ native_dropout _fused_dropout"
)
_IN_PLACE_OPERATORS = {"setitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow"}
_PROVENANCE = ("nn_module_stack", "stack_trace", PINNED, AUTOCAST, ORIGIN, WRITES_INPUT)


def value(argument: Any) -> Any:
    """An argument with each node replaced by its example value."""
    return map_arg(argument, lambda node: node.meta.get("val"))


def tensors_in(values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def constant_of(argument: Any) -> torch.Tensor | None:
    """The tensor behind an argument, if it is known at compile time."""
    found = argument.meta.get(ATTRIBUTE) if isinstance(argument, Node) else None
    return found if isinstance(found, torch.Tensor) else None


def placeholders(graph: Graph) -> list[Node]:
    return list(graph.find_nodes(op="placeholder"))


def outputs(graph: Graph) -> Any:
    return graph.output_node().args[0]


def symbol_nodes(graph: Graph) -> dict[Any, Node]:
    return {node.meta[SYMBOL]: node for node in graph.nodes if SYMBOL in node.meta}


def is_getitem(node: Node) -> bool:
    """Whether a node merely picks one result of an op that has several."""
    source = node.args[0] if node.target is operator.getitem else None
    return isinstance(source, Node) and isinstance(value(source), tuple | list)


def is_view(node: Node) -> bool:
    """Whether a node is a view op, or picks one result of a view op such as `split`."""
    return ops.is_view((node.all_input_nodes[0] if is_getitem(node) else node).target)


def only_rearranges(node: Node) -> bool:
    """Whether a node is a view or a copy, so that it computes nothing."""
    return is_view(node) or (node.target is ops.aten.clone.default and GLUE not in node.meta)


def before_views(node: Any) -> Node:
    """The node that computed the values which this one rearranges; else the node itself."""
    while only_rearranges(node):
        node = node.args[0]
    return node


def is_whole_slice(node: Node) -> bool:
    """Whether a node is a slice that takes everything, as `x[:]` is."""
    return node.target is ops.aten.slice.Tensor and symbols.same_shape(*value([node, node.args[0]]))


def is_size(node: Node) -> bool:
    """Whether a node is a number that follows from the input shapes alone."""
    example = value(node)
    return isinstance(example, (*symbols.SYMBOLIC, int, float)) and not symbols.depends_on_data(
        example
    )


def counts_of(node: Node) -> set[Any]:
    """The symbols that depend on data, in the sizes of a node's operands and results."""
    return symbols.counts_in(value([node, *node.all_input_nodes]))


def used_results(node: Node) -> set[int] | None:
    """The indices read from a multi-result op; None if it is unused or used as a whole tuple."""
    if node.users and all(is_getitem(user) for user in node.users):
        return {user.args[1] for user in node.users}  # type: ignore[misc]
    return None


def arguments(node: Node) -> dict[str, Any]:
    """An ATen node's arguments by name, in schema order, with defaults filled in."""
    assert isinstance(node.target, OpOverload)
    return {
        parameter.name: (
            node.args[index]
            if index < len(node.args)
            else node.kwargs.get(parameter.name, parameter.default_value)
        )
        for index, parameter in enumerate(schema(node.target).arguments)
    }


def sets_its_dtype(node: Node) -> bool:
    return any(isinstance(given, torch.dtype) for given in arguments(node).values())


def is_random(node: Node) -> bool:
    if not isinstance(node.target, OpOverload):
        return False
    if torch.Tag.nondeterministic_seeded not in node.target.tags:
        return False
    given = arguments(node)
    switched_off = given.get("train") is False or given.get("training") is False
    rates = ("p",) if node.target in _P_IS_DROPOUT_RATE else ("dropout_p", "dropout")
    return not (switched_off or any(given.get(rate) == 0 for rate in rates))


def has_effect(node: Node) -> bool:
    """Whether a node has a side effect or is random, so that it cannot be dropped or reordered."""
    if node.op != "call_function" or is_getitem(node):
        return False
    if isinstance(node.target, OpOverload):
        declared = schema(node.target)
        return is_random(node) or declared.is_mutable or not declared.returns
    return bool(node.is_impure())


def may_write(node: Node) -> bool:
    """Whether a node of a `symbolic_trace` graph could change one of its arguments."""
    if isinstance(node.target, OpOverload):
        return bool(schema(node.target).is_mutable)
    name = op_name(node)
    in_place = (name.endswith("_") and name not in ("and_", "or_")) or name in _IN_PLACE_OPERATORS
    return bool(
        in_place or node.op == "call_module" or node.kwargs.get("inplace") or "out" in node.kwargs
    )


def remove_dead_code(graph: Graph) -> None:
    for node in reversed(graph.nodes):
        if not node.users and node.op not in ("placeholder", "output") and not has_effect(node):
            graph.erase_node(node)


def only_for(node: Node) -> set[Node]:
    """A node, and the ops that nothing else needs."""
    found, pending = {node}, list(node.all_input_nodes)
    while pending:
        source = pending.pop()
        is_op = source.op == "call_function" and not has_effect(source) and not is_size(source)
        if is_op and source not in found and found.issuperset(source.users):
            found.add(source)
            pending += source.all_input_nodes
    return found


def replace(old: Node, new: Node) -> None:
    """Remove what only `old` needed. `new` counts for it all, so that no segment gets too small."""
    old.replace_all_uses_with(new)
    unused = only_for(old)
    new.meta[STANDS_FOR] = sum(node.meta.get(STANDS_FOR, 1) for node in unused)
    for node in sorted(unused, reverse=True):
        node.graph.erase_node(node)


def substitute(node: Node, result: Any) -> None:
    """Remove a node, and give its readers another; or a list, for an op with several results."""
    for reader in list(node.users) if isinstance(result, tuple | list) else ():
        substitute(reader, result[reader.args[1]])
    node.replace_all_uses_with(result)
    node.graph.erase_node(node)


def inherit(node: Node, origin: Node) -> Node:
    """Copy `origin`'s source location and tags to a node that does part of its work."""
    node.meta.update({key: origin.meta[key] for key in _PROVENANCE if key in origin.meta})
    return node


def add_placeholder(graph: Graph, like: Node) -> Node:
    node = graph.placeholder(like.name)
    node.target = node.name
    if "val" in like.meta:
        node.meta["val"] = like.meta["val"]
    return node


def add_constant(graph: Graph, tensor: torch.Tensor, example: torch.Tensor) -> Node:
    node = graph.create_node("get_attr", "constant")
    node.meta.update({ATTRIBUTE: _with_values(tensor), "val": example})
    return node


def _with_values(attribute: Any) -> Any:
    """Every constant enters a graph through here, so none can be a stand-in that has no values."""
    if isinstance(attribute, GraphModule):
        from_module(attribute)  # a branch or a loop's body has constants of its own
    elif isinstance(attribute, FakeTensor) or torch_compat.is_transformed(attribute):
        raise ExportError(
            f"a tensor of shape {list(attribute.shape)} is computed where tracing cannot see it, "
            "or is a fake weight, so its values are unknown"
        )
    elif isinstance(attribute, torch.Tensor) and attribute.is_meta:
        raise ExportError("a weight is on the meta device, so it has no values; load it first")
    return attribute


def inline(graph: Graph, source: Graph, inputs: Sequence[Any], origin: Node | None = None) -> Any:
    """Append a copy of `source` applied to `inputs`, and return its outputs."""
    copies = dict(zip(placeholders(source), inputs, strict=True))
    for node in source.nodes:
        if node.op not in ("placeholder", "output"):
            copies[node] = copy_node(graph, node, copies)
            if origin is not None:
                inherit(copies[node], origin)
    return map_arg(outputs(source), copies.__getitem__)


def copy_node(graph: Graph, node: Node, copies: dict[Node, Any]) -> Any:
    """Append a copy of a node. A `getitem` on a tuple of nodes is resolved instead."""
    if node.target is operator.getitem and isinstance(node.args[0], Node):
        source = copies[node.args[0]]
        if isinstance(source, tuple | list):
            return source[node.args[1]]  # type: ignore[index]
    return graph.node_copy(node, copies.__getitem__)


def duplicate(source: Graph) -> Graph:
    graph = Graph()
    copies: dict[Node, Any] = {}
    for node in source.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    return graph


def from_module(module: GraphModule) -> Graph:
    """A copy of a module's graph that carries the attributes it refers to."""
    graph = duplicate(module.graph)
    for node in graph.nodes:
        if node.op in ("get_attr", "call_module"):
            node.meta[ATTRIBUTE] = _with_values(operator.attrgetter(node.target)(module))
    return graph


def to_module(graph: Graph) -> GraphModule:
    """Wrap a graph in a runnable module. The graph is modified, not copied."""
    attributes = {}
    for node in graph.nodes:
        if ATTRIBUTE in node.meta:
            if node.op == "get_attr":
                node.target = f"_{node.name}"  # names are unique; targets need not be
            attributes[node.target] = node.meta[ATTRIBUTE]
    return GraphModule(attributes, graph)


def modules_around(node: Node) -> list[tuple[str, str]]:
    """The path and class name of each module that a node ran in, outermost first."""
    stack: Iterable[tuple[str, Any]] = node.meta.get("nn_module_stack", {}).values()
    return [(_module_path(path), class_name(kind)) for path, kind in stack]


def _module_path(path: str) -> str:
    # Dynamo records a Python expression, such as "L['self']._modules['blocks'][0].relu".
    path = re.sub(r"getattr\((.*), '(\w+)'\)", r"\1.\2", path)
    path = re.sub(r"^[LG]\['\w+'\]", "", path).replace("._modules[", "[")
    return re.sub(r"\['?([^\]']+)'?\]", r".\1", path).lstrip(".")


def source_line(node: Node) -> str:
    """The innermost line of the user's code that made a node, as `file:line`."""
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    torch_folder = nn.__file__.removesuffix("__init__.py")
    own = [frame for frame in frames if not frame[0].startswith(torch_folder)]
    return ":".join((own or frames)[-1]) if frames else ""


def op_name(node: Node) -> str:
    if isinstance(node.target, OpOverload | str):
        return str(node.target)
    return str(getattr(node.target, "__name__", node.target))


def origin_name(node: Node) -> str:
    return node.meta.get(ORIGIN, [node.name])[0]


def module_path(node: Node) -> str:
    """The path of the innermost submodule that a node ran in."""
    return next((path for path, _ in reversed(modules_around(node)) if path), "")


def place(node: Node) -> str:
    """Where in the model a node comes from: its module's path and its source line."""
    return ", ".join(filter(None, [module_path(node), source_line(node)]))


def describe(node: Node) -> str:
    return f"{op_name(node)} ({place(node)})" if place(node) else op_name(node)
