"""Measured placement: builds the model with its heaviest ops on either side, and times each."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from refcompiler import pipeline
from refcompiler.errors import OptionError, first_line, warn
from refcompiler.lowering import handover
from refcompiler.runtime.module import CompiledModule

_DEFAULT = "default"
_TURNS, _CALLS, _SECONDS = 5, 10, 0.1  # the two sides alternate; a turn ends at either limit
_WARM_CALLS = 3  # the second captures a CUDA graph
# A rival must beat the best so far by more than the clock's noise.
_MARGIN = 0.98


def search(
    draft: pipeline.Draft,
    default: CompiledModule | None = None,
    is_accurate: Callable[[CompiledModule], bool] = lambda _: True,
) -> CompiledModule:
    """The fastest placement that `is_accurate` accepts. Its summary lists the times."""
    program, settings = draft.program, draft.settings
    if program.samples is None:
        raise OptionError("placement='measured' needs inputs to time: give tensors or Inputs")
    lowered, precisions = pipeline.lower(draft)
    best = default or pipeline.assemble(draft, lowered, precisions)
    if why := _why_not_measurable(best):
        warn(f"placement='measured' has no effect, because {why}")
        return best
    inputs, kept = program.samples(), _DEFAULT
    results: dict[str, str] = {_DEFAULT: "nothing else to try"}
    strict = dataclasses.replace(settings, pass_through_build_failures=True)
    for families in handover.choices(lowered.body, settings):
        name = f"{' and '.join(families)} in PyTorch"
        try:
            with pipeline.plain_torch(program.device):
                body = handover.apply(lowered.body, families, draft.tracer, settings)
                trial = dataclasses.replace(lowered, body=body)
            rival = pipeline.assemble(
                dataclasses.replace(draft, settings=strict), trial, precisions
            )
            rival.settings = settings
            if not is_accurate(rival):
                results[name] = "over the error budget"
                continue
            old, new = time_calls([best, rival], inputs)
        except RuntimeError as error:  # such as a lack of memory; the best so far still stands
            results[name] = f"failed with {first_line(error)}"
            continue
        results[kept], results[name] = f"{old * 1e3:.3f} ms", f"{new * 1e3:.3f} ms"
        if new < _MARGIN * old:
            best, kept = rival, name
        del rival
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
