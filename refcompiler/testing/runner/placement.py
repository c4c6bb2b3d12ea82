"""Checks what an adapter says of its compilations, segments and fallbacks against a case."""

from collections.abc import Iterable

from refcompiler.testing.adapters import EXPORT, Adapter, Placement
from refcompiler.testing.cases import Branching, Case, Dynamic, Guarded, Random
from refcompiler.testing.oracle.dispatch import dotted
from refcompiler.testing.outcomes import FellBack, Wrong
from refcompiler.testing.runner import claims


def check(
    case: Case, adapter: Adapter, frontend: str, placement: Placement, graph_breaks: Iterable[str]
) -> None:
    if adapter.reports_segments and None in (placement.segments, placement.fallbacks):
        claim = f"{adapter.name} claims to report segments and fallbacks"
        raise Wrong(f"{claim}, but gave {placement}", kind="segment")
    _check_compilations(case, frontend, placement)
    counts = claims.counts_segments(adapter)
    if placement.fallbacks is not None:
        _check_ops(case, placement)
        if counts and placement.segments is not None:
            _check_count(case, placement)
    # Eager runs the op at a graph break. With no count of segments, only Dynamo can tell.
    is_allowed = (counts and placement.segments) or case.breaks_graph or case.may_fall_back
    if placement.graphs and not is_allowed:
        for reason in graph_breaks:
            raise FellBack(f"Dynamo broke the graph: {reason.splitlines()[0]}")


def _check_compilations(case: Case, frontend: str, placement: Placement) -> None:
    # Dynamo specializes on a size of 1, so a range that includes 1 may compile a second graph.
    ranges = [size for leaf in case.leaves if isinstance(leaf, Random) for size in leaf.shape]
    has_one = any(isinstance(size, Dynamic) and size.min < 2 for size in ranges)
    allowed = 2 if has_one and frontend != EXPORT else 1
    guarded = any(isinstance(size, Branching if frontend == EXPORT else Guarded) for size in ranges)
    if case.is_dynamic and not guarded and (placement.graphs or 0) > allowed:
        message = f"it compiled {placement.graphs} times for one range of shapes"
        raise Wrong(message, kind="segment", violates=["4.2"])
    if placement.graphs == 0 and not case.may_fall_back:
        raise FellBack("the backend was never called")


def _among(ops: Iterable[str], name: str) -> bool:
    return any(name in dotted(op).split(".") for op in ops)


def _check_ops(case: Case, placement: Placement) -> None:
    fallbacks = placement.fallbacks or {}
    inside = sorted({op for segment in placement.segments or () for op in segment})
    for name in case.in_pytorch:
        if _among(inside, name) or not _among(fallbacks, name):
            message = f"{name} must run in PyTorch, but the segments hold {inside}"
            raise Wrong(message, kind="segment")
    unexpected = {
        op: reason
        for op, reason in fallbacks.items()
        if any(_among([op], name) for name in case.accelerated)
        or not (case.may_fall_back or any(_among([op], name) for name in case.in_pytorch))
    }
    if unexpected:
        raise FellBack("; ".join(f"{op}: {reason}" for op, reason in unexpected.items()))
    for name in case.accelerated:
        if not _among(inside, name):
            raise Wrong(f"no segment holds {name}; they hold {inside}", kind="segment")


def _check_count(case: Case, placement: Placement) -> None:
    found = [sorted(segment) for segment in placement.segments or ()]
    copies = (placement.graphs or 1) if case.is_dynamic else 1
    if case.segments is not None and len(found) != case.segments * copies:
        message = f"expected {case.segments * copies} segments, but found {len(found)}: {found}"
        raise Wrong(message, kind="segment")
