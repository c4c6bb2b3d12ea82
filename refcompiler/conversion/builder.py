"""Builds a network into a serialised engine."""

import mmap
import tempfile
import threading
from typing import Any

import torch

from refcompiler.conversion.library import Library
from refcompiler.conversion.network import Network
from refcompiler.conversion.translate import Translation
from refcompiler.conversion.workarounds import hazards, inspection
from refcompiler.errors import TensorRTError, warn
from refcompiler.options.settings import Settings

# With more bytes of weights than this, the engine is written to a file, which saves one copy.
_MAX_IN_MEMORY = 1 << 28
TURING = (7, 5)  # the lowest compute capability that either library supports


def build(translation: Translation, stop: threading.Event | None = None) -> Any:
    """The engine's bytes. Setting `stop` makes the build fail at TensorRT's next step."""
    net, library = translation.net, translation.net.library
    if hazard := hazards.find(net.producers, library.workarounds):
        raise TensorRTError(f"{hazard[0]}: {hazard[1]} is not safe in {library.name}")
    library.take_errors()
    config = library.checked(net.builder.create_builder_config(), "create a configuration")
    _configure(config, library, net.settings)
    config.progress_monitor = _monitor(library, stop or threading.Event())
    for shapes in translation.bindings.profiles if translation.bindings.is_dynamic else ():
        profile = net.builder.create_optimization_profile()
        for binding, bounds in zip(translation.bindings.inputs, shapes, strict=True):
            profile.set_shape(binding.name, *bounds)
        library.checked(config.add_optimization_profile(profile) >= 0, "accept the shape ranges")
    size = sum(x.nbytes for weights in net.layer_weights.values() for x in weights)
    with library.building:
        if size > _MAX_IN_MEMORY and hasattr(net.builder, "build_serialized_network_to_stream"):
            plan = _build_to_file(net, config)
        else:
            plan = net.builder.build_serialized_network(net.definition, config)
            library.checked(plan, "build the network")
    if fault := inspection.faulty_fusion(plan, library.workarounds):
        raise TensorRTError(f"{library.name} fused a matmul in a way that {fault}")
    return plan


def _monitor(library: Library, stop: threading.Event) -> Any:
    class Monitor(library.trt.IProgressMonitor):  # type: ignore[misc,name-defined]
        def step_complete(self, phase: str, step: int) -> bool:
            return not stop.is_set()

        def phase_start(self, *_: Any) -> None:
            pass

        phase_finish = phase_start

    return Monitor()


def _build_to_file(net: Network, config: Any) -> mmap.mmap:
    problems: list[OSError] = []

    class Writer(net.trt.IStreamWriter):  # type: ignore[misc,name-defined]
        def write(self, data: bytes) -> int:
            try:
                file.write(data)
                file.flush()
            except OSError as error:
                problems.append(error)
            return -1 if problems else len(data)

    with tempfile.TemporaryFile() as file:
        built = net.builder.build_serialized_network_to_stream(net.definition, config, Writer())
        if problems:
            folder = tempfile.gettempdir()
            raise TensorRTError(f"cannot write the engine to {folder}: {problems[0]}")
        net.library.checked(built, "build the network")
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def warn_of_unavailable_options(library: Library, settings: Settings) -> None:
    if not library.is_rtx:
        return
    if settings.version_compatible:
        warn(f"version_compatible has no effect: {library.name} comes without a lean runtime")
    if settings.hardware_compatible:
        warn(
            f"hardware_compatible has no effect: {library.name} has no such mode, "
            "and compiles its kernels for the GPU that loads the engine"
        )


def _configure(config: Any, library: Library, settings: Settings) -> None:
    trt = library.trt
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # shows the layers' metadata
    if settings.enable_weight_streaming:
        config.set_flag(trt.BuilderFlag.WEIGHT_STREAMING)
    if settings.optimization_level is not None:
        config.builder_optimization_level = settings.optimization_level
    if settings.max_aux_streams is not None:
        config.max_aux_streams = settings.max_aux_streams
    if settings.workspace_size:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, settings.workspace_size)
    if settings.disable_tf32:
        config.clear_flag(trt.BuilderFlag.TF32)
    if library.is_rtx:
        # REQUIRE_USER_ALLOCATION stays off: with it, version 1.6 crashes on dynamic shapes.
        if _is_turing(settings.device):  # the default target is Ampere and later
            config.num_compute_capabilities = 1
            accepted = config.set_compute_capability(trt.ComputeCapability.SM75, 0)
            library.checked(accepted, "target a Turing GPU")
    else:
        if settings.version_compatible:
            config.set_flag(trt.BuilderFlag.VERSION_COMPATIBLE)
        if settings.hardware_compatible:
            config.hardware_compatibility_level = trt.HardwareCompatibilityLevel.AMPERE_PLUS


def _is_turing(device: torch.device | None) -> bool:
    on_gpu = device is not None and device.type == "cuda"
    return on_gpu and torch.cuda.get_device_capability(device) == TURING
