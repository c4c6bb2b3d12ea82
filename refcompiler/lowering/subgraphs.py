"""Traces a small function on a few nodes' example values, for a pass to splice in."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from refcompiler import torch_compat
from refcompiler.ir import graphs, ops, recurrence, symbols
from refcompiler.torch_compat import (
    FakeTensorMode,
    FunctionalTensorMode,
    OpOverload,
    dispatch_functionalize,
    enable_python_dispatcher,
    schema,
)


class NarrowsShapes(Exception):
    """The traced function holds for only some of the sizes that the graph accepts."""


class SubgraphTracer:
    """Runs and traces ops on a graph's fake tensors, and tells which nodes are views of which."""

    def __init__(self, fake_mode: FakeTensorMode) -> None:
        self.fake_mode = fake_mode
        self._aliases: dict[Hashable, int | None] = {}

    @contextlib.contextmanager
    def examples(self) -> Iterator[None]:
        """Compute on example values. Raises `NarrowsShapes` if that would add a shape guard."""

        def refuse(condition: Any, answer: Any) -> None:
            if not symbols.only_excludes_one(condition if answer else ~condition):
                raise NarrowsShapes(str(condition))

        with contextlib.ExitStack() as stack:
            if self.fake_mode.shape_env is not None:
                stack.enter_context(torch_compat.on_new_guard(self.fake_mode.shape_env, refuse))
            stack.enter_context(torch_compat.unguarded_pooling())
            stack.enter_context(recurrence.any_length())
            stack.enter_context(self.fake_mode)
            stack.enter_context(enable_python_dispatcher())
            yield

    @contextlib.contextmanager
    def unguarded(self) -> Iterator[None]:
        """Compute on example values, discarding any shape guards that this would add."""
        shape_env = self.fake_mode.shape_env
        quiet = shape_env.suppress_guards() if shape_env else contextlib.nullcontext()
        with self.fake_mode, enable_python_dispatcher(), recurrence.any_length(), quiet:
            yield

    def add(self, like: Node, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        """Insert a call that does part of the work of `like`, with its example value."""
        node = graphs.inherit(like.graph.call_function(op, args, kwargs), like)
        with self.unguarded():
            node.meta["val"] = op(*graphs.value(args), **kwargs)
        return node

    def splice(self, like: Node, function: Callable[..., Any], *args: Any) -> Any:
        """Insert the ops of `function(*args)`, which does part of the work of `like`."""
        found: list[Node] = []
        map_arg(args, found.append)
        inputs = list(dict.fromkeys(found))

        def run(*values: Any) -> Any:
            return function(*map_arg(args, dict(zip(inputs, values, strict=True)).__getitem__))

        return graphs.inline(like.graph, self.trace_generally(run, inputs), inputs, like)

    def dense(self, node: Node) -> Node:
        """The node; or if it is not contiguous, an inserted copy that is."""
        with self.unguarded():
            is_dense = graphs.value(node).is_contiguous()
        layout = {"memory_format": torch.contiguous_format}
        return node if is_dense else self.add(node, ops.aten.clone.default, node, **layout)

    def constant(self, graph: Graph, tensor: torch.Tensor) -> Node:
        example = self.fake_mode.from_tensor(tensor, static_shapes=True)
        return graphs.add_constant(graph, tensor, example)

    def trace(
        self, function: Callable[..., Any], inputs: Sequence[Node], *, functionalize: bool = False
    ) -> Graph:
        """The graph of `function(*inputs)`. It never contains an in-place op."""

        def run(*values: Any) -> Any:
            if not functionalize:
                return (function(*values),)
            return (dispatch_functionalize(function, FunctionalTensorMode())(*values),)

        with self.examples():
            # Tracing tells tensors apart by identity, and nodes may share an example.
            values = [
                found.detach() if isinstance(found, torch.Tensor) else found
                for found in graphs.value(list(inputs))
            ]
            traced = torch_compat.make_fx(run, *values)
        graph = graphs.from_module(traced)
        graph.output_node().args = (graphs.outputs(graph)[0],)
        for node in graph.find_nodes(op="get_attr"):
            if (tensor := graphs.constant_of(node)) is not None:
                node.meta["val"] = self.fake_mode.from_tensor(tensor, static_shapes=True)
        graphs.remove_dead_code(graph)
        if not functionalize and any(is_mutable(node) for node in graph.nodes):
            return self.trace(function, inputs, functionalize=True)
        return graph

    def trace_generally(
        self, function: Callable[..., Any], inputs: Sequence[Node], *, functionalize: bool = False
    ) -> Graph:
        """`trace`, for a function in which it does not matter whether a result is a view."""
        try:
            return self.trace(function, inputs, functionalize=functionalize)
        except NarrowsShapes:
            with torch_compat.size_oblivious():
                return self.trace(function, inputs, functionalize=functionalize)

    def viewed(self, node: Node) -> Node | None:
        """The argument whose memory a node's result shares in eager PyTorch, if any."""
        if graphs.is_getitem(node):
            source = node.all_input_nodes[0]
            return source if self.viewed(source) else None
        op = node.target
        if not isinstance(op, OpOverload) or is_mutable(node) or not node.all_input_nodes:
            return None
        if op in ops.DROPOUTS:  # on example values these always copy
            given = graphs.arguments(node)
            return None if given["train"] and given["p"] else given["input"]
        if op in ops.CONVOLUTIONS or not torch_compat.is_composite(op):
            return node.all_input_nodes[0] if ops.is_view(op) else None
        # Whether `reshape`, `to` or `dropout` copies depends on its arguments.
        key = signature(node)
        if key not in self._aliases:
            self._aliases[key] = self._find_alias(node)
        index = self._aliases[key]
        return None if index is None else node.all_input_nodes[index]

    def root(self, node: Node) -> Node:
        """The node that owns the memory which this one views."""
        while parent := self.viewed(node):
            node = parent
        return node

    def _find_alias(self, node: Node) -> int | None:
        values = graphs.value(node.all_input_nodes)
        if symbols.depends_on_data(graphs.value(node)) and not graphs.is_view(node):
            return None
        with self.unguarded():
            values = [
                torch.empty_strided(v.shape, v.stride(), dtype=v.dtype, device=v.device)
                if isinstance(v, torch.Tensor) and not graphs.is_view(node)
                else v
                for v in values
            ]
            results = graphs.tensors_in(call(node)(*values))
        for index, given in enumerate(values):
            if isinstance(given, torch.Tensor) and any(
                torch_compat.is_alias(given, result) for result in results
            ):
                return index
        return None


def is_mutable(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and schema(node.target).is_mutable


def call(node: Node, function: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """The node as a function of its input nodes' values, with `function` in place of its op."""

    def run(*values: Any) -> Any:
        given = dict(zip(node.all_input_nodes, values, strict=True))
        args, kwargs = map_arg((node.args, node.kwargs), given.__getitem__)
        return (function or node.target)(*args, **kwargs)  # type: ignore[operator]

    return run


def signature(node: Node, inputs: Sequence[Node] | None = None) -> Hashable:
    """A cache key that is equal for nodes with the same op, arguments and tensor metadata."""
    inputs = node.all_input_nodes if inputs is None else inputs

    def metadata(source: Node) -> Any:
        found = graphs.value(source)
        if isinstance(found, torch.Tensor):
            strides = found.stride() if found.layout == torch.strided else found.layout
            found = (found.dtype, found.device, tuple(found.shape), strides)
        return "node", inputs.index(source) if source in inputs else None, found

    return node.target, repr(map_arg((node.args, node.kwargs), metadata))
