"""Runs cases in a subprocess, so that a crash or a hang fails only one case."""

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from refcompiler.testing.outcomes import Outcome, Result
from refcompiler.testing.runner.supervisor import supervised

READY = "ready"  # the ticket of a worker's first answer, which says that it has started
AHEAD = "+"  # follows the ticket on a line that gives some fields of the result ahead of it

_START_SECONDS, _STOP_SECONDS = 600, 60
_OUTPUT_LIMIT = 16_000

# An engine build frees and reallocates much memory in each case. These settings stop glibc from
# returning it to the system every time, which is slow.
_KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": str(1 << 30),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
    "MALLOC_TOP_PAD_": str(1 << 26),
    "MALLOC_ARENA_MAX": "1",  # the arenas of other threads, which build, ignore those settings
}

# The worker answers on a duplicate of stdout, and redirects stdout to stderr before any import can
# print to it.
_BOOTSTRAP = """
import json, os, sys
answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
sys.path[:] = json.loads(sys.argv[1])
from refcompiler.testing.worker import serve
serve(answers, *sys.argv[2:])
"""


class WorkerError(Exception):
    """The worker could not start."""


class Worker:
    """A subprocess that runs case after case, and is restarted after a crash or a timeout."""

    def __init__(
        self,
        backend: str,
        device: str,
        threads: int | None = None,
        options: Sequence[str] = (),
        environment: Mapping[str, str] = _KEEP_FREED_MEMORY,
        claims: Mapping[str, Any] | None = None,
    ) -> None:
        """`claims` are attributes to set on the adapter."""
        arguments = [json.dumps(sys.path), backend, device, json.dumps(claims or {}), *options]
        self._command = supervised([sys.executable, "-c", _BOOTSTRAP, *arguments])
        limit = {"OMP_NUM_THREADS": str(threads)} if threads else {}
        self._environment = {**limit, **os.environ, **environment}
        self._process: subprocess.Popen[str] | None = None
        self._is_closed = False

    def run(self, job: Mapping[str, Any], timeout: float) -> tuple[Result, str]:
        """A case's result, and what it printed."""
        process = self._process or self._start()
        assert process.stdin is not None
        ticket = uuid.uuid4().hex
        with contextlib.suppress(OSError):  # a dead worker shows as a missing answer
            print(json.dumps([ticket, job]), file=process.stdin, flush=True)
        known: dict[str, Any] = {"violates": ["1.5"]}
        try:
            answer = self._answer(ticket, timeout, known)
        except queue.Empty:
            result = Result(Outcome.TIMEOUT, f"no result after {timeout:g} s", **known)
        except BaseException:
            self.stop()
            raise
        else:
            if answer is None:
                message = f"the process ended with {_exit_reason(process)}"
                result = Result(Outcome.CRASHED, message, **known)
            else:
                result = Result(**{**answer, "outcome": Outcome(answer["outcome"])})
        output = self._output()
        if result.outcome in (Outcome.CRASHED, Outcome.TIMEOUT):
            self.stop()
        return result, output

    def close(self) -> None:
        """Stop for good. A case that another thread is waiting for ends as a crash."""
        self._is_closed = True
        self.stop()

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is None:
            return
        process.terminate()  # the supervisor kills the worker and every process that it started
        try:
            process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
        for stream in (process.stdin, self._log):
            with contextlib.suppress(OSError):
                stream.close()  # type: ignore[union-attr]

    def _start(self) -> "subprocess.Popen[str]":
        if self._is_closed:
            raise WorkerError("the worker was closed")
        self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self._answers: queue.Queue[str | None] = queue.Queue()  # None marks the exit
        self._process = process = subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=self._environment,
            errors="replace",
            start_new_session=True,  # Ctrl-C is for pytest to handle
        )
        threading.Thread(target=_read_answers, args=(process, self._answers), daemon=True).start()
        threading.Thread(target=_wait_for_exit, args=(process, self._answers), daemon=True).start()
        with contextlib.suppress(queue.Empty):
            if self._answer(READY, _START_SECONDS, {}) is not None:
                return process
        output = self._output()
        self.stop()
        raise WorkerError(f"the process that runs the cases did not start:\n{output}")

    def _answer(self, ticket: str, timeout: float, known: dict[str, Any]) -> dict[str, Any] | None:
        """The answer with this ticket, or None if the process ended. Raises `Empty` on timeout.

        What the worker sends ahead of its answer goes into `known`.
        """
        deadline = time.monotonic() + timeout
        while (left := deadline - time.monotonic()) > 0:
            if (line := self._answers.get(timeout=left)) is None:
                return None
            head, _, fields = line.partition(" ")
            with contextlib.suppress(ValueError):  # a crash can truncate a line
                if head == ticket:
                    return json.loads(fields)
                if head == ticket + AHEAD:
                    known.update(json.loads(fields))
        raise queue.Empty

    def _output(self) -> str:
        size = self._log.seek(0, os.SEEK_END)
        self._log.seek(max(size - _OUTPUT_LIMIT, 0))
        text = self._log.read().decode(errors="replace")
        self._log.truncate(0)
        self._log.seek(0)
        return text


def _read_answers(process: "subprocess.Popen[str]", answers: "queue.Queue[Any]") -> None:
    assert process.stdout is not None
    with process.stdout as lines:
        for line in lines:
            answers.put(line)


def _wait_for_exit(process: "subprocess.Popen[str]", answers: "queue.Queue[Any]") -> None:
    # Wait for the exit, not for EOF: a process that the backend forked can hold the pipe open.
    process.wait()
    answers.put(None)


def _exit_reason(process: "subprocess.Popen[str]") -> str:
    code = process.wait()
    if code >= 0:
        return f"exit code {code}"
    name = {known.value: known.name for known in signal.Signals}.get(-code, f"signal {-code}")
    return f"{name}, which often means that memory ran out" if name == "SIGKILL" else name
