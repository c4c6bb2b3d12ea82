"""Runs the contestants, each in a process of its own. Many may compile at once; one is timed."""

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

from refcompiler.testing.cases import Case
from refcompiler.testing.isolation import Worker, WorkerError
from refcompiler.testing.outcomes import Outcome, Result
from refcompiler.testing.timing.contestants import EAGER, PEER, Contestant
from refcompiler.testing.timing.stopwatch import points_of

_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "XDG_CACHE_HOME")
_IDLE_PERCENT, _IDLE_SECONDS = 5, 10


@dataclasses.dataclass(frozen=True, eq=False)
class Workload:
    module: str  # whose `workloads` holds the case
    case: Case


@dataclasses.dataclass(frozen=True)
class Effort:
    turns: int = 5  # the contestants alternate, so that a drifting clock speed meets them all
    calls: int = 40  # in a turn
    seconds: float = 0.25  # after which a turn ends early
    compiles_twice: bool = True
    jobs: int = 1  # how many compile at once
    timeout: float = 900


class Arena:
    def __init__(
        self, device: torch.device, plan: Mapping[Workload, Sequence[Contestant]], effort: Effort
    ) -> None:
        self._device, self._plan, self._effort = device, plan, effort
        self._results: dict[Workload, dict[Contestant, Result]] = {}
        self._workers: dict[tuple[int, Contestant], Worker] = {}
        self._lanes: dict[tuple[Workload, Contestant], int] = {}
        self._absent: dict[Contestant, Result] = {}
        self._caches = tempfile.TemporaryDirectory(prefix="refcompiler-bench-")

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()
        self._caches.cleanup()

    def result(self, workload: Workload, contestant: Contestant) -> Result:
        """Its figures hold `samples` and `ratio` for each point, and what the stopwatch gave."""
        if workload not in self._results:
            wave, jobs = [workload], len(self._field(workload)) - 1
            for other in self._plan:
                needed = max(len(self._field(other)) - 1, 1)
                is_waiting = other not in self._results and other is not workload
                if is_waiting and max(jobs, 1) + needed <= self._effort.jobs:
                    wave.append(other)
                    jobs += needed
            self._run(wave)
        return self._results[workload][contestant]

    def _field(self, workload: Workload) -> list[Contestant]:
        return list(dict.fromkeys([EAGER, *self._plan[workload]]))

    def _run(self, wave: Sequence[Workload]) -> None:
        # A contestant needs a worker for each of the wave's workloads that it takes part in.
        taken: collections.Counter[Contestant] = collections.Counter()
        for workload in wave:
            self._lanes.update({(workload, who): taken[who] for who in self._field(workload)})
            taken.update(self._field(workload))
        # Eager compiles nothing, and so needs no job of its own.
        with ThreadPoolExecutor(self._effort.jobs) as pool, ThreadPoolExecutor() as unlimited:
            try:
                futures = [
                    {
                        who: (unlimited if who == EAGER else pool).submit(
                            self._prepare, who, workload
                        )
                        for who in self._field(workload)
                    }
                    for workload in wave
                ]
                heats = [{who: each.result() for who, each in heat.items()} for heat in futures]
            except BaseException:  # such as Ctrl-C, which must not wait for the compilers
                pool.shutdown(wait=False, cancel_futures=True)
                self.close()
                raise
        busy = _other_load(self._device)
        for workload, heat in zip(wave, heats, strict=True):
            if busy:
                why = f"another process keeps the GPU {busy}% busy, so nothing was timed"
                heat = dict.fromkeys(heat, Result(Outcome.ERROR, why))
            self._results[workload] = self._race(workload, heat)

    def _prepare(self, who: Contestant, workload: Workload) -> Result:
        if who not in self._absent:
            what = {"module": workload.module, "name": workload.case.id}
            how = {"door": who.door, "bare": who.is_bare, "twice": self._effort.compiles_twice}
            try:
                return self._step(workload, who, "prepare", **what, **how)
            except WorkerError as error:
                why = str(error).strip().rpartition("\n")[2]
                outcome = Outcome.SKIPPED if who.role == PEER else Outcome.ERROR
                self._absent[who] = Result(outcome, why)
        return self._absent[who]

    def _race(self, workload: Workload, heat: dict[Contestant, Result]) -> dict[Contestant, Result]:
        effort, points = self._effort, points_of(workload.case)
        figures = {
            who: {**result.figures, "samples": {point: [] for point in points}}
            for who, result in heat.items()
            if result.outcome is Outcome.PASSED
        }

        def step(who: Contestant, name: str, **arguments: Any) -> Mapping[str, Any]:
            heat[who] = self._step(workload, who, name, **arguments)
            if heat[who].outcome is not Outcome.PASSED:
                del figures[who]
            return heat[who].figures

        turn = {"calls": effort.calls, "seconds": effort.seconds}
        for point in points:
            for _ in range(effort.turns):
                for who, own in list(figures.items()):
                    own["samples"][point] += step(who, "time", point=point, **turn).get(
                        "samples", []
                    )
        for who, own in list(figures.items()):
            own.update(step(who, "finish"))
        if EAGER not in figures:
            why = f"eager PyTorch, the reference, failed: {heat[EAGER].message}"
            return {**heat, **dict.fromkeys(figures, Result(Outcome.ERROR, why))}
        for who, own in figures.items():
            own["ratio"] = {
                point: statistics.median(samples)
                / statistics.median(figures[EAGER]["samples"][point])
                for point, samples in own["samples"].items()
            }
            heat[who] = Result(Outcome.PASSED, figures=own)
        return heat

    def _step(self, workload: Workload, who: Contestant, step: str, /, **arguments: Any) -> Result:
        lane = self._lanes[workload, who]
        if (lane, who) not in self._workers:
            folder = Path(tempfile.mkdtemp(dir=self._caches.name))
            empty_caches = {name: str(folder / name) for name in _CACHES}
            self._workers[lane, who] = Worker(
                who.backend, str(self._device), None, who.options, empty_caches
            )
        job = {"step": step, "with": arguments}
        return self._workers[lane, who].run(job, self._effort.timeout)[0]


def _other_load(device: torch.device) -> int:
    """How busy the GPU stays while the contestants rest, in percent. 0 if idle, or unknown."""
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
