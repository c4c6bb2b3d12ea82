"""The worker process, against backends that fork, hang, die or say too much."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from refcompiler.testing.adapters import Adapter, Compiled
from refcompiler.testing.cases import Cases, Random
from refcompiler.testing.outcomes import Outcome
from refcompiler.testing.runner.isolation import Worker
from refcompiler.testing.runner.supervisor import supervised

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")

# Input sizes, none of which the benchmarks use for their warm-up.
RIGHT, WRONG, FAILING_CHILD, RETURNING_CHILD, STRAY_WRITE, LONG_MESSAGE, SIGNAL = range(11, 18)


def __getattr__(name):
    """The worker's cases. They are no attribute of the module, or the plugin would collect them."""
    if name != "workloads":
        raise AttributeError(name)
    cases = Cases("t")
    for size in range(RIGHT, SIGNAL + 1):
        cases.add(str(size), torch.sin, Random(size))
    return cases


class Unruly(Adapter):
    """The size of its input chooses what it does. A case that has a child is computed wrongly."""

    def compile(self, request):
        if (size := len(request.args[0])) in (FAILING_CHILD, RETURNING_CHILD):
            if child := os.fork():
                os.waitpid(child, 0)
                return Compiled(torch.cos)
            if size == FAILING_CHILD:
                raise RuntimeError("the helper failed")
        if size == STRAY_WRITE:
            os.write(sys.modules["__main__"].answers.fileno(), b'null\n{"outcome": "passed"}\n\xff')
        if size == LONG_MESSAGE:
            raise RuntimeError(f"first {'x' * 1_000_000} last")
        if size == SIGNAL:
            signal.raise_signal(signal.SIGRTMIN + 1)
        return Compiled(torch.cos if size in (WRONG, STRAY_WRITE) else request.module)


@pytest.fixture(scope="module")
def worker():
    with contextlib.closing(Worker(f"{__name__}:Unruly", "cpu", threads=1)) as worker:
        yield worker


def run_case(worker, size):
    return worker.run({"module": __name__, "holder": "workloads", "name": f"t/{size}"}, 120)


def run_benchmark(worker, size):
    what = {"module": __name__, "name": f"t/{size}", "frontend": "", "twice": False}
    return worker.run({"step": "prepare", "with": what}, 120)


@pytest.mark.parametrize("run", [run_case, run_benchmark])
@pytest.mark.parametrize("size", [FAILING_CHILD, RETURNING_CHILD, STRAY_WRITE])
def test_only_the_worker_answers(worker, run, size):
    outcomes = [run(worker, each)[0].outcome for each in (size, RIGHT, WRONG)]
    assert outcomes == [Outcome.WRONG, Outcome.PASSED, Outcome.WRONG]


def test_a_forked_childs_error_is_in_the_output(worker):
    assert "RuntimeError: the helper failed" in run_case(worker, FAILING_CHILD)[1]


@pytest.mark.parametrize("run", [run_case, run_benchmark])
def test_a_long_message_keeps_its_ends(worker, run):
    message = run(worker, LONG_MESSAGE)[0].message
    assert len(message) <= 8_000 and "characters left out" in message
    assert message.startswith("RuntimeError: first") and message.endswith("x last\n")


def test_a_signal_with_no_name_is_a_crash(worker):
    result, _ = run_case(worker, SIGNAL)
    assert result.outcome is Outcome.CRASHED
    assert result.message == f"the process ended with signal {signal.SIGRTMIN + 1}"


# Starts a child, a child in a session of its own and an orphan, and then never releases the GIL.
STUCK = """
import os, re, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
for kind in ("child", "session", "orphan"):
    if os.fork() == 0:
        if kind != "child":
            os.setsid()
        if kind == "orphan" and os.fork():
            os._exit(0)
        os.write(1, b"%d\\n" % os.getpid())
        time.sleep(600)
os.write(1, b"%d\\n" % os.getpid())
re.match("(a+)+$", "a" * 60 + "b")
"""


def survivors(pids):
    """Those that do not end by themselves. They are killed, so that a failure leaves none."""
    deadline = time.monotonic() + 30
    while (left := list(filter(is_running, pids))) and time.monotonic() < deadline:
        time.sleep(0.05)
    for pid in left:
        os.kill(pid, signal.SIGKILL)
    return left


def is_running(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


@pytest.mark.parametrize("victim", ["caller", "supervisor", "command"])
def test_no_process_is_left(victim):
    command = supervised([sys.executable, "-c", STUCK])
    if victim == "caller":
        command = [sys.executable, "-c", f"import subprocess; subprocess.run({command})"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as run:
        pids = [int(run.stdout.readline()) for _ in range(4)]
        if victim == "command":
            os.kill(next(pid for pid in pids if is_stuck_one(pid)), signal.SIGKILL)
        else:
            run.send_signal(signal.SIGKILL if victim == "caller" else signal.SIGTERM)
        assert survivors(pids) == []


def is_stuck_one(pid):
    return os.getpgid(pid) == pid != os.getsid(pid)


@pytest.mark.parametrize("code", [0, 3, -9, -11, -14, -15])
def test_the_supervisor_ends_as_its_command_did(code):
    script = f"kill {code} $$" if code < 0 else f"exit {code}"
    command = supervised(["/bin/sh", "-c", f"ulimit -c 0; {script}"])
    assert subprocess.run(command).returncode == code
