"""Times each compiler stage between export and engine build, for adapters that have `stages`."""

import gc
import itertools
import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.export import ExportedProgram

from refcompiler.testing.cases import Case

# Yields the name of each stage as it ends.
Stages = Callable[[ExportedProgram], Iterator[str]]


def measure(stages: Stages, case: Case, device: torch.device, rounds: int) -> dict[str, Any]:
    """Time the stages. `ratio` is their total over `torch.export`'s time for the same model."""
    module, (args, kwargs) = case.build(device), case.calls(device)[0]
    laps: dict[str, list[float]] = {}
    for _ in range(rounds):
        gc.collect()
        last = time.perf_counter()
        program = torch.export.export(module, args, kwargs)
        for name in itertools.chain(["export"], stages(program)):
            now = time.perf_counter()
            laps.setdefault(name, []).append(now - last)
            last = now
    export = statistics.median(laps.pop("export"))
    samples = list(map(sum, zip(*laps.values(), strict=True)))
    tracemalloc.start()
    try:
        list(stages(program))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    return {
        "samples": samples,
        "ratio": statistics.median(samples) / export,
        "stages": {name: statistics.median(seconds) for name, seconds in laps.items()},
        "peak_memory": peak,
    }
