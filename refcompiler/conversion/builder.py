"""Builds a network into a serialised engine."""

from typing import Any

from refcompiler.conversion import inspection
from refcompiler.conversion.library import Library
from refcompiler.conversion.translate import Translation
from refcompiler.errors import TensorRTError, warn
from refcompiler.settings import Settings


def build(translation: Translation) -> Any:
    """The engine's bytes. Call it under `Library.exclusive`."""
    library, settings = translation.net.library, translation.net.settings
    config = library.checked(library.builder.create_builder_config(), "create a configuration")
    _configure(config, library, settings)
    if translation.is_dynamic:
        profile = library.builder.create_optimization_profile()
        for binding in translation.inputs:
            profile.set_shape(binding.name, *binding.profile)
        library.checked(config.add_optimization_profile(profile) >= 0, "accept the shape ranges")
    plan = library.builder.build_serialized_network(translation.net.definition, config)
    library.checked(plan, "build the network")
    if library.is_rtx and (fault := inspection.faulty_fusion(plan)):
        raise TensorRTError(f"{library.name} fused a product in a way that {fault}")
    return plan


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
    if settings.optimization_level is not None:
        config.builder_optimization_level = settings.optimization_level
    if settings.max_aux_streams is not None:
        config.max_aux_streams = settings.max_aux_streams
    if settings.workspace_size:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, settings.workspace_size)
    if settings.disable_tf32:
        config.clear_flag(trt.BuilderFlag.TF32)
    if settings.version_compatible and not library.is_rtx:
        config.set_flag(trt.BuilderFlag.VERSION_COMPATIBLE)
        library.runtime.engine_host_code_allowed = True  # such an engine carries its own runtime
    if settings.hardware_compatible and not library.is_rtx:
        config.hardware_compatibility_level = trt.HardwareCompatibilityLevel.AMPERE_PLUS
