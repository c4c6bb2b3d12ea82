"""Writes files atomically, so that a kill or a full disk leaves the old file whole."""

import contextlib
import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path

if sys.platform != "win32":
    import fcntl

PACKAGE = Path(__file__).parent  # the folder that refcompiler's own source is in
SCRATCH_PREFIX = ".refcompiler-"  # starts the names of what a write in progress keeps on disk


def refuse_special(path: Path) -> None:
    """Reject a device, pipe or socket: replacing it would destroy it, and reading it may block."""
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise OSError(f"{path} is a device, a pipe or a socket; name a regular file")


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[Path]:
    """Yield a temporary file, which replaces `path` if the block raises no exception."""
    refuse_special(path)
    path = Path(os.path.realpath(path))  # replace a symlink's target, not the link
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(path.parent)
    with _scratch_folder(path.parent) as scratch:
        partial = scratch / "partial"
        partial.touch(mode)
        permissions = partial.stat().st_mode  # restored below, in case the writer replaces the file
        yield partial
        with partial.open("r+b") as written:
            os.fsync(written.fileno())
        partial.chmod(permissions)
        if path.is_file():
            shutil.copymode(path, partial)
        partial.replace(path)


def replace_file(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


@contextlib.contextmanager
def _scratch_folder(parent: Path) -> Iterator[Path]:
    """A new folder, since safetensors makes temporary files of its own beside the one it writes.

    A locked file beside it says that it is in use. The OS releases the lock if the process dies.
    """
    while True:
        lock = parent / f"{SCRATCH_PREFIX}{uuid.uuid4().hex}.lock"
        try:
            with lock.open("xb") as held:
                # Where the file system has no locks, `_remove_abandoned` cannot take one either.
                if sys.platform != "win32":
                    with contextlib.suppress(OSError):
                        fcntl.flock(held, fcntl.LOCK_EX)
                if lock.exists():  # or else another writer removed it before it was locked
                    lock.with_suffix("").mkdir()
                    yield lock.with_suffix("")
                    return
        finally:
            _remove_scratch(lock)


def _remove_abandoned(parent: Path) -> None:
    """Remove what killed writers left in a folder, whichever files they were writing."""
    for lock in parent.glob(f"{SCRATCH_PREFIX}{'[0-9a-f]' * 32}.lock"):
        with contextlib.suppress(OSError):  # its writer is alive, has finished, or is another user
            if sys.platform == "win32":
                lock.unlink()  # Windows refuses while the writer has it open
                _remove_scratch(lock)
            else:
                with lock.open("r+b") as held:
                    fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    _remove_scratch(lock)


def _remove_scratch(lock: Path) -> None:
    """The lock file goes last, so that a kill in between leaves it for the next writer to find."""
    shutil.rmtree(lock.with_suffix(""), ignore_errors=True)
    with contextlib.suppress(OSError):
        lock.unlink()
