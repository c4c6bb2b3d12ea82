"""Replaces each accelerated segment of a partitioned graph with something that runs it."""

import contextlib

import torch
from torch.fx import GraphModule

from refcompiler import graphs, symbols
from refcompiler.conversion import builder, library
from refcompiler.conversion.translate import translate
from refcompiler.errors import TensorRTError, warn
from refcompiler.graphs import aten
from refcompiler.partitioning import SupportSummary, partitioner
from refcompiler.runtime.engine import Engine
from refcompiler.runtime.segment import Segment
from refcompiler.runtime.simulator import Simulator
from refcompiler.settings import Settings

SIMULATOR_WARNING = "TensorRT segments run on refcompiler's CPU simulator"
_warned_of_simulator = False


def build_segments(
    body: GraphModule, summary: SupportSummary, ranges: symbols.Ranges, settings: Settings
) -> SupportSummary:
    """Build in place. The summary that is returned has any failed segment as a fallback."""
    segments, fallbacks = dict(summary.segments), list(summary.fallbacks)
    assert settings.device is not None
    if segments:
        loaded = library.load(settings.device.type == "cuda")
        builder.warn_of_unavailable_options(loaded, settings)
    for call in body.graph.find_nodes(op="call_module", sort=True):
        if call.target not in segments:
            continue
        name, child = call.target, call.meta.pop(graphs.ATTRIBUTE)
        try:
            setattr(body, name, _build(child, ranges, loaded, settings))
        except TensorRTError as error:
            if settings.pass_through_build_failures or settings.require_full_compilation:
                raise
            warn(f"segment {name} runs in PyTorch instead: {error}")
            del segments[name]
            nodes = partitioner.operations(child.graph.nodes)
            fallbacks += [
                partitioner.fallback(node, "its segment failed to build") for node in nodes
            ]
            call.target = name.replace(partitioner.ACCELERATED, partitioner.IN_PYTORCH)
            body._modules = {
                call.target if key == name else key: part for key, part in body._modules.items()
            }
    body.recompile()
    return SupportSummary(segments, fallbacks)


def _build(
    segment: GraphModule, ranges: symbols.Ranges, loaded: library.Library, settings: Settings
) -> Segment:
    device = settings.device
    assert device is not None
    on_gpu = device.type == "cuda"
    with loaded.exclusive(), torch.cuda.device(device) if on_gpu else contextlib.nullcontext():
        translation = translate(segment.graph, ranges, loaded, settings)
        plan = builder.build(translation)
        runner = Engine(translation, plan, device) if on_gpu else Simulator(translation)
    if not on_gpu:
        _warn_of_simulator()
    return Segment(translation, runner, device)


def _warn_of_simulator() -> None:
    global _warned_of_simulator
    if not _warned_of_simulator:
        _warned_of_simulator = True
        why = "the model is on the CPU" if torch.cuda.is_available() else "there is no GPU"
        warn(f"{SIMULATOR_WARNING}, because {why}. It checks results; it is not fast")


def prepare_for_pytorch(module: GraphModule) -> None:
    """Make the parts of a partitioned graph that stay in PyTorch safe to run."""
    for part in module.modules():
        if not isinstance(part, GraphModule):
            continue
        for node in part.graph.nodes:
            # A caller's strides, or an engine's, need not be those that were traced.
            if node.target in graphs.NEEDS_TRACED_STRIDES:
                node.target = aten.reshape.default
            # Engines hold copies of the weights, so these ops must not follow the model's either.
            if (constant := graphs.constant_of(node)) is not None:
                node.meta[graphs.ATTRIBUTE] = constant.clone()
                setattr(part, node.target, node.meta[graphs.ATTRIBUTE])
        part.recompile()
