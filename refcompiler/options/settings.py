"""Every option, its default, and how options bear on each other."""

import dataclasses
import difflib
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from refcompiler.errors import OptionError, warn
from refcompiler.options import parsers
from refcompiler.torch_compat import OpOverload


def _option(default: Any, parse: Callable[[Any], Any] = parsers.flag) -> Any:
    return dataclasses.field(default=default, metadata={"parse": parse})


@dataclasses.dataclass(frozen=True)
class Settings:
    """The options of one compilation. docs/options.md describes each."""

    # Export
    device: torch.device | None = _option(None, parsers.device)
    debug: bool = _option(False)
    freeze_weights: bool = _option(True)
    share_weights: bool | None = _option(None)
    max_variants: int = _option(8, parsers.integer(1))
    # Autocast
    enable_autocast: bool = _option(False)
    enabled_precisions: tuple[torch.dtype, ...] = _option(
        (), parsers.of_kind(lambda x: isinstance(x, torch.dtype), "torch dtypes")
    )
    autocast_low_precision_type: torch.dtype = _option(torch.float16, parsers.half_float)
    autocast_excluded_nodes: tuple[re.Pattern[str], ...] = _option((), parsers.patterns)
    autocast_excluded_ops: tuple[Any, ...] = _option((), parsers.operators_as_given)
    autocast_max_output_threshold: float = _option(512.0, parsers.positive)
    autocast_max_depth_of_reduction: int | None = _option(None, parsers.integer(0))
    autocast_rules: tuple[Callable[..., Any], ...] = _option(
        (), parsers.of_kind(callable, "callables")
    )
    autocast_tolerance: float | None = _option(None, parsers.positive)
    # Lowering
    enable_experimental_decompositions: bool = _option(False)
    # Partitioning
    min_block_size: int = _option(5, parsers.integer(0))
    torch_executed_ops: frozenset[OpOverload] = _option(frozenset(), parsers.operators)
    torch_executed_modules: frozenset[str] = _option(frozenset(), parsers.modules)
    use_fast_partitioner: bool = _option(True)
    require_full_compilation: bool = _option(False)
    placement: str = _option("default", parsers.one_of("default", "measured"))
    approximate_gelu: bool = _option(False)
    dryrun: bool = _option(False)
    # Conversion
    truncate_double: bool = _option(False)
    disable_tf32: bool = _option(False)
    use_fp32_acc: bool = _option(False)
    optimization_level: int | None = _option(None, parsers.integer(0, 5))
    max_aux_streams: int | None = _option(None, parsers.integer(0, 2**31 - 1))
    workspace_size: int = _option(0, parsers.integer(0, 2**63 - 1))
    version_compatible: bool = _option(False)
    hardware_compatible: bool = _option(False)
    enable_weight_streaming: bool = _option(False)
    pass_through_build_failures: bool = _option(False)
    # The engine cache
    cache_built_engines: bool = _option(False)
    reuse_cached_engines: bool = _option(False)
    engine_cache_dir: Path | None = _option(None, parsers.folder)
    engine_cache_size: int = _option(5 << 30, parsers.integer(0))
    # Runtime
    use_cuda_graphs: bool = _option(True)

    @property
    def keeps_output_dtypes(self) -> bool:
        """Scripts that ask for `enabled_precisions` expect the model's own output dtypes."""
        return not parsers.HALF_FLOATS.isdisjoint(self.enabled_precisions)

    @classmethod
    def parse(cls, name: str, value: Any) -> Any:
        """One option's value, validated."""
        try:
            return cls.__dataclass_fields__[name].metadata["parse"](value)
        except (ValueError, RuntimeError) as error:
            raise OptionError(f"bad value {value!r} for {name}: {error}") from None

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> "Settings":
        """Map keyword options onto settings. `None` selects an option's default."""
        values = {}
        for given, value in options.items():
            name = _RENAMED.get(given, given)
            if name not in cls.__dataclass_fields__:
                _check_other_option(name, value, known=cls.__dataclass_fields__)
            elif value is not None:
                values[name] = cls.parse(name, value)
        if values.get("placement") == "measured" and values.get("require_full_compilation"):
            raise OptionError(
                "placement='measured' tries ops in PyTorch, which require_full_compilation forbids"
            )
        if values.get("approximate_gelu") and values.get("placement") != "measured":
            warn("approximate_gelu has no effect without placement='measured'")
        if values.get("share_weights") and values.get("enable_weight_streaming"):
            raise OptionError("share_weights keeps weights on the GPU, so they cannot be streamed")
        unused = [name for name in ("engine_cache_dir", "engine_cache_size") if name in values]
        is_cached = values.get("cache_built_engines") or values.get("reuse_cached_engines")
        if not is_cached and any(values[name] != getattr(cls, name) for name in unused):
            warn(
                "neither cache_built_engines nor reuse_cached_engines is set, so these have no "
                f"effect: {', '.join(unused)}"
            )
        return cls(**_with_autocast_implied(values, calibration_loader(options) is not None))


# The options that affect the engine built from a given graph.
BUILD_OPTIONS = (
    *("truncate_double", "disable_tf32", "use_fp32_acc", "optimization_level", "max_aux_streams"),
    *("workspace_size", "version_compatible", "hardware_compatible", "enable_weight_streaming"),
)
LOADER = "autocast_calibration_dataloader"


def calibration_loader(options: Mapping[str, Any]) -> Iterable[Any] | None:
    """The validated calibration loader. It is kept out of `Settings`, which holds no tensors."""
    loader = options.get(LOADER)
    is_iterable = isinstance(loader, Iterable) or hasattr(loader, "__getitem__")
    if loader is not None and (not is_iterable or isinstance(loader, torch.Tensor | Mapping | str)):
        raise OptionError(
            f"{LOADER} must yield batches, as a DataLoader or a list does; "
            f"got a {type(loader).__name__}"
        )
    return loader


def _with_autocast_implied(values: dict[str, Any], has_loader: bool) -> dict[str, Any]:
    """Turn autocast on if other options imply it. If it is off, warn and drop its options."""
    precisions = set(values.get("enabled_precisions", ()))
    if others := precisions - parsers.HALF_FLOATS - {torch.float32}:
        warn(
            f"enabled_precisions: {sorted(map(str, others))} are not supported, and have no effect"
        )
    halves = precisions & parsers.HALF_FLOATS
    if halves == {torch.bfloat16}:
        values.setdefault("autocast_low_precision_type", torch.bfloat16)
    if not values.setdefault("enable_autocast", bool(halves) or "autocast_tolerance" in values):
        unused = [
            name
            for name in values
            if name.startswith("autocast_") and values[name] != getattr(Settings, name)
        ]
        if unused := unused + [LOADER] * has_loader + ["enabled_precisions"] * bool(halves):
            warn(f"enable_autocast is off, so these have no effect: {', '.join(unused)}")
        return {name: value for name, value in values.items() if name not in unused}
    return values


_RENAMED = {"truncate_long_and_double": "truncate_double"}

# The runtime is always Python and networks are always strongly typed.
_ALWAYS = ("use_python_runtime", "use_explicit_typing")

_TORCH_TENSORRT_ONLY = frozenset(
    """
    assume_dynamic_shape_support attn_bias_is_causal calibrator capability
    cpu_memory_budget cuda_graph_strategy custom_engine_cache decompose_attention
    disabled_constant_fold_exclusions dla_global_dram_size dla_local_dram_size dla_sram_size
    dynamic_shapes_kernel_specialization_strategy dynamically_allocate_resources
    enable_cross_compile_for_windows enable_resource_partitioning
    engine_capability fallback_data_dependent_ops
    immutable_weights l2_limit_for_tiling lazy_engine_init make_refittable num_avg_timing_iters
    offload_module_to_cpu refit refit_identical_engine_weights
    runtime_cache_path sparse_weights strip_engine_weights tiling_optimization_level
    timing_cache_path use_complex_decomposition use_distributed_mode_trace
    prefer_deferred_runtime_asserts_over_guards strict use_python
    """.split()  # noqa: SIM905
)


def _check_other_option(name: str, value: Any, known: Iterable[str]) -> None:
    """Accept, warn of or reject an option that is not a field of `Settings`."""
    if name == LOADER:
        return
    if name in _ALWAYS:
        if value not in (True, False, None):
            raise OptionError(f"bad value {value!r} for {name}: expected True or False")
    elif name in _TORCH_TENSORRT_ONLY:
        warn(f"refcompiler does not have Torch-TensorRT's option {name}; it has no effect")
    else:
        nearest = difflib.get_close_matches(str(name), [*known, *_ALWAYS, LOADER], n=1, cutoff=0)[0]
        raise OptionError(f"unknown option {name!r}; did you mean {nearest!r}?")
