"""Runs a built engine on the GPU."""

import contextvars
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from refcompiler.conversion.translate import Translation
from refcompiler.runtime import streams

# What the CUDA graph being captured must keep alive; unset in a capture that is not ours.
capture_resources: contextvars.ContextVar[list[Any]] = contextvars.ContextVar("capture_resources")

_ALIGNMENT = 256

Shapes = tuple[torch.Size, ...]


class _Context:
    """An execution context, and what follows from the input shapes last set on it."""

    def __init__(self, handle: Any) -> None:
        self.handle = handle
        self.shapes: Shapes | None = None
        self.output_shapes: list[tuple[int, ...]] = []
        self.scratch_size = 0


class Engine:
    executor = "tensorrt"

    def __init__(self, translation: Translation, plan: Any, device: torch.device) -> None:
        self._library = library = translation.net.library
        self._inputs, self._outputs = translation.inputs, translation.outputs
        self._names = [b.name for b in self._inputs] + [b.name for b in self._outputs]
        self._is_dynamic, self._device = translation.is_dynamic, device
        self._turns = streams.Turns()
        self._engine = library.checked(
            library.runtime.deserialize_cuda_engine(plan), "load the engine"
        )
        self._config = library.checked(self._engine.create_runtime_config(), "configure the engine")
        # Scratch memory comes from PyTorch's allocator on each call, sized for that call.
        strategy = library.trt.ExecutionContextAllocationStrategy.USER_MANAGED
        self._config.set_execution_context_allocation_strategy(strategy)
        if library.is_rtx:
            # Later contexts reuse the kernels that the first one compiles.
            self._kernels = library.checked(self._config.create_runtime_cache(), "create a cache")
            library.checked(self._config.set_runtime_cache(self._kernels), "use a kernel cache")
        self._spare: _Context | None = self._new_context()
        # A CUDA graph relies on its context's shapes, so a captured context keeps them for good.
        self._captured: weakref.WeakValueDictionary[Shapes, _Context] = (
            weakref.WeakValueDictionary()
        )
        self._captured_by_callers: list[Any] = []
        self._nothing = torch.empty(_ALIGNMENT, dtype=torch.uint8, device=device)

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        inputs = [x.clone() if x.data_ptr() % _ALIGNMENT else x for x in inputs]
        with self._turns.lock, torch.cuda.device(self._device):
            stream = torch.cuda.current_stream()
            capturing = torch.cuda.is_current_stream_capturing()
            context = self._context_for(tuple(x.shape for x in inputs), capturing)
            outputs = [
                torch.empty(shape, dtype=binding.dtype, device=self._device)
                for shape, binding in zip(context.output_shapes, self._outputs, strict=True)
            ]
            scratch = torch.empty(context.scratch_size, dtype=torch.uint8, device=self._device)
            self._bind(context.handle, [*inputs, *outputs], scratch)
            if capturing:
                self._enqueue(context, stream)
                return outputs
            self._turns.begin(stream)
            if stream.cuda_stream:
                self._enqueue(context, stream)
            else:  # on the default stream, TensorRT would synchronise
                with streams.side_stream(self._device, "enqueue") as side:
                    self._enqueue(context, side)
            self._turns.end(stream)
        return outputs

    def _new_context(self) -> _Context:
        handle = self._engine.create_execution_context(self._config)
        return _Context(self._library.checked(handle, "create an execution context"))

    def _context_for(self, shapes: Shapes, capturing: bool) -> _Context:
        context = self._captured.get(shapes)
        if context is None:
            context = self._spare = self._spare or self._new_context()
            if context.shapes != shapes:
                self._set_shapes(context, shapes)
        if capturing:
            capture_resources.get(self._captured_by_callers).append(context)
            if self._is_dynamic and context is self._spare:
                self._captured[shapes], self._spare = context, None
        return context

    def _set_shapes(self, context: _Context, shapes: Shapes) -> None:
        handle, checked = context.handle, self._library.checked
        context.shapes = None
        for binding, shape in zip(self._inputs, shapes, strict=True):
            checked(handle.set_input_shape(binding.name, shape), f"take the shape {tuple(shape)}")
        try:
            context.output_shapes = [tuple(handle.get_tensor_shape(b.name)) for b in self._outputs]
        except (RuntimeError, ValueError):
            raise self._library.failure("infer the output shapes") from None
        known = all(size >= 0 for shape in context.output_shapes for size in shape)
        checked(known, "infer the output shapes")
        context.scratch_size = (
            handle.update_device_memory_size_for_shapes()
            if self._is_dynamic
            else self._engine.device_memory_size_v2
        )
        context.shapes = shapes

    def _bind(self, handle: Any, tensors: Sequence[torch.Tensor], scratch: torch.Tensor) -> None:
        # TensorRT wants an address even for an empty tensor.
        nothing = self._nothing.data_ptr()
        handle.set_device_memory(scratch.data_ptr() or nothing, scratch.numel())
        for name, tensor in zip(self._names, tensors, strict=True):
            bound = handle.set_tensor_address(name, tensor.data_ptr() or nothing)
            self._library.checked(bound, "bind a tensor")

    def _enqueue(self, context: _Context, stream: torch.cuda.Stream) -> None:
        self._library.checked(context.handle.execute_async_v3(stream.cuda_stream), "run the engine")
