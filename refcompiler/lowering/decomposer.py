"""Replaces an op that has no converter with simpler ops, when all of those have one.

An op whose parts could not all run in TensorRT stays whole: PyTorch's own kernel is then both
faster and closer to eager than a mixture.
"""

import contextlib
import logging
from collections.abc import Hashable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from refcompiler import support, torch_compat
from refcompiler.errors import first_line
from refcompiler.ir import graphs, ops
from refcompiler.ir.ops import aten
from refcompiler.lowering import folding, strides, subgraphs
from refcompiler.lowering.decompositions.table import decompositions
from refcompiler.lowering.subgraphs import SubgraphTracer
from refcompiler.options.settings import Settings
from refcompiler.torch_compat import OpOverload

logger = logging.getLogger(__name__)


class Decomposer:
    def __init__(self, tracer: SubgraphTracer, settings: Settings) -> None:
        self.tracer, self.settings = tracer, settings
        self.table = decompositions(settings.enable_experimental_decompositions)
        self.expansions: dict[Hashable, Graph | str | None] = {}

    def run(self, source: Graph) -> Graph:
        strides.resolve(source, self.tracer, self.settings)
        folding.fold_constants(source)
        folding.move_constants(source, self.tracer.fake_mode)
        graph = Graph()
        copies: dict[Node, Any] = {}
        for node in source.nodes:
            parts = self._expansion(node)
            if isinstance(parts, Graph):
                inputs = [copies[operand] for operand in node.all_input_nodes]
                copies[node] = graphs.inline(graph, parts, inputs, node)
            else:
                copies[node] = graphs.copy_node(graph, node, copies)
                if parts:
                    copies[node].meta[graphs.OBSTACLE] = parts
        folding.fold_constants(graph)
        return graph

    def can_accelerate(self, node: Node) -> bool:
        """Whether a node will run in TensorRT, whole or in parts."""
        return not support.refusal(node, self.settings) or isinstance(self._expansion(node), Graph)

    def _expansion(self, node: Node) -> Graph | str | None:
        """A node's decomposed graph; or why it cannot be used; or None if none applies."""
        op = node.target
        if not isinstance(op, OpOverload) or not (
            op in self.table or torch_compat.is_composite(op)
        ):
            return None
        if support.exclusion(node, self.settings) or not support.refusal(node, self.settings):
            return None
        if graphs.has_effect(node) or graphs.GLUE in node.meta:
            return None
        if graphs.counts_of(node) and graphs.COUNTED not in node.meta:
            return support.DATA_DEPENDENT
        used = graphs.used_results(node)
        key = (subgraphs.signature(node), frozenset(used or ()))
        if key not in self.expansions:
            self.expansions[key] = None  # ends the recursion if a decomposition leads back here
            self.expansions[key] = self._expand(node, used)
        return self.expansions[key]

    def _expand(self, node: Node, used: set[int] | None) -> Graph | str | None:
        def decomposed(*args: Any, **kwargs: Any) -> Any:
            op: Any = node.target
            # FX's lists are immutable, and some decompositions write to theirs.
            args = tuple(list(arg) if isinstance(arg, list) else arg for arg in args)
            result = self.table[op](*args, **kwargs) if op in self.table else NotImplemented
            if result is NotImplemented:
                result = op(*args, **kwargs)  # tracing takes a composite op apart
            if used is None:
                return result
            if any(result[index] is None for index in used):
                raise NotImplementedError("its auxiliary results are used")
            return [part if index in used else None for index, part in enumerate(result)]

        # Whether `contiguous` copies may depend on the sizes, but its values do not.
        is_layout = node.target is aten.contiguous.default
        try:
            with self.tracer.unguarded() if is_layout else contextlib.nullcontext():
                parts = _as_convolution(node) or self.tracer.trace_generally(
                    subgraphs.call(node, decomposed), node.all_input_nodes
                )
        except subgraphs.NarrowsShapes as condition:
            return f"its decomposition holds only for some sizes ({condition})"
        except NotImplementedError as limit:
            return str(limit).partition("\n")[0]
        except Exception as error:
            logger.debug("decomposing %s failed", graphs.describe(node), exc_info=True)
            return f"its decomposition failed with {first_line(error)}"
        if counts := graphs.counts_of(node):
            for part in parts.nodes:
                if graphs.counts_of(part) <= counts:
                    part.meta[graphs.COUNTED] = True
        parts = self.run(parts)
        for part in parts.nodes:
            if part.op != "call_function" or graphs.is_size(part) or _is_count(part):
                continue
            excluded = self.settings.torch_executed_ops.intersection(
                support.overloads(part.all_input_nodes[0] if graphs.is_getitem(part) else part)
            )
            if not excluded and (reason := support.refusal(part, self.settings)):
                if part.target is node.target:
                    return None
                nested = graphs.OBSTACLE in part.meta
                return reason if nested else f"needs {graphs.op_name(part)}: {reason}"
        return parts if self._same_types(node, parts, used) else None

    @staticmethod
    def _same_types(node: Node, parts: Graph, used: set[int] | None) -> bool:
        """Whether the decomposition keeps the op's result dtypes. Some, such as norms', do not."""
        before, after = graphs.value(node), graphs.value(graphs.outputs(parts))
        if used is not None:
            before = [before[index] for index in sorted(used)]
        dtypes = [[t.dtype for t in graphs.tensors_in(values)] for values in (before, after)]
        return dtypes[0] == dtypes[1]


def _is_count(node: Node) -> bool:
    return graphs.COUNTED in node.meta and isinstance(graphs.value(node), torch.SymInt)


def _as_convolution(node: Node) -> Graph | None:
    """`conv2d` as `convolution`. Tracing it would record cuDNN's choice of kernel as a guard."""
    if node.target not in ops.CONVOLUTIONS:
        return None
    x, weight, bias, stride, padding, dilation, groups = graphs.arguments(node).values()
    if graphs.value(x).dim() != graphs.value(weight).dim():
        return None  # unbatched
    graph = Graph()
    inputs = {source: graphs.add_placeholder(graph, source) for source in node.all_input_nodes}
    args = (x, weight, bias, stride, padding, dilation, False, [0] * len(stride), groups)
    convolution = graph.call_function(aten.convolution.default, map_arg(args, inputs.__getitem__))
    convolution.meta["val"] = graphs.value(node)
    graph.output(convolution)
    return graph
