"""Replaces in-place ops with functional ones, leaving every other node as it is."""

import contextlib
import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from refcompiler import support
from refcompiler.errors import UnsupportedError
from refcompiler.ir import graphs, ops, symbols
from refcompiler.ir.functional import BufferView, FunctionalGraph
from refcompiler.ir.ops import aten
from refcompiler.ir.program import WEIGHT_NAME, WEIGHT_VIEWS, Program
from refcompiler.lowering import subgraphs
from refcompiler.lowering.subgraphs import SubgraphTracer
from refcompiler.options.settings import Settings
from refcompiler.torch_compat import OpOverload, schema

# These update their running statistics without saying so in their schemas.
_STATISTICS = {
    aten.batch_norm.default: "training",
    aten.native_batch_norm.default: "training",
    aten.instance_norm.default: "use_input_stats",
}

# Common in-place ops. They are swapped directly for their functional forms, since tracing each one
# is slow when sizes are symbolic.
_COMMON = ops.family(
    "add_ sub_ mul_ div_ relu_ silu_ hardswish_ hardsigmoid_ hardtanh_ leaky_relu_"
)
_ACCUMULATING = (aten.cumsum.out, aten.cumprod.out)
_SLICE_ASSIGNMENT = ops.family("copy_ select slice")
_REPOINTING = ops.family("set_ set_data")


def written(node: Node) -> list[Node]:
    """The arguments whose elements a node changes."""
    if not isinstance(node.target, OpOverload):
        return []
    if node.target in _STATISTICS:
        given = graphs.arguments(node)
        names = ["running_mean", "running_var"] if given[_STATISTICS[node.target]] else []
    elif subgraphs.is_mutable(node):
        given = graphs.arguments(node)
        parameters = schema(node.target).arguments
        names = [p.name for p in parameters if p.alias_info and p.alias_info.is_write]
    else:
        return []
    found: list[Node] = []
    map_arg([given[name] for name in names], found.append)
    return found


def shared_constants(program: Program) -> list[Node]:
    """The constants that the model writes to or returns, directly or through a view."""
    tracer = SubgraphTracer(program.fake_mode)
    exposed = [target for node in program.graph.nodes for target in written(node)]
    roots = map(tracer.root, exposed + program.graph.output_node().all_input_nodes)
    return [node for node in roots if node.op == "get_attr"]


def functionalize(source: Graph, tracer: SubgraphTracer, settings: Settings) -> FunctionalGraph:
    for node in list(source.nodes):
        _replace_in_place_view(node, tracer)
        _separate_views(node, tracer)
        _accumulate_as_out(node)
        _drop_false_write(node)
    if not any(written(node) for node in source.nodes):
        source.output_node().args = ((graphs.outputs(source), ()),)
        return FunctionalGraph(source, [], [])
    return _Functionalizer(source, tracer, settings).run()


def _replace_in_place_view(node: Node, tracer: SubgraphTracer) -> None:
    """Replace an op such as `unsqueeze_` with its view op. Later nodes already read its result."""
    if node.target in _REPOINTING:
        raise UnsupportedError(f"{graphs.describe(node)} gives a tensor another's memory")
    if isinstance(node.target, OpOverload) and torch.Tag.inplace_view in node.target.tags:
        reshaped = node.all_input_nodes[0]
        while written(reshaped):
            reshaped = written(reshaped)[0]
        if reshaped.op != "call_function" and node.target is not aten.detach_.default:
            raise UnsupportedError(
                f"{graphs.describe(node)} changes the shape of an input or a buffer in place"
            )
        view = _out_of_place(node.target)
        if view is not None and ops.is_view(view):
            node.target = view
        elif tracer.viewed(reshaped):
            raise UnsupportedError(f"{graphs.describe(node)} resizes a view in place")


def _accumulate_as_out(node: Node) -> None:
    """Say that `cumsum(x, out=y)` adds in the dtype of `y`. torch 2.11 would cast afterwards."""
    if node.target in _ACCUMULATING and "out" in node.kwargs and not graphs.sets_its_dtype(node):
        node.update_kwarg("dtype", graphs.value(node.kwargs["out"]).dtype)


def _drop_false_write(node: Node) -> None:
    """This batch norm's schema says that it writes to its statistics, even when not training."""
    if node.target is aten._native_batch_norm_legit.default:
        given = graphs.arguments(node)
        if not given.pop("training"):
            node.target = aten._native_batch_norm_legit_no_training.default
            node.args, node.kwargs = tuple(given.values()), {}


def _separate_views(node: Node, tracer: SubgraphTracer) -> None:
    """Take apart an op such as `broadcast_tensors`, so that each view has one parent."""
    operands = node.all_input_nodes
    if not graphs.used_results(node) or len(graphs.tensors_in(graphs.value(operands))) < 2:
        return
    if tracer.viewed(node) and not symbols.depends_on_data(graphs.value(node)):
        parts = tracer.trace(subgraphs.call(node), operands)
        with node.graph.inserting_before(node):
            results = graphs.inline(node.graph, parts, operands, node)
        graphs.substitute(node, results)


@functools.cache
def _out_of_place(op: OpOverload) -> OpOverload | None:
    """`aten.add.Tensor` for `aten.add_.Tensor`."""

    def parameters(overload: OpOverload) -> list[tuple[str, str]]:
        return [(p.name, str(p.type)) for p in schema(overload).arguments]

    name = op.overloadpacket.__name__
    packet = getattr(aten, name[:-1], None) if op.namespace == "aten" and name[-1] == "_" else None
    twins = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return next((twin for twin in twins if parameters(twin) == parameters(op)), None)


def _direct_replacement(node: Node) -> OpOverload | None:
    """The functional op that can directly replace an in-place node; None if it needs tracing."""
    dtypes = {tensor.dtype for tensor in graphs.tensors_in(graphs.value(node.all_input_nodes))}
    if node.target in _COMMON and len(dtypes) == 1:
        return _out_of_place(node.target)
    return None


def _stand_in(node: Node) -> Callable[..., Any] | None:
    """What to trace in place of a node's op; None for the op itself."""
    if node.target in ops.DROPOUTS:  # switched off, it returns its operand, but traces as a copy
        return lambda x, *_, **__: x
    if twin := _direct_replacement(node):  # `add_` itself would fix a size whose example is 1
        return lambda x, *args, **kwargs: x.copy_(twin(x, *args, **kwargs))
    return None


class _Functionalizer:
    """Turns each write into a new version of the root tensor, the one that owns the memory.

    Views of that root are then recreated from the new version when they are next read.
    """

    def __init__(self, source: Graph, tracer: SubgraphTracer, settings: Settings) -> None:
        self.source, self.tracer, self.settings = source, tracer, settings
        self.graph = Graph()
        self.copies: dict[Node, Any] = {}
        self.parents: dict[Node, Node] = {}  # view -> what it views
        self.views: dict[Node, list[Node]] = {}  # root -> its views that have a current copy
        self.traces: dict[Hashable, Graph] = {}

    def run(self) -> FunctionalGraph:
        for node in list(self.source.nodes):
            targets = written(node)
            returned = self._returned_argument(node, targets)
            if returned is not None:
                node.replace_all_uses_with(returned)
            elif not targets and (parent := self.tracer.viewed(node)):
                self.parents[node] = parent
        roots = {self._chain(target)[0] for node in self.source.nodes for target in written(node)}
        inputs = graphs.placeholders(self.source)
        weights = [node for node in self.source.find_nodes(op="get_attr") if node in roots]
        for node in inputs + weights:
            self.copies[node] = graphs.add_placeholder(self.graph, node)
        before = dict(self.copies)
        for node in self.source.nodes:
            if written(node):
                self._write(node)
            elif node not in before:
                self._copy(node)
        updated = {index: self.copies[node] for index, node in enumerate(before) if node in roots}
        self.graph.output_node().args = ((graphs.outputs(self.graph), tuple(updated.values())),)
        state = [node.meta[graphs.ATTRIBUTE].clone() for node in weights]
        buffers = {
            name: BufferView(index, layout)
            for index, node in enumerate(weights)
            for name, layout in node.meta.get(
                WEIGHT_VIEWS, {node.meta.get(WEIGHT_NAME): ()}
            ).items()
            if name
        }
        return FunctionalGraph(self.graph, list(updated), state, buffers)

    @staticmethod
    def _returned_argument(node: Node, targets: list[Node]) -> Node | None:
        returns = schema(node.target).returns if targets else []
        return targets[0] if len(returns) == 1 and returns[0].alias_info else None

    def _chain(self, node: Node) -> list[Node]:
        """The root that a node views, then each view down to the node."""
        chain = [node]
        while chain[-1] in self.parents:
            chain.append(self.parents[chain[-1]])
        return chain[::-1]

    def _current(self, node: Node) -> Any:
        if node not in self.copies:
            self._copy(node)
        return self.copies[node]

    def _copy(self, node: Node) -> None:
        inputs = {source: self._current(source) for source in node.all_input_nodes}
        self.copies[node] = graphs.copy_node(self.graph, node, inputs)
        if node in self.parents:
            self.views.setdefault(self._chain(node)[0], []).append(node)

    def _write(self, node: Node) -> None:
        chains = [self._chain(target) for target in written(node)]
        roots = list(dict.fromkeys(chain[0] for chain in chains))
        if reason := support.exclusion(node, self.settings):
            node.meta[graphs.PINNED] = reason
        node.meta[graphs.WRITES_INPUT] = any(root.op != "call_function" for root in roots)
        if chains == [roots] and (twin := _direct_replacement(node)):
            self._copy(node)
            versions = [self.copies[node]]
            versions[0].target = twin
        else:
            versions = self._trace_write(node, chains, roots)
        for root, version in zip(roots, versions, strict=True):
            self.copies[root] = version
            for view in self.views.pop(root, []):
                del self.copies[view]

    def _trace_write(self, node: Node, chains: list[list[Node]], roots: list[Node]) -> list[Node]:
        """Let PyTorch's functionalization carry the write from the views back to their roots."""
        steps = [*dict.fromkeys(view for chain in chains for view in chain[1:]), node]
        needed = [source for step in steps for source in step.all_input_nodes]
        inputs = [source for source in dict.fromkeys(roots + needed) if source not in steps]

        def replay(*values: Any) -> Any:
            known = dict(zip(inputs, values, strict=True))
            for step in steps:
                run = subgraphs.call(step, _stand_in(step))
                known[step] = run(*(known[n] for n in step.all_input_nodes))
            return [known[root] for root in roots], known[node] if node.users else None

        key = (bool(node.users), *(subgraphs.signature(step, inputs + steps) for step in steps))
        if key not in self.traces:
            # `copy_` asks whether its target is contiguous, only to check that it has no overlap.
            is_plain = all(step.target in _SLICE_ASSIGNMENT for step in steps)
            with self.tracer.unguarded() if is_plain else contextlib.nullcontext():
                traced = self.tracer.trace_generally(replay, inputs, functionalize=True)
                # The general form of a `reshape` may be a copy, which would lose the write.
                if any(root.op == "placeholder" for root in graphs.outputs(traced)[0]):
                    traced = self.tracer.trace(replay, inputs, functionalize=True)
            self.traces[key] = traced
        current = [self._current(source) for source in inputs]
        versions, self.copies[node] = graphs.inline(self.graph, self.traces[key], current, node)
        return versions
