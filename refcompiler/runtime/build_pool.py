"""Builds and loads engines on worker threads, so that builds overlap and Ctrl-C still works."""

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import torch
from torch.fx import Graph

from refcompiler.conversion import builder, library
from refcompiler.conversion.translate import translate
from refcompiler.conversion.workarounds import kernels
from refcompiler.errors import TensorRTError, warn
from refcompiler.ir import graphs, symbols
from refcompiler.options.settings import Settings
from refcompiler.runtime.engine import Engine
from refcompiler.runtime.runtime_cache import RuntimeCache
from refcompiler.runtime.segment import Built, Segment
from refcompiler.runtime.simulator.interpreter import Simulator

SIMULATOR_WARNING = "TensorRT segments run on refcompiler's CPU simulator"
_warned_of_simulator = False
_MAX_BUILDS_AT_ONCE = 4


@functools.cache
def _threads() -> ThreadPoolExecutor:
    """One executor for the process, since each new thread may get its own malloc arena."""
    return ThreadPoolExecutor(min(_MAX_BUILDS_AT_ONCE, os.cpu_count() or 1), "refcompiler")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_threads.cache_clear)  # threads do not survive a fork


class BuildPool:
    """Builds one module's segments. Leaving its `with` block cancels the unfinished builds."""

    def __init__(
        self, profiles: symbols.Profiles, settings: Settings, runtime_cache: RuntimeCache
    ) -> None:
        assert settings.device is not None
        self._profiles, self._settings, self._runtime_cache = profiles, settings, runtime_cache
        self._device, self._on_gpu = settings.device, settings.device.type == "cuda"
        self._library = library.load(self._on_gpu)
        builder.warn_of_unavailable_options(self._library, settings)
        self._stop = threading.Event()
        self._started: list[Future[Any]] = []
        self._copies: dict[int, torch.Tensor] = {}

    def __enter__(self) -> "BuildPool":
        return self

    def __exit__(self, kind: Any, *_: object) -> None:
        self._stop.set()
        running = [work for work in self._started if not work.cancel()]
        self._started.clear()
        if kind is not KeyboardInterrupt:
            wait(running)
        if self._on_gpu and sys.platform == "linux":
            # Return the builders' freed memory to the OS. glibc would keep it in thread arenas.
            getattr(ctypes.CDLL(None), "malloc_trim", bool)(0)

    def submit(self, graph: Graph, stored: Built | None) -> Callable[[], Segment]:
        """Start to build or load a segment. Returns a function that waits for it, or raises."""
        source = self._on_host(graph)
        if stored is None or not self._on_gpu:
            return self._build(source, stored)

        def collect() -> Segment:
            try:
                return Segment(source, stored.bindings, _result(engine), self._device)
            except TensorRTError as error:
                warn(f"a stored engine does not fit this GPU, so it is built again: {error}")
                return self._build(source, None)()

        engine = self._start(lambda: self._load(stored, source))
        return collect

    def _build(self, source: Graph, stored: Built | None) -> Callable[[], Segment]:
        try:
            with self._on_device():  # a builder belongs to the GPU that is current when it is made
                *narrower, ranges = self._profiles
                translation = translate(source, ranges, self._library, self._settings, (), narrower)
        except TensorRTError as error:
            failed: Future[Segment] = Future()
            failed.set_exception(error)
            return failed.result

        def build() -> Any:
            if stored is not None and stored.bindings == translation.bindings:
                return stored.plan
            with self._on_device():
                plan = builder.build(translation, self._stop)
            loads = self._on_gpu and not self._stop.is_set()
            return self._load(Built(translation.bindings, plan), source) if loads else plan

        def collect() -> Segment:
            engine = _result(work)
            if not self._on_gpu:
                engine = Simulator(translation, engine)
                _warn_of_simulator()
            return Segment(source, translation.bindings, engine, self._device)

        work = self._start(build)
        return collect

    def _start(self, work: Callable[[], Any]) -> Future[Any]:
        self._started.append(_threads().submit(work))
        return self._started[-1]

    def _on_device(self) -> torch.cuda.device:
        return torch.cuda.device(self._device if self._on_gpu else -1)

    def _load(self, built: Built, source: Graph) -> Engine:
        if self._settings.version_compatible and not self._library.is_rtx:
            # Such an engine carries its own runtime, whether it was just built or stored.
            with self._library.loading, self._on_device():
                self._library.runtime.engine_host_code_allowed = True
        specialises = kernels.may_specialise(source, self._library)
        return Engine(self._library, *built, self._device, self._runtime_cache, specialises)

    def _on_host(self, graph: Graph) -> Graph:
        """A copy of the graph with its weights copied to the CPU, safe from writes to the model."""
        source = graphs.duplicate(graph)
        for node in source.find_nodes(op="get_attr"):
            weight = node.meta[graphs.ATTRIBUTE]
            if id(weight) not in self._copies:
                copy = torch.empty(weight.shape, dtype=weight.dtype, device="cpu")
                self._copies[id(weight)] = copy.copy_(weight.detach())
            node.meta[graphs.ATTRIBUTE] = self._copies[id(weight)]
        return source


def _result(work: Future[Any]) -> Any:
    while not work.done():
        wait([work], timeout=0.1)  # a wait with no timeout may not notice Ctrl-C
    return work.result()


def _warn_of_simulator() -> None:
    global _warned_of_simulator
    if not _warned_of_simulator:
        _warned_of_simulator = True
        why = "the model is on the CPU" if torch.cuda.is_available() else "there is no GPU"
        warn(f"{SIMULATOR_WARNING}, because {why}. It checks results; it is not fast")
