"""Shares GPU resources between the threads and streams that call one module."""

import contextlib
import functools
import threading
from collections.abc import Iterator

import torch

from refcompiler import torch_compat

_LEGACY_STREAM = 1  # CUDA's other name for the default stream


class StreamLock:
    """Lets one caller at a time use a resource, on the host and on the GPU.

    Hold `lock`, then bracket the GPU work with `begin` and `end`.
    """

    def __init__(self, device: torch.device) -> None:
        self.lock = threading.RLock()
        self._index, self._finished = device.index, torch.cuda.Event()
        self._stream = torch.cuda.default_stream(device)
        self._handle: int | None = None

    def begin(self) -> int:
        """Make the current stream wait for the previous user's GPU work, and return its handle."""
        handle = handle_of_current(self._index)
        if handle != self._handle:  # cached: making a `Stream` costs as much as a kernel launch
            self._stream, self._handle = torch.cuda.current_stream(self._index), handle
            self._stream.wait_event(self._finished)
        return handle

    def end(self) -> None:
        self._finished.record(self._stream)

    def wait_until_idle(self) -> None:
        self._finished.synchronize()


class WriteLock:
    """A context manager that orders whole calls: between threads, and on a GPU between streams."""

    def __init__(self, device: torch.device) -> None:
        self._lock = threading.RLock()
        self._streams = StreamLock(device) if device.type == "cuda" else None

    def __enter__(self) -> None:
        self._lock.acquire()
        if self._streams and not torch_compat.is_capturing():
            self._streams.begin()

    def __exit__(self, *_: object) -> None:
        try:
            if self._streams and not torch_compat.is_capturing():
                self._streams.end()
        finally:
            self._lock.release()


shared_write_lock = functools.cache(WriteLock)  # one for each device


def handle_of_current(index: int) -> int:
    """The current stream's raw handle. Never 0, since TensorRT may synchronise on stream 0."""
    return torch_compat.current_raw_stream(index) or _LEGACY_STREAM


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    # PyTorch hands out 32 streams of each priority in turn. Callers rarely take the high-priority
    # ones, so theirs will not be the very stream that we capture on.
    return torch.cuda.Stream(device, priority=-1)


@contextlib.contextmanager
def on_side_stream(device: torch.device) -> Iterator[None]:
    """Run the block on a side stream, after the current stream's work and before its later work."""
    current, side = torch.cuda.current_stream(device), _side_stream(device)
    side.wait_stream(current)
    try:
        with torch.cuda.stream(side):
            yield
    finally:
        current.wait_stream(side)
