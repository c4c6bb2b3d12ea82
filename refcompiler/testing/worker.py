"""The process that runs cases. Each job has a ticket, which its answer repeats."""

import contextlib
import dataclasses
import faulthandler
import functools
import gc
import json
import os
import queue
import sys
import threading
import traceback
import unittest
from pathlib import Path
from typing import Any, TextIO

import torch

from refcompiler.errors import first_line
from refcompiler.testing import adapters, progress
from refcompiler.testing.adapters.backend_options import parse_options
from refcompiler.testing.benchmark.timer import Timer
from refcompiler.testing.outcomes import Outcome, Result
from refcompiler.testing.runner import catalog, devices, execution
from refcompiler.testing.runner.isolation import AHEAD, READY
from refcompiler.testing.shrinking import scripts


def serve(answers: TextIO, backend: str, device_name: str, claims: str, *options: str) -> None:
    faulthandler.enable()
    own_pid = os.getpid()

    def leave_if_forked(result: Result) -> None:
        """End a child that the backend forked and let run on into this code. It must not answer."""
        if os.getpid() != own_pid:
            text = f"a process forked by the backend did not exit by itself\n{result.message}\n"
            os.write(2, text.encode(errors="backslashreplace"))
            os._exit(int(result.outcome.is_fault))

    def send(head: str, fields: dict[str, Any]) -> None:
        if os.getpid() == own_pid:
            # The newline ends anything that a backend wrote to this descriptor by mistake.
            print(f"\n{head} {json.dumps(fields)}\n", end="", file=answers, flush=True)

    def answer(ticket: str, result: Result) -> None:
        leave_if_forked(result)
        send(ticket, dataclasses.asdict(result))

    # When memory runs out, Linux should end this process rather than pytest.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    jobs: queue.Queue[str] = queue.Queue()
    threading.Thread(target=_read_jobs, args=(jobs,), daemon=True).start()
    adapter, device = adapters.load(backend, parse_options(options)), torch.device(device_name)
    vars(adapter).update(json.loads(claims))
    if hasattr(module := getattr(torch, device.type, None), "set_device"):
        module.set_device(device)  # type: ignore[union-attr]
    torch.backends.cudnn.allow_tf32 = False  # eager is the reference, so it gets full precision
    modules, timer = 0, Timer(adapter, device)
    answer(READY, Result(Outcome.PASSED))
    while True:
        ticket, job = json.loads(jobs.get())
        try:
            with progress.listening(functools.partial(send, ticket + AHEAD)):
                result = timer.run(job) if "step" in job else run_job(job, adapter, device)
        except unittest.SkipTest as skip:
            result = Result(Outcome.SKIPPED, str(skip))
        except Exception:
            result = Result(Outcome.ERROR, f"the case itself failed\n\n{traceback.format_exc()}")
        leave_if_forked(result)  # before it touches CUDA, which does not survive a fork
        if cuda_error := _cuda_error(device):
            message = f"the GPU is unusable: {cuda_error}\n\n{result.message}"
            fault: Any = {"kind": "", "severity": "", "violates": ["1.5"], "message": message}
            result = dataclasses.replace(result, outcome=Outcome.CRASHED, **fault)
        sys.stdout.flush()
        # After many imports, freeze the live objects so that later garbage collections skip them.
        # Not in benchmarks, where a frozen workload could never be freed.
        if len(sys.modules) > modules + 100 and "step" not in job:
            modules = len(sys.modules)
            gc.collect()
            gc.freeze()
        answer(ticket, result)


def _read_jobs(jobs: "queue.Queue[str]") -> None:
    with os.fdopen(os.dup(0)) as lines:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # a backend that reads input gets none
        for line in lines:
            jobs.put(line)
    os._exit(0)  # stdin closed, so the caller is gone. On Windows no supervisor sees to this.


def run_job(job: dict[str, Any], adapter: adapters.Adapter, device: torch.device) -> Result:
    if "script" in job:
        return execution.run_case(
            scripts.case_in(Path(job["script"])), adapter, device, job["frontend"]
        )
    holder = catalog.holder_of(job)
    if not isinstance(holder, type):
        case = holder.get(job["name"], devices.of_references(adapter, device))
        if job.get("all_frontends"):
            case = dataclasses.replace(case, one_frontend=False)
        return execution.run_case(case, adapter, device)
    return execution.run_contract(holder(job["name"]), adapter, device)


def _cuda_error(device: torch.device) -> str | None:
    """The sticky CUDA error of this process, if any. It would fail every later case."""
    try:
        if device.type == "cuda":
            torch.rand(1, device=device).item()
            torch.cuda.synchronize(device)
    except RuntimeError as error:
        return first_line(error)
    return None
