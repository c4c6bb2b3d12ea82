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
from refcompiler.partitioning import SupportSummary, partitioner, quantized_layers
from refcompiler.runtime import weights
from refcompiler.runtime.build_pool import BuildPool
from refcompiler.runtime.runtime_cache import RuntimeCache
from refcompiler.runtime.segment import Built

logger = logging.getLogger(__name__)


def build_segments(
    body: GraphModule,
    summary: SupportSummary,
    profiles: symbols.Profiles,
    settings: Settings,
    runtime_cache: RuntimeCache,
    stored: Mapping[str, Built],
) -> SupportSummary:
    """Build the segments in place. The returned summary lists any that failed as fallbacks."""
    failures = try_segments(body, summary, profiles, settings, runtime_cache, stored)
    return leave_to_pytorch(summary, failures)


def segment_calls(body: GraphModule, summary: SupportSummary) -> list[Node]:
    """The calls to segments, with those in branches and loops."""
    parts = [part.graph for part in body.modules() if isinstance(part, GraphModule)]
    calls = [call for part in parts for call in part.find_nodes(op="call_module", sort=True)]
    return [call for call in calls if call.target in summary.segments]


def try_segments(
    body: GraphModule,
    summary: SupportSummary,
    profiles: symbols.Profiles,
    settings: Settings,
    runtime_cache: RuntimeCache,
    stored: Mapping[str, Built],
) -> dict[Node, str]:
    """Build the segments in place, and return the error of each call to one that failed."""
    failures: dict[Node, str] = {}
    if not (calls := segment_calls(body, summary)):
        return failures
    with BuildPool(profiles, settings, runtime_cache) as pool:
        pending = {
            call: pool.submit(call.meta[graphs.ATTRIBUTE].graph, stored.get(str(call.target)))
            for call in calls
        }
        for number, call in enumerate(calls, start=1):
            verb = "loading" if call.target in stored else "building"
            logger.info("%s engine %d of %d", verb, number, len(calls))
            try:
                setattr(call.graph.owning_module, str(call.target), pending.pop(call)())
                del call.meta[graphs.ATTRIBUTE]
            except TensorRTError as error:
                if settings.pass_through_build_failures or settings.require_full_compilation:
                    raise
                failures[call] = str(error)
    return failures


def leave_to_pytorch(summary: SupportSummary, failures: Mapping[Node, str]) -> SupportSummary:
    segments, fallbacks = dict(summary.segments), list(summary.fallbacks)
    layers = summary.quantized
    for call, error in failures.items():
        name = str(call.target)
        warn(f"segment {name} runs in PyTorch instead: {error}")
        nodes = partitioner.operations(call.meta[graphs.ATTRIBUTE].graph.nodes)
        call.target = renamed = name.replace(partitioner.ACCELERATED, partitioner.IN_PYTORCH)
        assert call.graph.owning_module is not None
        torch_compat.rename_child(call.graph.owning_module, name, renamed)
        fallbacks += [partitioner.fallback(node, "its segment failed to build") for node in nodes]
        del segments[name]
        graph = call.meta[graphs.ATTRIBUTE].graph
        before, after = (quantized_layers.describe(graph, x) for x in ((), set(nodes)))
        moved = dict(zip(before, after, strict=True))
        layers = tuple(moved.get(line, line) for line in layers)
    return dataclasses.replace(summary, segments=segments, fallbacks=fallbacks, quantized=layers)


def prepare_for_pytorch(module: GraphModule) -> None:
    """Make the parts of a partitioned graph that stay in PyTorch safe to run."""
    for part in module.modules():
        if not isinstance(part, GraphModule):
            continue
        for node in part.graph.nodes:
            for key in (graphs.GROUP, graphs.BODY):  # they keep the lowered graph's weights alive
                node.meta.pop(key, None)
            # A caller's strides, or an engine's, need not be those that were traced.
            if node.target in ops.NEEDS_TRACED_STRIDES:
                node.target = aten.reshape.default
            # Copy the weights, as engines do, so that later writes to the model affect neither.
            if (constant := graphs.constant_of(node)) is not None:
                device = getattr(graphs.value(node), "device", constant.device)
                node.meta[graphs.ATTRIBUTE] = weights.own_copy(constant, device)
                delattr(part, node.target)  # so that `buffers()` lists only the module's state
                vars(part)[node.target] = node.meta[graphs.ATTRIBUTE]
        part.recompile()
