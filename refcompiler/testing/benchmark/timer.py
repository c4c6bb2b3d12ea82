"""Compiles, checks and times one workload at a time, in a worker process."""

import contextlib
import dataclasses
import functools
import gc
import itertools
import re
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from refcompiler import torch_compat
from refcompiler.ir import subclasses
from refcompiler.testing.adapters import Adapter, Compiled, Eager, Request
from refcompiler.testing.benchmark import accuracy, generation
from refcompiler.testing.benchmark.generation import Generation
from refcompiler.testing.cases import Case, Random
from refcompiler.testing.outcomes import FellBack, Outcome, Result
from refcompiler.testing.results import report
from refcompiler.testing.runner import catalog, claims, execution
from refcompiler.torch_compat import pytree

_WARM_UP = Case("warm-up", lambda x: x.cos() * 3, [Random(5)])
_WARM_CALLS, _FEWEST_CALLS, _DEVICE_CALLS = 3, 4, 20
_WARM_SECONDS = 0.002
_CYCLES_PER_SECOND = 2e9


def points_of(case: Case) -> tuple[str, ...]:
    """The shapes at which a workload is timed."""
    if isinstance(case, Generation):
        return generation.POINTS
    return ("min", "opt", "max") if case.is_dynamic else ("opt",)


def _is_at(point: str, case: Case, call: Any) -> bool:
    """Whether a call's dynamic arguments have the shapes of this point."""
    return all(
        x.shape == spec.draw(point, torch.Generator(), torch.device("cpu")).shape
        for spec, x in zip(case.leaves, pytree.tree_leaves(call), strict=False)
        if isinstance(spec, Random) and spec.is_dynamic
    )


def _as_cuda_graph(run: Callable[..., Any], args: list[torch.Tensor]) -> Callable[..., Any]:
    """Capture `run` as one CUDA graph, so that a call only copies inputs, replays and clones.

    That is the least work that any runtime built on CUDA graphs must do.
    """
    graph, buffers = torch.cuda.CUDAGraph(), [x.clone() for x in args]
    with torch.cuda.graph(graph):
        outputs = pytree.tree_leaves(run(*buffers))

    def replay(*given: torch.Tensor) -> list[torch.Tensor]:
        for buffer, x in zip(buffers, given, strict=True):
            buffer.copy_(x)
        graph.replay()
        return [x.clone() for x in outputs]

    replay.keeps_alive = run  # type: ignore[attr-defined]
    torch.testing.assert_close(replay(*args), pytree.tree_leaves(run(*args)), rtol=1e-2, atol=1e-2)
    return replay


def _sizes(module: torch.nn.Module) -> list[int]:
    """The bytes of a module's parameters, and of its buffers. A quantised one counts as stored."""
    named = map(dict, (module.named_parameters(), module.named_buffers()))
    return [sum(x.nbytes for x in subclasses.plain_tensors(each).values()) for each in named]


class Timer:
    """Runs the scheduler's jobs: `prepare`, `check`, any `time` and `queue`, then `finish`."""

    def __init__(self, adapter: Adapter, device: torch.device) -> None:
        self._adapter, self._device = adapter, device
        self._modes = contextlib.ExitStack()
        self._calls: dict[str, Callable[[], Any]] = {}
        self._prepared: tuple[Case, Compiled, bool] | None = None
        self._model: torch.nn.Module | None = None  # kept only to measure what compiling adds
        self._is_warm = False
        # A device of the user's own may have no module, or one that needs no waiting.
        module = None if device.type == "cpu" else getattr(torch, device.type, None)
        self._synchronize: Callable[[], None] = getattr(module, "synchronize", lambda: None)

    def run(self, job: dict[str, Any]) -> Result:
        step, figures = getattr(self, f"_{job['step']}"), dict[str, Any]()
        result = execution.outcome_of(lambda: figures.update(step(**job["with"])))
        if result.outcome is not Outcome.PASSED:
            with contextlib.suppress(RuntimeError):  # the worker reports a GPU that is unusable
                self._release()
                self._return_memory()
        return dataclasses.replace(result, figures=figures)

    def _prepare(
        self,
        module: str,
        name: str,
        frontend: str,
        twice: bool,
        bare: bool = False,
        job: Mapping[str, str] | None = None,
        check: bool = True,
    ) -> dict[str, Any]:
        """Compile a workload. Unless `check`, that step is left to a job of its own."""
        adapter, device = self._adapter, self._device
        case = catalog.holder_of(job or {"module": module, "holder": "workloads"}).get(name, device)
        is_reference = isinstance(adapter, Eager)
        if is_reference:  # eager runs the model as written, with no compile options
            case = dataclasses.replace(case, options={}, output_dtypes=None)
        if not (adapter.half_accumulation or adapter.honours("use_fp32_acc")):  # it always does
            options = {k: x for k, x in case.options.items() if k != "use_fp32_acc"}
            case = dataclasses.replace(case, options=options)
        claims.require_features(case, adapter)
        usable = claims.frontends(dataclasses.replace(case, one_frontend=False), adapter)
        frontend = frontend if frontend in usable else usable[0]
        if not self._is_warm:  # so that no workload pays for the backend's imports
            with contextlib.suppress(Exception):
                self._compile(_WARM_UP, frontend)
            self._release()
            gc.collect()
            gc.freeze()  # later collections, for which every variant waits, skip the imports
            self._is_warm = True
        figures: dict[str, Any] = {}
        for figure in ("compile_cold", "compile_cached")[: 1 + (twice and not is_reference)]:
            compiled = None  # free the first compilation before making the second
            compiled, seconds = self._compile(case, frontend)
            figures[figure] = None if is_reference else seconds
        assert compiled is not None
        self._prepared = case, compiled, bare
        self._return_memory()
        return {**figures, **(self._check() if check else {})}

    def _check(self) -> dict[str, Any]:
        assert self._prepared is not None
        adapter, device, (case, compiled, bare) = self._adapter, self._device, self._prepared
        error = accuracy.checked_error(case, compiled, adapter, device)
        self._return_memory()
        self._calls = dict(self._warmed_up_calls(case, compiled, bare))
        placement = compiled.placement()
        if placement.graphs == 0:
            raise FellBack("the backend was never called")
        return {
            "error": error,
            "segments": None if placement.segments is None else len(placement.segments),
            "fallbacks": None if placement.fallbacks is None else sorted(placement.fallbacks),
            "executor": adapter.executor(device),
            "environment": report.environment(adapter, device),
        }

    def _compile(self, case: Case, frontend: str) -> tuple[Compiled, float]:
        """Compile and time it, including the first call, since many backends compile lazily."""
        self._release()
        self._modes.enter_context(execution.fresh_dynamo())
        self._modes.enter_context(torch.no_grad())
        is_generation = isinstance(case, Generation)  # its second call is the first with a prompt
        module, calls = case.build(self._device), case.calls(self._device, 1 + is_generation)
        self._model = module if is_generation else None
        started = time.perf_counter()
        request = Request(frontend, module, *calls[0], case.leaves, case.options)
        compiled = self._adapter.compile(request)
        for args, kwargs in calls:
            compiled.run(*args, **kwargs)
        self._synchronize()
        return compiled, time.perf_counter() - started

    def _warmed_up_calls(
        self, case: Case, compiled: Compiled, bare: bool
    ) -> Iterator[tuple[str, Callable[[], Any]]]:
        if isinstance(case, Generation):
            points = case.timed_calls(self._device)
        else:
            calls = case.calls(self._device)
            points = {x: [next(c for c in calls if _is_at(x, case, c))] for x in points_of(case)}
        # Do not time the wrapper that marks dynamic dimensions. The warm-up calls go through it,
        # and the tensors keep the marks.
        run = getattr(compiled.run, "unmarked", compiled.run)
        for point, own in points.items():
            args, kwargs = own[0]
            for _ in range(_WARM_CALLS):
                compiled.run(*args, **kwargs)
            timed = functools.partial(run, **kwargs) if kwargs else run
            timed = _as_cuda_graph(timed, list(args)) if bare else timed
            # Each call takes the next of the point's arguments, with no Python frame of ours.
            results = itertools.starmap(timed, itertools.cycle([args for args, _ in own]))
            yield point, results.__next__
        self._synchronize()

    def _time(self, point: str, calls: int, seconds: float) -> dict[str, Any]:
        call, samples = self._calls[point], list[float]()
        began = time.perf_counter()
        for count in itertools.count():  # the other variants' turns have emptied the caches
            if count >= _WARM_CALLS and time.perf_counter() > began + _WARM_SECONDS:
                break
            call()
            self._synchronize()
        while len(samples) < calls:
            started = time.perf_counter()
            call()
            self._synchronize()
            samples.append(time.perf_counter() - started)
            if started > began + seconds and len(samples) >= _FEWEST_CALLS:
                break
        return {"samples": samples}

    def _queue(self, point: str, calls: int) -> dict[str, Any]:
        """The mean time of calls that are issued without waiting, as a server issues them."""
        call = self._calls[point]
        call()
        self._synchronize()
        started = time.perf_counter()
        for _ in range(calls):
            call()
        self._synchronize()
        return {"seconds": (time.perf_counter() - started) / calls}

    def _finish(self) -> dict[str, Any]:
        if self._device.type != "cuda":
            peak = self._host_peak()
            self._release()
            return {"peak_memory": peak, "device_time": {}}
        device_time = {point: self._device_time(self._calls[point]) for point in self._calls}
        # Ask the driver for free memory, since a backend may bypass PyTorch's allocator.
        self._free_on_gpu()
        self._call_each()
        free_at_peak = torch.cuda.mem_get_info()[0]
        sizes = None if self._model is None else _sizes(self._model)
        self._release()
        peak = self._free_on_gpu() - free_at_peak
        figures: dict[str, Any] = {"peak_memory": peak, "device_time": device_time}
        if sizes:
            weights, buffers = sizes
            # What is still allocated is held by the backend's global caches.
            added = peak + torch.cuda.memory_allocated() - weights - buffers
            figures["added_memory"] = added / weights
        return figures

    def _device_time(self, call: Callable[[], Any]) -> float:
        started = time.perf_counter()
        call()
        on_host, samples = time.perf_counter() - started, []
        for _ in range(_DEVICE_CALLS):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            # Keep the GPU busy while the host queues the whole call, to exclude host overhead.
            torch_compat.spin_gpu(int(2 * on_host * _CYCLES_PER_SECOND))
            start.record()
            call()
            end.record()
            self._synchronize()
            samples.append(start.elapsed_time(end) / 1000)
        return statistics.median_high(samples)

    def _host_peak(self) -> int | None:
        try:
            Path("/proc/self/clear_refs").write_text("5")  # resets Linux's peak RSS counter
            self._call_each()
            peak = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
        except OSError:
            return None
        return int(peak[1]) * 1024 if peak else None

    def _free_on_gpu(self) -> int:
        self._return_memory()
        return torch.cuda.mem_get_info()[0]

    def _return_memory(self) -> None:
        """Give unused GPU memory back to the driver, for the other variants' processes."""
        if self._device.type == "cuda":
            gc.collect()
            self._synchronize()
            torch.cuda.empty_cache()

    def _call_each(self) -> None:
        for call in self._calls.values():
            call()
        self._synchronize()

    def _release(self) -> None:
        self._calls, self._prepared, self._model = {}, None, None
        self._modes.close()
        torch.compiler.reset()
