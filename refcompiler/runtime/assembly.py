"""Replaces each accelerated segment of a partitioned graph with something that runs it."""

import ctypes
import dataclasses
import logging
import os
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from refcompiler import graphs, symbols
from refcompiler.conversion import builder, library
from refcompiler.conversion.translate import translate
from refcompiler.errors import TensorRTError, warn
from refcompiler.graphs import aten
from refcompiler.partitioning import SupportSummary, partitioner
from refcompiler.runtime.engine import Engine
from refcompiler.runtime.kernels import Kernels
from refcompiler.runtime.segment import Built, Segment
from refcompiler.runtime.simulator import Simulator
from refcompiler.settings import Settings

logger = logging.getLogger(__name__)

SIMULATOR_WARNING = "TensorRT segments run on refcompiler's CPU simulator"
_warned_of_simulator = False
_MAX_BUILDS_AT_ONCE = 4


def build_segments(
    body: GraphModule,
    summary: SupportSummary,
    ranges: symbols.Ranges,
    settings: Settings,
    kernels: Kernels,
    stored: Mapping[str, Built],
) -> SupportSummary:
    """Build in place. The summary that is returned has any failed segment as a fallback."""
    calls = body.graph.find_nodes(op="call_module", sort=True)
    calls = [call for call in calls if call.target in summary.segments]
    if not calls:
        return summary
    with _Workshop(ranges, settings, kernels) as workshop:
        orders = {
            call: workshop.order(call.meta[graphs.ATTRIBUTE].graph, stored.get(call.target))
            for call in calls
        }
        for number, call in enumerate(calls, start=1):
            verb = "loading" if call.target in stored else "building"
            logger.info("%s engine %d of %d", verb, number, len(calls))
            try:
                setattr(body, call.target, orders.pop(call)())
                del call.meta[graphs.ATTRIBUTE]
            except TensorRTError as error:
                if settings.pass_through_build_failures or settings.require_full_compilation:
                    raise
                warn(f"segment {call.target} runs in PyTorch instead: {error}")
                summary = _leave_to_pytorch(body, call, summary)
    body.recompile()
    return summary


class _Workshop:
    """Builds on other threads: several at once, and with the caller's left free to hear Ctrl-C."""

    def __init__(self, ranges: symbols.Ranges, settings: Settings, kernels: Kernels) -> None:
        assert settings.device is not None
        self._ranges, self._settings, self._kernels = ranges, settings, kernels
        self._device, self._on_gpu = settings.device, settings.device.type == "cuda"
        self._library = library.load(self._on_gpu)
        builder.warn_of_unavailable_options(self._library, settings)
        self._stop = threading.Event()
        self._pool = ThreadPoolExecutor(min(_MAX_BUILDS_AT_ONCE, os.cpu_count() or 1))
        self._copies: dict[int, torch.Tensor] = {}

    def __enter__(self) -> "_Workshop":
        return self

    def __exit__(self, kind: Any, *_: object) -> None:
        self._stop.set()
        self._pool.shutdown(wait=kind is not KeyboardInterrupt, cancel_futures=True)
        if self._on_gpu and sys.platform == "linux":
            # glibc would keep what the builders have freed, in each thread's own arena.
            getattr(ctypes.CDLL(None), "malloc_trim", bool)(0)

    def order(self, graph: Graph, stored: Built | None) -> Callable[[], Segment]:
        """Start on a segment. The result waits for it, and raises if it failed."""
        source = self._on_host(graph)
        if stored is None or not self._on_gpu:
            return self._build(source, stored)

        def collect() -> Segment:
            try:
                return Segment(source, stored.bindings, engine.result(), self._device)
            except TensorRTError as error:
                warn(f"a stored engine does not fit this GPU, so it is built again: {error}")
                return self._build(source, None)()

        engine = self._pool.submit(self._load, stored)
        return collect

    def _build(self, source: Graph, stored: Built | None) -> Callable[[], Segment]:
        try:
            translation = translate(source, self._ranges, self._library, self._settings)
        except TensorRTError as error:
            failed: Future[Segment] = Future()
            failed.set_exception(error)
            return failed.result

        def build() -> Any:
            if stored is not None and stored.bindings == translation.bindings:
                return stored.plan
            with torch.cuda.device(self._device if self._on_gpu else -1):
                plan = builder.build(translation, self._stop)
            loads = self._on_gpu and not self._stop.is_set()
            return self._load(Built(translation.bindings, plan)) if loads else plan

        def collect() -> Segment:
            runner = work.result()
            if not self._on_gpu:
                runner = Simulator(translation, runner)
                _warn_of_simulator()
            return Segment(source, translation.bindings, runner, self._device)

        work = self._pool.submit(build)
        return collect

    def _load(self, built: Built) -> Engine:
        return Engine(self._library, *built, self._device, self._kernels)

    def _on_host(self, graph: Graph) -> Graph:
        """With the one copy of the weights, which later writes to the model do not reach."""
        source = graphs.duplicate(graph)
        for node in source.find_nodes(op="get_attr"):
            weight = node.meta[graphs.ATTRIBUTE]
            if id(weight) not in self._copies:
                copy = torch.empty(weight.shape, dtype=weight.dtype, device="cpu")
                self._copies[id(weight)] = copy.copy_(weight.detach())
            node.meta[graphs.ATTRIBUTE] = self._copies[id(weight)]
        return source


def _leave_to_pytorch(body: GraphModule, call: Node, summary: SupportSummary) -> SupportSummary:
    name = str(call.target)
    nodes = partitioner.operations(call.meta[graphs.ATTRIBUTE].graph.nodes)
    call.target = renamed = name.replace(partitioner.ACCELERATED, partitioner.IN_PYTORCH)
    body._modules = {renamed if key == name else key: part for key, part in body._modules.items()}
    fallbacks = [partitioner.fallback(node, "its segment failed to build") for node in nodes]
    segments = {key: ops for key, ops in summary.segments.items() if key != name}
    return dataclasses.replace(summary, segments=segments, fallbacks=summary.fallbacks + fallbacks)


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
                device = getattr(graphs.value(node), "device", constant.device)
                node.meta[graphs.ATTRIBUTE] = constant.to(device, copy=True)
                setattr(part, node.target, node.meta[graphs.ATTRIBUTE])
        part.recompile()
