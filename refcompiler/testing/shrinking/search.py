"""Looks for the smallest program that still fails in the same way."""

import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from subprocess import DEVNULL

import torch

from refcompiler.testing.outcomes import Outcome, Result
from refcompiler.testing.runner.isolation import Worker
from refcompiler.testing.runner.supervisor import supervised
from refcompiler.testing.shrinking import scripts
from refcompiler.testing.shrinking.program import Program
from refcompiler.torch_compat import pytree

_CLEAR_EXCESS = 3  # an error of this many times its bound is a clear failure


class Trials:
    """Runs candidate programs in a worker process, so that crashes and hangs can be shrunk too."""

    def __init__(self, worker: Worker, setting: scripts.Setting, timeout: float) -> None:
        self._worker, self.setting, self._timeout = worker, setting, timeout

    def run(self, program: Program) -> Result:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "trial.py"
            scripts.write(path, program, self.setting)
            job = {"script": str(path), "frontend": self.setting.frontend}
            return self._worker.run(job, self._timeout)[0]

    def fails_alone(self, script: Path) -> bool:
        """Whether a written script shows the fault by itself."""
        command = [sys.executable, "-c", _RUN_AS_MAIN, str(script)]
        with subprocess.Popen(supervised(command), stdout=DEVNULL, stderr=DEVNULL) as process:
            try:
                return process.wait(self._timeout + 60) != 0
            except subprocess.TimeoutExpired:
                return True
            finally:
                process.terminate()


# Unlike `python script.py`, this finds a backend that lies in the working folder.
_RUN_AS_MAIN = "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')"


def is_same_fault(result: Result, original: Result) -> bool:
    if result.outcome is not original.outcome:
        return False
    if result.outcome is Outcome.ERROR:
        return _error_type(result) == _error_type(original)
    if result.kind != original.kind or result.severity != original.severity:
        return False
    # Keep the error well above the bound, or shrinking would end at a barely visible failure.
    return _excess(result) >= min(_excess(original), _CLEAR_EXCESS)


def _error_type(result: Result) -> str:
    return result.message.partition("\n")[0].removeprefix(f"[{result.frontend}] ").partition(":")[0]


def _excess(result: Result) -> float:
    ratio = result.error / result.bound if result.error and result.bound else 0
    return ratio if ratio > 1 else math.inf  # within the bound, so the failure is not numerical


def shrink(
    program: Program,
    result: Result,
    trials: Trials,
    deadline: float,
    progress: Callable[[Program, Result], object],
) -> tuple[Program, Result]:
    """Shrink until no step, call, output or half of a dimension can be removed, or time is up."""
    original = result
    ways: Sequence[Callable[[Program], Iterator[Program]]] = (
        Program.with_fewer_calls,
        _with_fewer_steps,
        Program.with_one_output,
        Program.with_smaller_tensors,
    )
    position = failures = 0
    while failures < len(ways):
        for candidate in ways[position](program):
            if time.monotonic() > deadline:
                return program, result
            if is_sound(candidate) and is_same_fault(found := trials.run(candidate), original):
                program, result, failures = candidate, found, 0
                progress(program, result)
                break
        else:
            position, failures = (position + 1) % len(ways), failures + 1
    return program, result


def _with_fewer_steps(program: Program) -> Iterator[Program]:
    """Delta debugging: ever finer chunks, each alone and each left out."""
    steps, values, seen = program.steps, program.evaluate(), set()
    size = len(steps)
    while size > 1:
        size = (size + 1) // 2
        chunks = [tuple(steps[start : start + size]) for start in range(0, len(steps), size)]
        rests = [tuple(step for step in steps if step not in chunk) for chunk in reversed(chunks)]
        for kept in chunks + rests:
            if kept not in seen:
                seen.add(kept)
                yield program.keeping(kept, values)


def is_sound(program: Program) -> bool:
    """Whether a script can hold the program's arguments, and eager runs it deterministically."""
    if not all(isinstance(x, torch.Tensor | int | float) for x in program.calls[0].values()):
        return False
    try:
        runs = [[[v[name] for name in program.outputs] for v in program.evaluate()] for _ in "12"]
        torch.testing.assert_close(*map(pytree.tree_leaves, runs), equal_nan=True)
    except Exception:
        return False
    return True
