"""Runs a command so that neither it nor any process that it starts outlives the caller.

A worker cannot do this for itself: when it is stuck in C code, none of its Python threads runs.
This file is run as a script, on POSIX systems, and imports only the standard library.
"""

import contextlib
import ctypes
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

_POLL_SECONDS = 0.25
_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_SET_CHILD_SUBREAPER = 1, 4, 36


def supervised(command: Sequence[str]) -> list[str]:
    """`command`, run under a supervisor. To end it, terminate the supervisor."""
    return [*command] if sys.platform == "win32" else [sys.executable, "-S", __file__, *command]


def _supervise(command: Sequence[str]) -> int:
    """Returns the command's exit code, or minus the signal that ended it."""
    caller = os.getppid()
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # adopt orphans, even those in a session of their own
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, `wait` gives no status
    if (child := os.fork()) == 0:
        os.setpgid(0, 0)  # so that a signal to its group spares the supervisor
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        os.execv(command[0], [*command])

    def on_signal(number: int, _: object) -> None:
        if number != signal.SIGALRM or os.getppid() != caller:
            with contextlib.suppress(OSError):
                os.kill(child, signal.SIGKILL)

    for number in (signal.SIGALRM, signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, on_signal)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.setitimer(signal.ITIMER_REAL, _POLL_SECONDS, _POLL_SECONDS)
    while (ended := os.wait())[0] != child:
        pass
    signal.setitimer(signal.ITIMER_REAL, 0)
    with contextlib.suppress(OSError):
        os.killpg(child, signal.SIGKILL)
    # Each process that dies leaves its own children to us, so go on until there are none.
    while sum(map(_kill_and_wait, _children())):
        pass
    return os.waitstatus_to_exitcode(ended[1])


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _children() -> list[int]:
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):  # it may have just ended
            # The line reads "pid (name) state parent ...", and the name may hold anything.
            if int((folder / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(folder.name))
    return found


def _kill_and_wait(pid: int) -> bool:
    try:
        os.kill(pid, signal.SIGKILL)
    except PermissionError:  # it runs as another user
        return False
    os.waitpid(pid, 0)
    return True


def _exit_as(code: int) -> None:
    """End as the command did, so that the caller sees its exit code or its signal."""
    if code < 0:
        _prctl(_PR_SET_DUMPABLE, 0)  # our core dump would replace the command's
        with contextlib.suppress(OSError, ValueError):  # SIGKILL has no handler to reset
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    sys.exit(code)


if __name__ == "__main__":
    _exit_as(_supervise(sys.argv[1:]))
