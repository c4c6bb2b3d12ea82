"""Decides where each node runs, and records why."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from torch.fx import Graph, GraphModule, Node

from refcompiler import support
from refcompiler.errors import UnsupportedError, warn
from refcompiler.ir import graphs
from refcompiler.options.settings import Settings
from refcompiler.partitioning import grouping, quantized_layers
from refcompiler.partitioning.outline import outline

ACCELERATED = "_run_on_acc_"
IN_PYTORCH = "_run_on_gpu_"
MEASURED = "measured faster there"  # `refit` looks for this reason, in saved files too
NO_ENGINE = "no TensorRT engine was built, so the whole model runs in PyTorch"


@dataclasses.dataclass(frozen=True)
class SupportSummary:
    """Where the ops of a graph run."""

    segments: dict[str, dict[str, int]]  # each TensorRT segment's ops, with their counts
    fallbacks: list[tuple[str, str, str]]  # op, place in the model and reason, for the rest
    notes: tuple[str, ...] = ()  # how the placement was chosen
    quantized: tuple[str, ...] = ()  # what each quantised layer stores and computes in

    def __str__(self) -> str:
        inside = sum(sum(ops.values()) for ops in self.segments.values())
        count = len(self.segments)
        lines = [
            f"{inside} of {inside + len(self.fallbacks)} ops run in "
            f"{count} TensorRT segment{'' if count == 1 else 's'}",
            *self.notes,
        ]
        for name, ops in self.segments.items():
            lines += [f"{name}:", *(f"  {times:5} x {op}" for op, times in ops.items())]
        if self.fallbacks:
            lines += ["In PyTorch:", *(f"  {line}" for line in _listing(self.fallbacks))]
        if self.quantized:
            lines += ["Quantised layers:", *(f"  {line}" for line in self.quantized)]
        return "\n".join(lines)


def operations(nodes: Iterable[Node]) -> list[Node]:
    """The nodes that compute something: not getitems, size arithmetic or copies of outputs."""
    return [node for node in nodes if _is_call(node) and not graphs.is_getitem(node)]


def fallback(node: Node, reason: str) -> tuple[str, str, str]:
    return graphs.op_name(node), graphs.place(node), reason


def partition(
    graph: Graph, settings: Settings, numbers: Iterator[int] | None = None
) -> tuple[GraphModule, SupportSummary]:
    """Branches and loop bodies are partitioned too, and name children from the same `numbers`."""
    numbers = numbers or itertools.count()
    nodes = [node for node in graph.nodes if _is_call(node)]
    unplaced = [node for node in nodes if graphs.PLACED not in node.meta]
    reasons = {node: why for node in unplaced if (why := support.refusal(node, settings))}
    if settings.require_full_compilation and reasons and not settings.dryrun:
        lines = _listing(fallback(node, reasons[node]) for node in operations(reasons))
        raise UnsupportedError(
            "require_full_compilation is set, but these ops must run in PyTorch:\n  "
            + "\n  ".join(lines)
        )
    waits = grouping.dependencies(nodes)
    accelerated = set(nodes) - reasons.keys()
    fast = settings.use_fast_partitioner

    def grouped() -> list[list[Node]]:
        found = (grouping.alternating_runs if fast else grouping.largest_groups)(waits, accelerated)
        return [
            piece
            for run in found
            for piece in (grouping.cut_by_counts(run, waits) if run[0] in accelerated else [run])
        ]

    groups = grouped()
    least = 0 if settings.require_full_compilation else settings.min_block_size
    for group in groups:
        size = sum(node.meta.get(graphs.STANDS_FOR, 1) for node in operations(group))
        if group[0] in accelerated and size < least:
            accelerated.difference_update(group)
            why = f"its group of {size} is below min_block_size={least}"
            reasons.update(dict.fromkeys(group, why))
    # Measured placement is applied last. It cuts segments into small pieces, which min_block_size
    # would otherwise send to PyTorch too.
    placed = [node for node in nodes if graphs.PLACED in node.meta and node in accelerated]
    accelerated.difference_update(placed)
    reasons.update(dict.fromkeys(placed, MEASURED))
    groups = grouped() if fast or placed else [x for x in groups if x[0] in accelerated]
    if not settings.require_full_compilation:
        groups = [
            piece
            for group in groups
            for piece in (grouping.cut_long_chains(group) if group[0] in accelerated else [group])
        ]

    own, segments = list(itertools.islice(numbers, len(groups))), {}
    inner = []
    for node in graph.find_nodes(op="get_attr"):
        if graphs.BODY in node.meta:
            node.meta[graphs.ATTRIBUTE], summary = partition(
                node.meta[graphs.BODY], settings, numbers
            )
            inner.append(summary)

    def name(position: int, group: Sequence[Node]) -> str:
        index = own[position]
        if group[0] not in accelerated:
            return f"{IN_PYTORCH}{index}"
        segments[f"{ACCELERATED}{index}"] = dict(Counter(map(graphs.op_name, operations(group))))
        return f"{ACCELERATED}{index}"

    module = outline(graph, groups, waits, name)
    left = [fallback(node, reasons[node]) for node in operations(nodes) if node in reasons]
    layers = list(quantized_layers.describe(graph, reasons))
    for summary in inner:
        layers += summary.quantized
        segments.update(summary.segments)
        left += summary.fallbacks
    return module, SupportSummary(segments, left, quantized=tuple(layers))


def warn_of_no_engine(summary: SupportSummary) -> None:
    """Warn unless the user asked for it, or there is nothing to compute."""
    lines = _listing(x for x in summary.fallbacks if x[2] not in support.UNSURPRISING)
    if lines and not summary.segments:
        more = f"; and {len(lines) - 3} more, which `explain` lists" if lines[3:] else ""
        warn(f"{NO_ENGINE}: {'; '.join(lines[:3])}{more}")


def _is_call(node: Node) -> bool:
    return node.op.startswith("call_") and graphs.GLUE not in node.meta


def _listing(fallbacks: Iterable[tuple[str, str, str]]) -> list[str]:
    return [
        f"{op}{f' ({place})' if place else ''}{f' x {times}' if times > 1 else ''}: {reason}"
        for (op, place, reason), times in Counter(fallbacks).items()
    ]
