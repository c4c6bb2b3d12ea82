"""Shares GPU resources between the threads and streams that call one module."""

import contextlib
import functools
import threading
from collections.abc import Iterator

import torch


class Turns:
    """Lets one caller at a time use a resource, on the host and on the GPU.

    Hold `lock`, then bracket the GPU work with `begin` and `end`.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._finished = torch.cuda.Event()
        self._stream: torch.cuda.Stream | None = None

    def begin(self, stream: torch.cuda.Stream) -> None:
        if self._stream is not None and stream != self._stream:
            stream.wait_event(self._finished)

    def end(self, stream: torch.cuda.Stream) -> None:
        self._finished.record(stream)
        self._stream = stream

    def wait_until_idle(self) -> None:
        self._finished.synchronize()


@functools.cache
def _side_stream(device: torch.device, purpose: str) -> torch.cuda.Stream:
    # PyTorch hands out 32 streams of each priority in turn. Callers rarely take the high-priority
    # ones, so theirs will not be the very stream that we capture on.
    return torch.cuda.Stream(device, priority=-1)


@contextlib.contextmanager
def side_stream(device: torch.device, purpose: str) -> Iterator[torch.cuda.Stream]:
    """A stream whose work is ordered after, and then before, that of the current stream."""
    current, side = torch.cuda.current_stream(device), _side_stream(device, purpose)
    side.wait_stream(current)
    try:
        yield side
    finally:
        current.wait_stream(side)
