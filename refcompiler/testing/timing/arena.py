"""Runs the contestants, each in a process of its own. Many may compile at once; one is timed."""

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


@dataclasses.dataclass(frozen=True)
class Workload:
    module: str  # whose `workloads` holds the case
    case: Case = dataclasses.field(compare=False)
    id: str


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
        self._absent: dict[Contestant, Result] = {}
        self._caches = tempfile.TemporaryDirectory(prefix="refcompiler-bench-")

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()
        self._caches.cleanup()

    def result(self, workload: Workload, contestant: Contestant) -> Result:
        """Its figures hold `samples` and `ratio` for each point, and what the stopwatch gave."""
        if workload not in self._results:
            waiting = [x for x in self._plan if x not in self._results and x != workload]
            compilers = max(len(self._field(workload)) - 1, 1)
            self._run([workload, *waiting][: max(self._effort.jobs // compilers, 1)])
        return self._results[workload][contestant]

    def _field(self, workload: Workload) -> list[Contestant]:
        return list(dict.fromkeys([EAGER, *self._plan[workload]]))

    def _run(self, wave: Sequence[Workload]) -> None:
        # Eager compiles nothing, and so needs no job of its own.
        with ThreadPoolExecutor(self._effort.jobs) as pool, ThreadPoolExecutor() as unlimited:
            try:
                futures = [
                    {
                        who: (unlimited if who == EAGER else pool).submit(
                            self._prepare, lane, who, workload
                        )
                        for who in self._field(workload)
                    }
                    for lane, workload in enumerate(wave)
                ]
                heats = [{who: each.result() for who, each in heat.items()} for heat in futures]
            except BaseException:  # such as Ctrl-C, which must not wait for the compilers
                pool.shutdown(wait=False, cancel_futures=True)
                self.close()
                raise
        busy = _other_load(self._device)
        for lane, (workload, heat) in enumerate(zip(wave, heats, strict=True)):
            if busy:
                why = f"another process keeps the GPU {busy}% busy, so nothing was timed"
                heat = dict.fromkeys(heat, Result(Outcome.ERROR, why))
            self._results[workload] = self._race(lane, workload, heat)

    def _prepare(self, lane: int, who: Contestant, workload: Workload) -> Result:
        if who not in self._absent:
            what = {"module": workload.module, "name": workload.id, "door": who.door}
            try:
                return self._step(lane, who, "prepare", **what, twice=self._effort.compiles_twice)
            except WorkerError as error:
                why = str(error).strip().rpartition("\n")[2]
                outcome = Outcome.SKIPPED if who.role == PEER else Outcome.ERROR
                self._absent[who] = Result(outcome, why)
        return self._absent[who]

    def _race(
        self, lane: int, workload: Workload, heat: dict[Contestant, Result]
    ) -> dict[Contestant, Result]:
        effort, points = self._effort, points_of(workload.case)
        figures = {
            who: {**result.figures, "samples": {point: [] for point in points}}
            for who, result in heat.items()
            if result.outcome is Outcome.PASSED
        }

        def step(who: Contestant, name: str, **arguments: Any) -> Mapping[str, Any]:
            heat[who] = self._step(lane, who, name, **arguments)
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

    def _step(self, lane: int, who: Contestant, step: str, /, **arguments: Any) -> Result:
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
