"""Writes files atomically, so that a kill or a full disk leaves the old file whole."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

PACKAGE = Path(__file__).parent  # the folder that refcompiler's own source is in


def refuse_special(path: Path) -> None:
    """Reject a device, pipe or socket: replacing it would destroy it, and reading it may block."""
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise OSError(f"{path} is a device, a pipe or a socket; name a regular file")


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[Path]:
    """Yield a temporary file, which replaces `path` if the block raises no exception."""
    refuse_special(path)
    path = path.resolve()  # replace a symlink's target, not the link
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex}")
    try:
        partial.touch(mode)
        permissions = partial.stat().st_mode  # restored below, in case the writer replaces the file
        yield partial
        with partial.open("r+b") as written:
            os.fsync(written.fileno())
        partial.chmod(permissions)
        if path.is_file():
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def replace_file(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)
