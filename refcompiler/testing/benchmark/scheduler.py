"""Runs each variant in its own process. Several may compile at once; one is timed at a time."""

import collections
import contextlib
import dataclasses
import statistics
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from refcompiler.testing.benchmark.timer import points_of
from refcompiler.testing.benchmark.variants import EAGER, PEER, TESTED, Variant
from refcompiler.testing.cases import Case
from refcompiler.testing.outcomes import Outcome, Result
from refcompiler.testing.runner.isolation import Worker, WorkerError

_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "XDG_CACHE_HOME")
_IDLE_PERCENT, _IDLE_SECONDS = 5, 10


@dataclasses.dataclass(frozen=True, eq=False)
class Workload:
    module: str  # the name of the module whose `workloads` attribute holds the case
    case: Case
    job: Mapping[str, str] | None = None  # how a worker finds a case that is held elsewhere


@dataclasses.dataclass(frozen=True)
class Effort:
    """How much to measure, and with how many parallel jobs."""

    turns: int = 5  # the variants take turns, so that clock-speed drift affects them equally
    calls: int = 40  # timed calls per turn
    seconds: float = 0.25  # a turn ends early after this long
    compiles_twice: bool = True  # the second compilation measures the time with warm caches
    jobs: int = 1  # how many variants compile at once
    timeout: float = 900


class Scheduler:
    """Compiles and times the workloads of `plan` on demand, in batches, and keeps the results."""

    def __init__(
        self,
        device: torch.device,
        plan: Mapping[Workload, Sequence[Variant]],
        effort: Effort,
        claims: Mapping[str, Any] | None = None,
    ) -> None:
        """`claims` are what the command line sets on the adapter under test."""
        self._claims = claims
        self._device, self._plan, self._effort = device, plan, effort
        self._results: dict[Workload, dict[Variant, Result]] = {}
        self._workers: dict[tuple[int, Variant], Worker] = {}
        self._worker_indices: dict[tuple[Workload, Variant], int] = {}
        self._unavailable: dict[Variant, Result] = {}
        self._caches = tempfile.TemporaryDirectory(prefix="refcompiler-bench-")

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()
        self._caches.cleanup()

    def result(self, workload: Workload, variant: Variant) -> Result:
        """Measure the workload if needed, batched with as many others as `Effort.jobs` allows.

        The result's figures hold the `Timer`'s, plus `samples` and `ratio` for each shape point.
        """
        if workload not in self._results:
            batch, jobs = [workload], len(self._variants_of(workload)) - 1
            for other in self._plan:
                needed = max(len(self._variants_of(other)) - 1, 1)
                is_waiting = other not in self._results and other is not workload
                if is_waiting and max(jobs, 1) + needed <= self._effort.jobs:
                    batch.append(other)
                    jobs += needed
            self._run(batch)
        return self._results[workload][variant]

    def _variants_of(self, workload: Workload) -> list[Variant]:
        return list(dict.fromkeys([EAGER, *self._plan[workload]]))

    def _run(self, batch: Sequence[Workload]) -> None:
        # A worker holds one workload at a time, so a variant needs one per workload in the batch.
        taken: collections.Counter[Variant] = collections.Counter()
        for workload in batch:
            self._worker_indices.update(
                {(workload, variant): taken[variant] for variant in self._variants_of(workload)}
            )
            taken.update(self._variants_of(workload))
        # Eager compiles nothing, and so needs no job of its own.
        with ThreadPoolExecutor(self._effort.jobs) as pool, ThreadPoolExecutor() as unlimited:
            try:
                futures = [
                    {
                        variant: (unlimited if variant == EAGER else pool).submit(
                            self._prepare, variant, workload
                        )
                        for variant in self._variants_of(workload)
                    }
                    for workload in batch
                ]
                prepared = [
                    {variant: each.result() for variant, each in results.items()}
                    for results in futures
                ]
            except BaseException:  # on Ctrl-C, for example, do not wait for the compilers
                pool.shutdown(wait=False, cancel_futures=True)
                self.close()
                raise
        busy = _other_load(self._device)
        for workload, results in zip(batch, prepared, strict=True):
            if busy:
                why = f"another process keeps the GPU {busy}% busy, so nothing was timed"
                results = dict.fromkeys(results, Result(Outcome.ERROR, why))
            self._results[workload] = self._time(workload, results)

    def _prepare(self, variant: Variant, workload: Workload) -> Result:
        if variant not in self._unavailable:
            what = {"module": workload.module, "name": workload.case.id, "job": workload.job}
            how = {
                "frontend": variant.frontend,
                "bare": variant.is_bare,
                "twice": self._effort.compiles_twice,
            }
            try:
                return self._step(workload, variant, "prepare", **what, **how)
            except WorkerError as error:
                why = str(error).strip().rpartition("\n")[2]
                outcome = Outcome.SKIPPED if variant.role == PEER else Outcome.ERROR
                self._unavailable[variant] = Result(outcome, why)
        return self._unavailable[variant]

    def _time(self, workload: Workload, results: dict[Variant, Result]) -> dict[Variant, Result]:
        effort, points = self._effort, points_of(workload.case)
        figures = {
            variant: {**result.figures, "samples": {point: [] for point in points}}
            for variant, result in results.items()
            if result.outcome is Outcome.PASSED
        }

        def step(variant: Variant, name: str, **arguments: Any) -> Mapping[str, Any]:
            results[variant] = self._step(workload, variant, name, **arguments)
            if results[variant].outcome is not Outcome.PASSED:
                del figures[variant]
            return results[variant].figures

        turn = {"calls": effort.calls, "seconds": effort.seconds}
        for point in points:
            for _ in range(effort.turns):
                for variant, own in list(figures.items()):
                    own["samples"][point] += step(variant, "time", point=point, **turn).get(
                        "samples", []
                    )
        for variant, own in list(figures.items()):
            own.update(step(variant, "finish"))
        if EAGER not in figures:
            why = f"eager PyTorch, the reference, failed: {results[EAGER].message}"
            return {**results, **dict.fromkeys(figures, Result(Outcome.ERROR, why))}
        for variant, own in figures.items():
            own["ratio"] = {
                point: statistics.median(samples)
                / statistics.median(figures[EAGER]["samples"][point])
                for point, samples in own["samples"].items()
            }
            results[variant] = Result(Outcome.PASSED, figures=own)
        return results

    def _step(self, workload: Workload, variant: Variant, step: str, /, **arguments: Any) -> Result:
        index = self._worker_indices[workload, variant]
        if (index, variant) not in self._workers:
            folder = Path(tempfile.mkdtemp(dir=self._caches.name))
            empty_caches = {name: str(folder / name) for name in _CACHES}
            claims = self._claims if variant.role == TESTED else None
            self._workers[index, variant] = Worker(
                variant.backend, str(self._device), None, variant.options, empty_caches, claims
            )
        job = {"step": step, "with": arguments}
        return self._workers[index, variant].run(job, self._effort.timeout)[0]


def _other_load(device: torch.device) -> int:
    """The GPU's utilization by other processes, in percent. 0 if it is idle, or unknown."""
    if device.type != "cuda":
        return 0
    query = ["--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
    command = ["nvidia-smi", f"--id=GPU-{torch.cuda.get_device_properties(device).uuid}", *query]
    deadline = time.monotonic() + _IDLE_SECONDS
    with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
        while (load := int(subprocess.check_output(command, timeout=30))) > _IDLE_PERCENT:
            if time.monotonic() > deadline:
                return load
            time.sleep(0.2)
    return 0
