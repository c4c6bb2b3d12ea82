"""Replays a function's GPU work as one CUDA graph per input shape."""

import collections
import contextlib
import gc
import threading
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any

import torch
from packaging.version import Version

from refcompiler import torch_compat
from refcompiler.errors import first_line, warn
from refcompiler.runtime import streams
from refcompiler.runtime.engine import capture_resources

MAX_GRAPHS = 8
_MAX_SHAPES_SEEN = 256
# A graph is displaced only once it has sat unused for this many calls. Otherwise traffic that
# cycles through more shapes than the cache holds would pay for a capture on every call.
_IDLE_CALLS = 16 * MAX_GRAPHS

# From torch 2.12, destroying a CUDA graph drops the cuBLAS workspaces of its capture stream.
_GRAPHS_DROP_WORKSPACES = Version(torch.__version__).release >= (2, 12)

_capturing = threading.Lock()
# What says where a tensor's elements are. `data_ptr` would clear the weight guard's marks.
_WHERE = (torch_compat.storage_address, torch.Tensor.storage_offset, torch.Tensor.stride)


class _Capture:
    """One CUDA graph, with the buffers that it reads and writes."""

    def __init__(self, cache: "CudaGraphCache", args: Sequence[Any]) -> None:
        self.last_used = 0
        self.graph = torch.cuda.CUDAGraph()
        self._resources: list[Any] = []
        self._inputs = {
            index: torch.empty_like(x).copy_(x)
            for index, x in enumerate(args)
            if isinstance(x, torch.Tensor) and index not in cache.resident
        }
        static = [self._inputs.get(index, x) for index, x in enumerate(args)]
        with _capturing, streams.on_side_stream(cache.device), torch.inference_mode():
            cache.function(*static)  # warm up: CUDA libraries initialise on a stream's first use
            workspace = _own_cublas_workspace() if cache.has_torch_ops else contextlib.nullcontext()
            with _no_garbage_collection(), workspace:
                outputs = self._record(cache.function, static)
        # A result that was written in place is the caller's tensor, which we must not keep alive.
        places = {_place(args[index]): index for index in cache.resident}
        self._aliases = {
            position: places[_place(x)]
            for position, x in enumerate(outputs)
            if isinstance(x, torch.Tensor) and x.numel() and _place(x) in places
        }
        self._outputs = [None if i in self._aliases else x for i, x in enumerate(outputs)]
        self._cloned = [
            position
            for position, x in enumerate(self._outputs)
            if isinstance(x, torch.Tensor) and position not in cache.borrowed
        ]

    def _record(
        self, function: Callable[..., Sequence[Any]], static: Sequence[Any]
    ) -> Sequence[Any]:
        token = capture_resources.set(self._resources)
        try:
            self.graph.capture_begin(capture_error_mode="thread_local")
            try:
                outputs = function(*static)
            except BaseException:
                with contextlib.suppress(RuntimeError):
                    self.graph.capture_end()
                raise
            self.graph.capture_end()
            return outputs
        except BaseException:
            # After a failed capture, PyTorch's RNG raises until one succeeds.
            with contextlib.suppress(RuntimeError):
                _capture_and_discard()
            raise
        finally:
            capture_resources.reset(token)

    def replay(self, args: Sequence[Any]) -> list[Any]:
        for index, buffer in self._inputs.items():
            buffer.copy_(args[index])
        self.graph.replay()
        results: list[Any] = list(self._outputs)
        for position in self._cloned:
            results[position] = results[position].clone()
        for position, index in self._aliases.items():
            results[position] = args[index]
        return results


def _place(x: torch.Tensor) -> Hashable:
    return x.shape, x.dtype, *(read(x) for read in _WHERE)


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """A collection could free an engine, which CUDA does not allow during a capture."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def _capture_and_discard() -> None:
    """Capture a trivial graph on the current stream, and destroy it."""
    graph, target = torch.cuda.CUDAGraph(), torch.empty(1, device="cuda")
    graph.capture_begin(capture_error_mode="thread_local")
    target.fill_(1)
    graph.capture_end()


@contextlib.contextmanager
def _own_cublas_workspace() -> Iterator[None]:
    """Make a graph that is captured in this block hold its cuBLAS workspace in its own memory pool.

    PyTorch keeps one workspace for each stream, so our graphs would all share one. They would race
    when replayed on different streams, and use freed memory once PyTorch dropped it
    (https://github.com/pytorch/pytorch/issues/193402). Dropping it before the capture makes the
    graph allocate a new one, and dropping it afterwards keeps that one from later graphs.
    """
    # Clearing every stream's workspace is the last resort, since the user's graphs may need theirs.
    drop = _capture_and_discard if _GRAPHS_DROP_WORKSPACES else torch_compat.clear_cublas_workspaces
    drop()
    try:
        yield
    finally:
        drop()


def shape_key(args: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(
        [
            (x.shape, x.dtype, x.device) if isinstance(x, torch.Tensor) else _value_key(x)
            for x in args
        ]
    )


def _value_key(x: Any) -> tuple[type, Any]:
    return type(x), x.hex() if isinstance(x, float) else x  # -0.0 equals 0.0, and NaN nothing


class CudaGraphCache:
    """Runs a function through one CUDA graph per input shape. It must be safe to repeat a call.

    The first call with a shape runs directly, the second captures it, and later calls replay it.
    The arguments at the `resident` positions are not copied, so their addresses choose the graph
    too. The results at the `borrowed` positions are valid only until the next call.
    """

    is_enabled = True  # for the whole process; see `set_cudagraphs_mode`

    def __init__(
        self,
        function: Callable[..., Sequence[Any]],
        device: torch.device,
        resident: Collection[int] = (),
        borrowed: Collection[int] = (),
        has_torch_ops: bool = False,
    ) -> None:
        self.function, self.device, self.has_torch_ops = function, device, has_torch_ops
        self.resident, self.borrowed = frozenset(resident), frozenset(borrowed)
        self.captures: dict[Hashable, _Capture] = {}
        self._stream_lock = streams.StreamLock(device)
        self._seen: collections.OrderedDict[Hashable, None] = collections.OrderedDict()
        self._calls = 0
        self.failed = False

    def __call__(self, *args: Any) -> Sequence[Any]:
        return self.call(args, shape_key(args))

    def call(self, args: Sequence[Any], key: Hashable) -> Sequence[Any]:
        if self.failed or not self.is_enabled or torch_compat.is_capturing():
            return self.function(*args)
        if self.resident:
            held = [args[index] for index in self.resident]
            key = key, *[(*map(read, held),) for read in _WHERE]
        stream_lock = self._stream_lock
        with stream_lock.lock:
            self._calls += 1
            stream_lock.begin()
            try:
                capture = self.captures.get(key) or self._capture(key, args)
                if capture is None:
                    return self.function(*args)
                capture.last_used = self._calls
                return capture.replay(args)
            finally:
                stream_lock.end()

    def _capture(self, key: Hashable, args: Sequence[Any]) -> _Capture | None:
        if key not in self._seen:
            self._seen[key] = None
            if len(self._seen) > _MAX_SHAPES_SEEN:
                self._seen.popitem(last=False)
            return None
        if len(self.captures) >= MAX_GRAPHS:
            idlest = min(self.captures, key=lambda known: self.captures[known].last_used)
            if self._calls - self.captures[idlest].last_used < _IDLE_CALLS:
                return None
            self._stream_lock.wait_until_idle()
            del self.captures[idlest]
        try:
            # The buffers must stay writable after an `inference_mode` block ends.
            with torch.inference_mode(False), torch.no_grad(), torch.cuda.device(self.device):
                self.captures[key] = _Capture(self, args)
        except torch.OutOfMemoryError:
            del self._seen[key]  # run directly, which needs less memory, and try again later
        except Exception as error:
            self.failed = True
            warn(f"CUDA graph capture failed, so this module runs without it: {first_line(error)}")
        return self.captures.get(key)

    def __del__(self) -> None:
        # Wait for running replays before the buffers are freed. PyTorch's allocator tracks only the
        # stream that allocated them, and could reuse them too early.
        if self.captures:
            with contextlib.suppress(Exception):
                self._stream_lock.wait_until_idle()
