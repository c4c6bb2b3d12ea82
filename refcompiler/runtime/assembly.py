"""Replaces each accelerated segment of a partitioned graph with something that runs it."""

import dataclasses
import logging
from collections.abc import Mapping

from torch.fx import GraphModule, Node

from refcompiler import torch_compat
from refcompiler.errors import TensorRTError, warn
from refcompiler.ir import graphs, ops, symbols
from refcompiler.ir.ops import aten
from refcompiler.options.settings import Settings
from refcompiler.partitioning import SupportSummary, partitioner
from refcompiler.runtime.build_pool import BuildPool
from refcompiler.runtime.runtime_cache import RuntimeCache
from refcompiler.runtime.segment import Built

logger = logging.getLogger(__name__)


def build_segments(
    body: GraphModule,
    summary: SupportSummary,
    ranges: symbols.Ranges,
    settings: Settings,
    runtime_cache: RuntimeCache,
    stored: Mapping[str, Built],
) -> SupportSummary:
    """Build the segments in place. The returned summary lists any that failed as fallbacks."""
    calls = body.graph.find_nodes(op="call_module", sort=True)
    calls = [call for call in calls if call.target in summary.segments]
    if not calls:
        return summary
    with BuildPool(ranges, settings, runtime_cache) as pool:
        pending = {
            call: pool.submit(call.meta[graphs.ATTRIBUTE].graph, stored.get(call.target))
            for call in calls
        }
        for number, call in enumerate(calls, start=1):
            verb = "loading" if call.target in stored else "building"
            logger.info("%s engine %d of %d", verb, number, len(calls))
            try:
                setattr(body, call.target, pending.pop(call)())
                del call.meta[graphs.ATTRIBUTE]
            except TensorRTError as error:
                if settings.pass_through_build_failures or settings.require_full_compilation:
                    raise
                warn(f"segment {call.target} runs in PyTorch instead: {error}")
                summary = _leave_to_pytorch(body, call, summary)
    body.recompile()
    return summary


def _leave_to_pytorch(body: GraphModule, call: Node, summary: SupportSummary) -> SupportSummary:
    name = str(call.target)
    nodes = partitioner.operations(call.meta[graphs.ATTRIBUTE].graph.nodes)
    call.target = renamed = name.replace(partitioner.ACCELERATED, partitioner.IN_PYTORCH)
    torch_compat.rename_child(body, name, renamed)
    fallbacks = [partitioner.fallback(node, "its segment failed to build") for node in nodes]
    segments = {key: ops for key, ops in summary.segments.items() if key != name}
    return dataclasses.replace(summary, segments=segments, fallbacks=summary.fallbacks + fallbacks)


def prepare_for_pytorch(module: GraphModule) -> None:
    """Make the parts of a partitioned graph that stay in PyTorch safe to run."""
    for part in module.modules():
        if not isinstance(part, GraphModule):
            continue
        for node in part.graph.nodes:
            # A caller's strides, or an engine's, need not be those that were traced.
            if node.target in ops.NEEDS_TRACED_STRIDES:
                node.target = aten.reshape.default
            # Copy the weights, as engines do, so that later writes to the model affect neither.
            if (constant := graphs.constant_of(node)) is not None:
                device = getattr(graphs.value(node), "device", constant.device)
                node.meta[graphs.ATTRIBUTE] = constant.to(device, copy=True)
                setattr(part, node.target, node.meta[graphs.ATTRIBUTE])
        part.recompile()
