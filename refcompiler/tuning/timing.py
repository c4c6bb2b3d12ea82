"""Times work on a GPU, and only while nothing else is using it."""

import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import filelock
import torch

from refcompiler.runtime.cuda_graphs import CudaGraphCache

Result = TypeVar("Result")

# Functions are timed in alternating turns. A turn ends after `_CALLS` calls or `_SECONDS`.
_TURNS, _CALLS, _SECONDS = 8, 5, 0.05
_WARM_CALLS = 3  # the second call captures a CUDA graph
_TRIES, _PAUSE = 20, 1.0  # for a busy GPU
# A GPU takes turns between processes, so that some probes last much longer than the quickest.
_BUSY = 1.3


class BusyGpu(RuntimeError):
    pass


def seconds(functions: Sequence[Callable[[], Any]]) -> list[float]:
    """Each function's shortest time on the GPU. Other work can only make a call longer."""
    for function in [*functions] * _WARM_CALLS:
        function()
    counts = [max(1, min(_CALLS, int(_SECONDS / max(*_times(x, 1), 1e-6)))) for x in functions]
    turns = [list(map(min, map(_times, functions, counts))) for _ in range(_TURNS)]
    return list(map(min, zip(*turns, strict=True)))


def _times(function: Callable[[], Any], calls: int) -> list[float]:
    """The calls are queued, behind one that is not timed."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(calls + 1)]
    for event in events:
        function()
        event.record()
    events[-1].synchronize()
    return [start.elapsed_time(end) / 1e3 for start, end in itertools.pairwise(events)]


def replayed_seconds(function: Callable[[], Any], device: torch.device) -> float:
    """The time of PyTorch ops in a CUDA graph, which leaves out the host's share."""
    return seconds([CudaGraphCache(lambda: (function(), ())[1], device, has_torch_ops=True)])[0]


def while_quiet(measure: Callable[[], Result], device: torch.device) -> Result:
    """Repeat a measurement until the GPU is free both before and after it, or raise `BusyGpu`."""
    # Our own compilations take turns, or each would take the other's probes for a busy GPU.
    name = f"refcompiler-timing-{getattr(os, 'getuid', int)()}.lock"
    with filelock.FileLock(Path(tempfile.gettempdir(), name)), torch.cuda.device(device):
        for _ in range(_TRIES):
            if not _is_busy(device):
                result = measure()
                if not _is_busy(device):
                    return result
            time.sleep(_PAUSE)
    raise BusyGpu("other work keeps the GPU busy")


def _is_busy(device: torch.device) -> bool:
    square = torch.ones(4096, 4096, dtype=torch.float16, device=device)
    times = _times(lambda: square @ square, 40)[8:]  # the first ones wait for the host
    return statistics.mean(times) > _BUSY * min(times)
