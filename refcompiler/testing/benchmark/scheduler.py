"""Runs each variant in its own process. Several may compile at once; one is timed at a time."""

import collections
import contextlib
import dataclasses
import math
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from refcompiler.testing.benchmark.generation import Generation
from refcompiler.testing.benchmark.timer import points_of
from refcompiler.testing.benchmark.variants import EAGER, PEER, TESTED, Variant
from refcompiler.testing.cases import Case
from refcompiler.testing.outcomes import Outcome, Result
from refcompiler.testing.runner.isolation import Worker, WorkerError

_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "XDG_CACHE_HOME")
_IDLE_PERCENT, _IDLE_SECONDS = 5, 10
_CHECKS_AT_ONCE = 12  # each holds a float64 copy of its model on the device
_FEWEST_TURNS, _SECONDS_EACH = 5, 1.5  # slow variants stop when they have had this long each
_QUEUES, _QUEUE_SECONDS = 3, 0.3


@dataclasses.dataclass(frozen=True, eq=False)
class Workload:
    module: str  # the name of the module whose `workloads` attribute holds the case
    case: Case
    job: Mapping[str, str] | None = None  # how a worker finds a case that is held elsewhere


@dataclasses.dataclass(frozen=True)
class Effort:
    """How much to measure, and with how many parallel jobs."""

    turns: int = 20  # short ones, so that a change in the machine's speed affects all variants
    calls: int = 10  # timed calls per turn
    seconds: float = 0.03  # a turn ends early after this long
    queued_calls: int = 60  # issued without waiting; fewer if they are slow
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

        The figures are the `Timer`'s, plus `samples`, `ratio` and `queued` for each point.
        """
        if workload not in self._results:
            batch, jobs = [workload], len(self._variants_of(workload)) - 1
            for other in self._plan:
                needed = max(len(self._variants_of(other)) - 1, 1)
                is_waiting = other not in self._results and other is not workload
                may_join = is_waiting and not (self._is_large(workload) or self._is_large(other))
                if may_join and max(jobs, 1) + needed <= self._effort.jobs:
                    batch.append(other)
                    jobs += needed
            self._run(batch)
        return self._results[workload][variant]

    def _variants_of(self, workload: Workload) -> list[Variant]:
        return list(dict.fromkeys([EAGER, *self._plan[workload]]))

    def _is_large(self, workload: Workload) -> bool:
        """A language model's variants need the GPU's memory to themselves."""
        return isinstance(workload.case, Generation) and self._device.type != "cpu"

    def _run(self, batch: Sequence[Workload]) -> None:
        # A worker holds one workload at a time, so a variant needs one per workload in the batch.
        taken: collections.Counter[Variant] = collections.Counter()
        for workload in batch:
            self._worker_indices.update(
                {(workload, variant): taken[variant] for variant in self._variants_of(workload)}
            )
            taken.update(self._variants_of(workload))
        is_large, jobs = self._is_large(batch[0]), self._effort.jobs
        if is_large:
            for worker in self._workers.values():
                worker.stop()
        compiled = self._for_each(batch, self._prepare, jobs, jobs)

        def check(variant: Variant, workload: Workload) -> Result:
            result = compiled[workload][variant]
            if result.outcome is not Outcome.PASSED:
                return result
            checked = self._step(workload, variant, "check")
            return dataclasses.replace(checked, figures={**result.figures, **checked.figures})

        # The checks wait for all compilers, since one may be timing kernels on the GPU.
        prepared = self._for_each(batch, check, 1 if is_large else min(jobs, _CHECKS_AT_ONCE), 0)
        busy = _other_load(self._device)
        for workload, results in prepared.items():
            if busy:
                why = f"another process keeps the GPU {busy}% busy, so nothing was timed"
                results = dict.fromkeys(results, Result(Outcome.ERROR, why))
            self._results[workload] = self._time(workload, results)

    def _for_each(
        self,
        batch: Sequence[Workload],
        action: Callable[[Variant, Workload], Result],
        jobs: int,
        eager_jobs: int,
    ) -> dict[Workload, dict[Variant, Result]]:
        """Act on each variant of each workload. Eager has `eager_jobs` of its own, if any."""
        with ThreadPoolExecutor(jobs) as pool, ThreadPoolExecutor(eager_jobs or 1) as spare:
            try:
                futures = {
                    workload: {
                        x: (spare if x == EAGER and eager_jobs else pool).submit(
                            action, x, workload
                        )
                        for x in self._variants_of(workload)
                    }
                    for workload in batch
                }
                return {k: {x: own[x].result() for x in own} for k, own in futures.items()}
            except BaseException:  # on Ctrl-C, for example, do not wait for the compilers
                pool.shutdown(wait=False, cancel_futures=True)
                self.close()
                raise

    def _prepare(self, variant: Variant, workload: Workload) -> Result:
        if variant not in self._unavailable:
            what = {"module": workload.module, "name": workload.case.id, "job": workload.job}
            how = {
                "frontend": variant.frontend,
                "bare": variant.is_bare,
                "twice": self._effort.compiles_twice,
                "check": False,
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
            variant: {**result.figures, "samples": {point: [] for point in points}, "queued": {}}
            for variant, result in results.items()
            if result.outcome is Outcome.PASSED
        }

        def step(variant: Variant, name: str, **arguments: Any) -> Mapping[str, Any]:
            results[variant] = self._step(workload, variant, name, **arguments)
            if results[variant].outcome is not Outcome.PASSED:
                del figures[variant]
            return results[variant].figures

        turn = {"calls": effort.calls, "seconds": effort.seconds}
        turns: dict[tuple[Variant, str], list[list[float]]] = collections.defaultdict(list)
        for point in points:
            deadline = time.monotonic() + _SECONDS_EACH * len(figures)
            for count in range(effort.turns):
                if count >= _FEWEST_TURNS and time.monotonic() > deadline:
                    break
                for variant, own in list(figures.items()):
                    if samples := step(variant, "time", point=point, **turn).get("samples"):
                        own["samples"][point] += samples
                        turns[variant, point].append(samples)
            queues = collections.defaultdict(list)
            for _ in range(min(effort.turns, _QUEUES)):
                for variant, own in list(figures.items()):
                    fitting = math.ceil(_QUEUE_SECONDS / statistics.median(own["samples"][point]))
                    calls = min(effort.queued_calls, fitting)
                    if queued := step(variant, "queue", point=point, calls=calls):
                        queues[variant].append(queued["seconds"])
                        own["queued"][point] = statistics.median(queues[variant])
        for variant, own in list(figures.items()):
            own.update(step(variant, "finish"))
        if EAGER not in figures:
            why = f"eager PyTorch, the reference, failed: {results[EAGER].message}"
            return {**results, **dict.fromkeys(figures, Result(Outcome.ERROR, why))}
        for variant, own in figures.items():
            own["ratio"] = {x: paired_ratio(turns[variant, x], turns[EAGER, x]) for x in points}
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


def paired_ratio(turns: Sequence[list[float]], reference: Sequence[list[float]]) -> float:
    """The median ratio of a turn's time to the reference's turn, which ran at about that moment.

    A turn counts at its fastest call, since on a busy machine half its calls may be interrupted.
    """
    return statistics.median(min(x) / min(y) for x, y in zip(turns, reference, strict=True))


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
