"""Runs a built engine on the GPU."""

import contextvars
import itertools
import json
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from refcompiler import torch_compat
from refcompiler.conversion.library import Library
from refcompiler.conversion.translate import Bindings
from refcompiler.errors import OptionError, TensorRTError, warn
from refcompiler.runtime import streams
from refcompiler.runtime.runtime_cache import RuntimeCache
from refcompiler.torch_compat import empty_strided_cuda, make_contiguous_strides_for

# The objects that the CUDA graph being captured must keep alive. Unset if the user is capturing.
capture_resources: contextvars.ContextVar[list[Any]] = contextvars.ContextVar("capture_resources")

_ALIGNMENT = 256
_FEW_KERNELS = 2
_MAX_SPARE_CONTEXTS = 8

Shapes = tuple[torch.Size, ...]


class _Context:
    """An execution context, with the output shapes and scratch size for its current inputs."""

    def __init__(self, handle: Any, runtime_cache: RuntimeCache) -> None:
        self.handle = handle
        self._runtime_cache = runtime_cache  # kept alive, since it must outlive the handle
        self.shapes: Shapes | None = None
        self.profile = 0
        self.outputs: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]] = []
        self.scratch_size = 0
        self.addresses: dict[str, int] = {}
        self.profiler: Any = None  # kept alive too


class Engine:
    """A loaded TensorRT engine, called with contiguous tensors. Safe across threads and streams."""

    executor = "tensorrt"

    def __init__(
        self,
        library: Library,
        bindings: Bindings,
        plan: Any,
        device: torch.device,
        runtime_cache: RuntimeCache,
        specialises: bool = True,  # whether kernels are compiled for each new set of shapes
    ) -> None:
        self._library, self._device = library, device
        self._inputs, self._outputs = bindings.inputs, bindings.outputs
        self._names = [b.name for b in self._inputs] + [b.name for b in self._outputs]
        self._aliases = [
            (i, x.aliases) for i, x in enumerate(self._outputs) if x.aliases is not None
        ]
        self._is_dynamic, self._profiles = bindings.is_dynamic, bindings.profiles
        self._stream_lock = streams.StreamLock(device)
        with library.loading, torch.cuda.device(device):
            self._engine = library.checked(
                library.runtime.deserialize_cuda_engine(plan), "load the engine"
            )
            # Bytes of weights that may stay on the host; 0 unless it was built to stream them.
            self.streamable_size: int = self._engine.streamable_weights_size
            if self.streamable_size:
                self._engine.weight_streaming_budget_v2 = self.automatic_budget()
            self._config = library.checked(
                self._engine.create_runtime_config(), "configure the engine"
            )
            # Scratch memory comes from PyTorch's allocator on each call, sized for that call.
            # An engine that streams has its own, since that memory also holds weights.
            strategies = library.trt.ExecutionContextAllocationStrategy
            strategy = strategies.STATIC if self.streamable_size else strategies.USER_MANAGED
            self._config.set_execution_context_allocation_strategy(strategy)
            if library.is_rtx:
                runtime_cache.attach(self._config, library)
                if self._is_dynamic:
                    # The default, LAZY, swaps kernels later, when a CUDA graph may hold the old.
                    # EAGER compiles for each new shape, which a count would bring on most calls.
                    kinds = library.trt.DynamicShapesKernelSpecializationStrategy
                    kind = kinds.EAGER if specialises and not bindings.has_counts else kinds.NONE
                    self._config.dynamic_shapes_kernel_specialization_strategy = kind
            self.runtime_cache = runtime_cache
            self._latest: _Context | None = self._new_context()
        # TensorRT needs a plain run between a change of shapes and a capture. Each recent set of
        # shapes keeps a context, so a caller may warm up several and then capture them.
        self._spares = [self._latest]  # the least recently used comes first
        # A CUDA graph relies on its context's shapes, so a dynamic engine's context is reserved for
        # those shapes once it is captured. The spares serve all other shapes.
        self._captured: weakref.WeakValueDictionary[Shapes, _Context] = (
            weakref.WeakValueDictionary()
        )
        self._captured_by_callers: list[Any] = []
        self._nothing = torch.empty(_ALIGNMENT, dtype=torch.uint8, device=device)

    @property
    def is_small(self) -> bool:
        """Whether launching it directly takes less host time than a CUDA graph's copies would."""
        return not self._is_dynamic and self._engine.num_layers <= _FEW_KERNELS

    def serialize(self) -> Any:
        return self._library.checked(self._engine.serialize(), "write the engine out")

    def automatic_budget(self) -> int:
        return self._engine.get_weight_streaming_automatic_budget()

    @property
    def budget(self) -> int:
        """How many bytes of the streamable weights are kept on the GPU."""
        return min(self._engine.weight_streaming_budget_v2, self.streamable_size)

    @budget.setter
    def budget(self, size: int) -> None:
        if self._captured_by_callers:
            raise OptionError("the budget cannot change once a CUDA graph has captured the engine")
        with self._stream_lock.lock, self._library.loading, torch.cuda.device(self._device):
            self._stream_lock.wait_until_idle()
            self._latest, self._spares = None, []  # TensorRT refuses while any context exists
            self._engine.weight_streaming_budget_v2 = size
            self._library.checked(self.budget == size, f"keep {size:,} bytes of weights")

    def time_layers(
        self, inputs: Sequence[torch.Tensor], runs: int
    ) -> list[tuple[str, str, float]]:
        """Run it `runs` times. Returns each layer's name, metadata and milliseconds in each."""
        trt, times = self._library.trt, []

        class Profiler(trt.IProfiler):  # type: ignore[misc,name-defined]
            def report_layer_time(self, name: str, milliseconds: float) -> None:
                times.append((name, milliseconds))

        with self._stream_lock.lock, torch.cuda.device(self._device):
            # A profiler cannot be taken off a context, so this one is not among the spares.
            context = self._latest = self._new_context()
            try:
                self._set_shapes(context, tuple(x.shape for x in inputs))
                self(inputs)  # warm up
                self._stream_lock.wait_until_idle()
                context.profiler = context.handle.profiler = Profiler()
                for _ in range(runs):
                    self(inputs)
            finally:
                self._stream_lock.wait_until_idle()
                self._latest = None
            inspector = self._engine.create_engine_inspector()
            listing = json.loads(inspector.get_engine_information(trt.LayerInformationFormat.JSON))
        # An engine from an earlier release lists only names.
        metadata = {x["Name"]: x.get("Metadata", "") for x in listing["Layers"] if type(x) is dict}
        return [(name, metadata.get(name, ""), milliseconds) for name, milliseconds in times]

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        if torch_compat.current_device() != self._device.index:
            with torch.cuda.device(self._device):
                return self(inputs)
        inputs = [x.clone() if x.data_ptr() % _ALIGNMENT else x for x in inputs]
        capturing, stream_lock = torch_compat.is_capturing(), self._stream_lock
        with stream_lock.lock:
            context, shapes = self._latest, tuple([x.shape for x in inputs])
            if capturing or context is None or context.shapes != shapes:
                context = self._latest = self._context_for(shapes, capturing)
            outputs = list(itertools.starmap(empty_strided_cuda, context.outputs))
            for position, source in self._aliases:
                outputs.insert(position, inputs[source])
            self._bind(context, [*inputs, *outputs])
            if size := context.scratch_size:
                scratch = empty_strided_cuda((size,), (1,), torch.uint8)
                context.handle.set_device_memory(scratch.data_ptr(), size)
            stream = (
                streams.handle_of_current(self._device.index) if capturing else stream_lock.begin()
            )
            has_run = context.handle.execute_async_v3(stream)
            if not capturing:
                stream_lock.end()
        if not has_run:
            raise self._library.failure("run the engine")
        return outputs

    def _new_context(self) -> _Context:
        with self._library.loading:
            handle = self._engine.create_execution_context(self._config)
        self._library.checked(handle, "create an execution context")
        # It would follow the engine's verbosity, and detailed NVTX ranges slow each enqueue.
        handle.nvtx_verbosity = self._library.trt.ProfilingVerbosity.LAYER_NAMES_ONLY
        return _Context(handle, self.runtime_cache)

    def _context_for(self, shapes: Shapes, capturing: bool) -> _Context:
        context = self._captured.get(shapes) or self._spare_for(shapes, capturing)
        if capturing:
            stream = streams.handle_of_current(self._device.index)
            if self._library.is_rtx and not context.handle.is_stream_capturable(stream):
                raise TensorRTError(f"{self._library.name} cannot capture this engine")
            capture_resources.get(self._captured_by_callers).append(context)
            if self._is_dynamic and context in self._spares:
                self._spares.remove(context)
                self._captured[shapes] = context
        return context

    def _spare_for(self, shapes: Shapes, capturing: bool) -> _Context:
        spares = self._spares
        by_shapes = {spare.shapes: spare for spare in spares}
        context = by_shapes.get(shapes) or by_shapes.get(None)
        if context is None:
            may_grow = self._is_dynamic and not capturing and len(spares) < _MAX_SPARE_CONTEXTS
            if (may_grow and not self.streamable_size) or not spares:
                spares.insert(0, self._new_context())
            context = spares[0]
        if context.shapes != shapes:
            if capturing:
                warn(
                    "TensorRT needs a plain call with these shapes shortly before they are "
                    f"captured in a CUDA graph: {[tuple(shape) for shape in shapes]}"
                )
            self._set_shapes(context, shapes)
        spares.remove(context)
        spares.append(context)
        return context

    def _profile_for(self, shapes: Shapes) -> int:
        for index, profile in enumerate(self._profiles[:-1]):
            if all(
                least <= size <= most
                for shape, (low, _, high) in zip(shapes, profile, strict=True)
                for least, size, most in zip(low, shape, high, strict=True)
            ):
                return index
        return max(len(self._profiles) - 1, 0)

    def _set_shapes(self, context: _Context, shapes: Shapes) -> None:
        handle, checked = context.handle, self._library.checked
        context.shapes = None
        if (profile := self._profile_for(shapes)) != context.profile:
            stream = streams.handle_of_current(self._device.index)
            with self._library.loading:
                checked(handle.set_optimization_profile_async(profile, stream), "change profile")
            context.profile, context.addresses = profile, {}
        for binding, shape in zip(self._inputs, shapes, strict=True):
            checked(handle.set_input_shape(binding.name, shape), f"take the shape {tuple(shape)}")
        try:
            sizes = [tuple(handle.get_tensor_shape(b.name)) for b in self._outputs]
        except (RuntimeError, ValueError):
            raise self._library.failure("infer the output shapes") from None
        checked(all(size >= 0 for shape in sizes for size in shape), "infer the output shapes")
        context.outputs = [
            (shape, make_contiguous_strides_for(shape), binding.dtype)
            for shape, binding in zip(sizes, self._outputs, strict=True)
            if binding.aliases is None
        ]
        if not self.streamable_size:
            context.scratch_size = self._scratch_size(handle)
            if not context.scratch_size:
                handle.set_device_memory(self._nothing.data_ptr(), 0)
        context.shapes = shapes

    def _scratch_size(self, handle: Any) -> int:
        if not self._is_dynamic:
            return self._engine.device_memory_size_v2
        self._library.take_errors()
        size = handle.update_device_memory_size_for_shapes()
        if not size and self._library.errors():  # 0 is both a valid size and the sign of failure
            raise self._library.failure("size its scratch memory")
        return size

    def _bind(self, context: _Context, tensors: Sequence[torch.Tensor]) -> None:
        for name, tensor in zip(self._names, tensors, strict=True):
            # TensorRT wants an address even for an empty tensor.
            address = tensor.data_ptr() or self._nothing.data_ptr()
            if context.addresses.get(name) != address:
                bound = context.handle.set_tensor_address(name, address)
                self._library.checked(bound, "bind a tensor")
                context.addresses[name] = address
