"""Chooses each node's precision, and records why."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.fx import Graph, Node

from refcompiler.autocast import depth
from refcompiler.autocast.rules import DepthRule, NameRule, NodeFacts, OpRule, RangeRule, Rule
from refcompiler.calibration import magnitudes
from refcompiler.calibration.batches import Data
from refcompiler.errors import OptionError, first_line, warn
from refcompiler.ir import graphs, ops, quantized, symbols
from refcompiler.ir.functional import FunctionalGraph
from refcompiler.ir.ops import aten
from refcompiler.ir.program import Program
from refcompiler.lowering import folding, subgraphs
from refcompiler.lowering.decomposer import Decomposer
from refcompiler.lowering.subgraphs import SubgraphTracer
from refcompiler.options.settings import Settings
from refcompiler.support import registry
from refcompiler.torch_compat import OpOverload, pytree, schema

LOWERED = "no rule applies"  # `refit` looks for this reason, in saved files too


@dataclasses.dataclass(frozen=True)
class Choice:
    """The precision chosen for one node, and why."""

    dtype: torch.dtype | None  # cast every float operand to this; None: keep eager's dtypes
    reason: str
    facts: NodeFacts | None = None
    multiply_adds: int = 0


@dataclasses.dataclass(frozen=True)
class Plan:
    """The precision of each node. One with no entry in `choices` follows its operands' dtypes."""

    low: torch.dtype
    choices: Mapping[Node, Choice]
    keeps_output_dtypes: bool
    notes: tuple[str, ...] = ()

    @property
    def lowered(self) -> list[Node]:
        """The nodes that run in half precision."""
        return [node for node, choice in self.choices.items() if choice.dtype == self.low]

    def keeping(self, nodes: Collection[Node], reason: str) -> "Plan":
        """A copy of the plan that keeps these nodes in float32."""
        kept = {
            n: dataclasses.replace(self.choices[n], dtype=torch.float32, reason=reason)
            for n in nodes
        }
        return dataclasses.replace(self, choices={**self.choices, **kept})


def make_plan(
    functional: FunctionalGraph,
    program: Program,
    settings: Settings,
    tracer: SubgraphTracer,
    data: Data | None,
) -> Plan:
    graph, low = functional.graph, settings.autocast_low_precision_type
    if program.is_whole_model:
        _warn_of_unmatched_exclusions(graph, settings)
    folding.fold_constants(graph)  # so that constants are computed exactly, and cast once
    peaks, batches = magnitudes.peaks(functional, data)
    keeps_outputs = settings.keeps_output_dtypes or not program.returns_to_caller
    fixed = _fixed_views(graph, tracer, keeps_outputs)
    decomposer, rules = Decomposer(tracer, settings), _rules(settings)
    choices = {}
    for node in graph.nodes:
        if (
            node.op != "call_function"
            or graphs.is_getitem(node)
            or not floats_in(node.all_input_nodes)
        ):
            continue
        if reason := fixed.get(node) or _why_untouchable(node):
            known = isinstance(node.target, OpOverload)
            work = depth.measure(node, program.signature.ranges)[1] if known else 0
            choices[node] = Choice(None, reason, None, work)
            continue
        terms, work = depth.measure(node, program.signature.ranges)
        facts = _facts(node, max(peaks.get(n, 0.0) for n in (node, *node.all_input_nodes)), terms)
        reason = _first_reason(rules, facts)
        if not reason and (graphs.sets_its_dtype(node) or not floats_in([node])):
            continue  # rounding the operand of a cast, a comparison or an argmax gains nothing
        if reason := reason or _why_not_in(low, node, decomposer):
            choices[node] = Choice(torch.float32, reason, facts, work)
        else:
            choices[node] = Choice(low, LOWERED, facts, work)
    note = f"calibrated on {batches} batch{'' if batches == 1 else 'es'}"
    return Plan(
        low,
        choices,
        keeps_outputs,
        (note if batches else "not calibrated: the range rule saw only the weights",),
    )


def floats_in(nodes: Collection[Node]) -> list[torch.Tensor]:
    return [x for x in graphs.tensors_in(graphs.value(list(nodes))) if x.dtype in registry.FLOATS]


def _facts(node: Node, peak: float = 0.0, terms: int = 1) -> NodeFacts:
    name, written = node.meta.get(graphs.ORIGIN, (node.name, node.target))
    paths = tuple(path for path, _ in graphs.modules_around(node) if path)
    return NodeFacts(name, node.target, written, paths, graphs.source_line(node), peak, terms)  # type: ignore[arg-type]


def _rules(settings: Settings) -> list[Rule]:
    limit = settings.autocast_max_depth_of_reduction
    return [
        *map(NameRule, settings.autocast_excluded_nodes),
        *(OpRule(op) for op in settings.autocast_excluded_ops),
        RangeRule(settings.autocast_max_output_threshold),
        *([] if limit is None else [DepthRule(limit)]),
        *settings.autocast_rules,
    ]


def _first_reason(rules: list[Rule], facts: NodeFacts) -> str | None:
    for rule in rules:
        name = getattr(rule, "__name__", type(rule).__name__)
        try:
            verdict = rule(facts)
        except Exception as error:
            raise OptionError(
                f"the autocast rule {name} failed on {facts.name}: {first_line(error)}"
            ) from error
        if verdict:
            return verdict if isinstance(verdict, str) else f"rule {name}"
    return None


def _warn_of_unmatched_exclusions(graph: Graph, settings: Settings) -> None:
    nodes = [_facts(node) for node in graph.nodes if isinstance(node.target, OpOverload)]
    for pattern in settings.autocast_excluded_nodes:
        if not any(map(NameRule(pattern), nodes)):
            warn(
                f"autocast_excluded_nodes: {pattern.pattern!r} matches no module path or node name"
            )
    for op in settings.autocast_excluded_ops:
        if not any(map(OpRule(op), nodes)):
            warn(f"autocast_excluded_ops: the exported graph has no {op}")


def _why_untouchable(node: Node) -> str | None:
    """Why a node must get exactly the dtypes that it gets in eager; None if it need not."""
    op = node.target
    if graphs.AUTOCAST in node.meta:
        return "in a torch.autocast region"
    if node.meta.get(graphs.WRITES_INPUT):
        return "writes to an input or a buffer"
    if not isinstance(op, OpOverload) or op.namespace != "aten":
        return "not an ATen op"
    if op in quantized.ATEN_OPS or any(_is_integer_sum(x) for x in node.all_input_nodes):
        return "is part of a quantised layer"
    if graphs.has_effect(node):
        return "draws random numbers or has a side effect"
    if op is aten.view.dtype or op in ops.AS_STRIDED:
        return "reads raw memory"
    if symbols.depends_on_data(graphs.value(node)):
        return "its size or value depends on tensor data"
    tensors = graphs.tensors_in(graphs.value([node, *node.all_input_nodes]))
    wide = any(x.is_complex() or (x.dtype == torch.float64 and x.dim()) for x in tensors)
    return (
        "works in float64 or complex numbers" if wide and not graphs.sets_its_dtype(node) else None
    )


def _is_integer_sum(node: Any) -> bool:
    """Whether a node is an integer matmul's result, which overflows float16 until it is scaled."""
    while graphs.is_view(node) or node.target is aten._to_copy.default:
        node = node.args[0]
    return graphs.op_name(node) in ("aten._int_mm.default", "out_dtype")


def _fixed_views(graph: Graph, tracer: SubgraphTracer, keeps_outputs: bool) -> dict[Node, str]:
    """The views that must not be cast, with the reasons: a cast copies, which breaks aliasing."""
    ends = {
        node: "as_strided reads the memory behind it"
        for node in graph.nodes
        if node.target in ops.AS_STRIDED
    }
    if keeps_outputs:
        ends |= dict.fromkeys(graph.output_node().all_input_nodes, "an output is a view of it")
    fixed = {}
    for node, reason in ends.items():
        while parent := tracer.viewed(node):
            fixed[node], node = reason, parent
    return fixed


def _why_not_in(low: torch.dtype, node: Node, decomposer: Decomposer) -> str | None:
    """Why a node cannot run in the dtype `low`; None if it can."""
    for scalar in pytree.tree_leaves((node.args, node.kwargs)):
        is_value = isinstance(scalar, float) or (type(scalar) is int and _takes_scalars(node))
        if is_value and torch.finfo(low).max < abs(scalar) < float("inf"):
            return f"the scalar {scalar:g} overflows {low}"
    if not decomposer.can_accelerate(node) and not _pytorch_has_kernel(low, node):
        return f"PyTorch has no {low} kernel for it"
    return None


def _takes_scalars(node: Node) -> bool:
    """Whether an int among the arguments is a value, not a size or an index."""
    parameters = schema(node.target).arguments
    given = graphs.arguments(node)
    return any(type(given[p.name]) is int and "int" not in str(p.type) for p in parameters)


def _pytorch_has_kernel(low: torch.dtype, node: Node) -> bool:
    """Whether PyTorch can run the op in `low`. The only way to tell is to call it on real data."""

    def stand_in(example: Any) -> Any:
        if not isinstance(example, torch.Tensor):
            return example.node.hint if isinstance(example, symbols.SYMBOLIC) else example
        dtype = low if example.dtype in registry.FLOATS else example.dtype
        shape = list(map(symbols.hint, example.shape))
        return torch.full(shape, int(dtype.is_floating_point), dtype=dtype, device=example.device)

    try:
        subgraphs.call(node)(*map(stand_in, graphs.value(node.all_input_nodes)))
    except Exception:
        return False
    return True
