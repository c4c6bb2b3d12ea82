"""Measured placement: times the model with its heaviest ops in TensorRT and in PyTorch."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from refcompiler import pipeline
from refcompiler.errors import OptionError, first_line, warn
from refcompiler.runtime.module import CompiledModule
from refcompiler.tuning import placement_rewrites

_DEFAULT = "default"
# The two modules are timed in alternating turns. A turn ends after `_CALLS` calls or `_SECONDS`.
_TURNS, _CALLS, _SECONDS = 5, 10, 0.1
_WARM_CALLS = 3  # the second call captures a CUDA graph
# A candidate must take less than this fraction of the best time so far, to rule out timing noise.
_MARGIN = 0.98


def search(
    planned: pipeline.Compilation,
    default: CompiledModule | None = None,
    is_accurate: Callable[[CompiledModule], bool] = lambda _: True,
) -> CompiledModule:
    """The fastest placement that `is_accurate` accepts. Its summary lists the times."""
    program, settings = planned.program, planned.settings
    if program.samples is None:
        raise OptionError("placement='measured' needs inputs to time: give tensors or Inputs")
    lowered = planned.run(through=pipeline.hoist_sizes)
    best = default or lowered.fork().run().module
    if why := _why_not_measurable(best):
        warn(f"placement='measured' has no effect, because {why}")
        return best
    inputs, kept = program.samples(), _DEFAULT
    results: dict[str, str] = {_DEFAULT: "nothing else to try"}
    strict = dataclasses.replace(settings, pass_through_build_failures=True)
    for families in placement_rewrites.choices(lowered.graph, settings):
        name = f"{' and '.join(families)} in PyTorch"
        try:
            trial = lowered.fork()
            trial.settings = strict
            with pipeline.plain_torch(program.device):
                trial.graph = placement_rewrites.apply(
                    trial.graph, families, trial.tracer, settings
                )
            candidate = trial.run().module
            del trial  # so that the module is freed as soon as it has lost
            candidate.settings = settings
            if not is_accurate(candidate):
                results[name] = "over the error budget"
                continue
            old, new = time_calls([best, candidate], inputs)
        except RuntimeError as error:  # such as a lack of memory; the best so far still stands
            results[name] = f"failed with {first_line(error)}"
            continue
        results[kept], results[name] = f"{old * 1e3:.3f} ms", f"{new * 1e3:.3f} ms"
        if new < _MARGIN * old:
            best, kept = candidate, name
        del candidate
    lines = [f"  {name}: {result}{' (kept)' * (name == kept)}" for name, result in results.items()]
    best.summary = dataclasses.replace(best.summary, notes=("Measured placement:", *lines))
    return best


def _why_not_measurable(module: CompiledModule) -> str | None:
    if module.executor == "simulator":
        return "the simulator's times say nothing about TensorRT's"
    return "no segment runs in TensorRT" if module.executor == "pytorch" else None


def time_calls(modules: Sequence[CompiledModule], inputs: Sequence[Any]) -> list[float]:
    """Each module's median seconds for a call. No input or buffer is written to."""
    device = modules[0].device
    samples: list[list[float]] = [[] for _ in modules]

    def call(module: CompiledModule) -> float:
        started = time.perf_counter()
        module.compute(inputs, module.check(inputs))
        torch.cuda.current_stream(device).synchronize()
        return time.perf_counter() - started

    with pipeline.plain_torch(device):
        for module in [*modules] * _WARM_CALLS:
            call(module)
        for module, own in list(zip(modules, samples, strict=True)) * _TURNS:
            first = call(module)  # it also refills the GPU's cache, so it is not counted
            own += [call(module) for _ in range(max(1, min(_CALLS, int(_SECONDS / first))))]
    return list(map(statistics.median, samples))
