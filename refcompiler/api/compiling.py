"""`compile` and `trace`."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.export import ExportedProgram

from refcompiler import pipeline
from refcompiler.errors import OptionError, boundary
from refcompiler.export import tracing
from refcompiler.options.settings import Settings, calibration_loader
from refcompiler.torch_compile import backend
from refcompiler.tuning import variant_search
from refcompiler.tuning.variants import compile_all

_EXPORT_IRS = ("default", "dynamo")


@boundary("compiling")
def compile(
    module: Any,
    ir: str = "default",
    inputs: Any = None,
    *,
    arg_inputs: Any = None,
    kwarg_inputs: Mapping[str, Any] | None = None,
    **options: Any,
) -> nn.Module:
    """Compile a model to TensorRT. The model itself is left unchanged.

    Args:
        module: an `nn.Module`, a `GraphModule` or an `ExportedProgram`.
        ir: "default" or "dynamo" exports the model and builds now. "torch_compile" builds on the
            first call, and allows graph breaks.
        inputs: example positional arguments: tensors, `Input`s and plain values, nested at will.
        arg_inputs: another name for `inputs`.
        kwarg_inputs: example keyword arguments.
        **options: see docs/options.md.
    """
    if ir not in (*_EXPORT_IRS, "torch_compile"):
        raise OptionError(f"ir must be 'default', 'dynamo' or 'torch_compile', not {ir!r}")
    settings = Settings.from_options(options)
    examples = tracing.gather_examples(inputs, arg_inputs, kwarg_inputs)
    loader = calibration_loader(options)
    if ir in _EXPORT_IRS:
        found = variant_search.capture(module, examples, settings.device, settings.max_variants)
        return compile_all(found, settings, loader)
    if isinstance(module, ExportedProgram):
        module = module.module(check_guards=False)
    if not callable(module):
        raise OptionError(f"expected a module or a function, not {type(module).__name__}")
    return backend.compile_lazily(module, settings, loader)


@boundary("exporting")
def trace(
    module: nn.Module,
    inputs: Any = None,
    *,
    arg_inputs: Any = None,
    kwarg_inputs: Mapping[str, Any] | None = None,
    **options: Any,
) -> ExportedProgram:
    """Export a model. Only dimensions that an `Input` gives a range become dynamic.

    It takes every option of `compile`, so that one dict can serve both, and acts on `device`,
    `debug` and `enable_experimental_decompositions`.
    """
    settings = Settings.from_options(options)
    examples = tracing.gather_examples(inputs, arg_inputs, kwarg_inputs)
    program = variant_search.export_one(module, examples or ((), {}), settings.device)
    if settings.enable_experimental_decompositions:
        program = program.run_decompositions()
    pipeline.debug(settings, "exported program", program)
    return program
