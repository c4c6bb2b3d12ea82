"""Compiles a model to one plain engine, which TensorRT runs without refcompiler or PyTorch."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.fx import Graph

from refcompiler import pipeline
from refcompiler.calibration import batches
from refcompiler.conversion import builder, library
from refcompiler.conversion.translate import translate
from refcompiler.conversion.workarounds import kernels
from refcompiler.errors import InputError, OptionError, UnsupportedError, boundary, warn
from refcompiler.export import tracing
from refcompiler.ir import graphs
from refcompiler.ir.ops import aten
from refcompiler.ir.program import Program
from refcompiler.options.settings import Settings, calibration_loader
from refcompiler.support.registry import bound_dtype
from refcompiler.tuning import variant_search

_FOR_MODULES = (
    "share_weights",
    "autocast_tolerance",
    "dryrun",
    "cache_built_engines",
    "reuse_cached_engines",
)


@boundary("building the engine")
def convert_exported_program_to_serialized_trt_engine(
    exported_program: Any,
    inputs: Any = None,
    *,
    arg_inputs: Any = None,
    kwarg_inputs: Mapping[str, Any] | None = None,
    arg_input_binding_names: Any = None,
    kwarg_input_binding_names: Any = None,
    output_binding_names: Any = None,
    **options: Any,
) -> bytes:
    """The bytes of an engine file. The binding names are nested as the values that they name."""
    settings = Settings.from_options({**options, "require_full_compilation": True})
    if unused := [name for name in _FOR_MODULES if getattr(settings, name)]:
        warn(f"these have no effect on a plain engine: {', '.join(unused)}")
    examples = tracing.gather_examples(inputs, arg_inputs, kwarg_inputs)
    found = variant_search.capture(exported_program, examples, settings.device, most=1)
    found.warn_unless_whole("the engine, which checks only each size's bounds,")
    program = found.programs[0]
    names = _names(
        program, arg_input_binding_names, kwarg_input_binding_names, output_binding_names
    )
    data = batches.source(calibration_loader(options), program)
    try:
        lowered = pipeline.Compilation(program, dataclasses.replace(settings, dryrun=False), data)
        graph = _lower(lowered, names)
    except UnsupportedError as error:
        reason = str(error).removeprefix("require_full_compilation is set, but ")
        raise UnsupportedError(f"the model cannot be one plain engine: {reason}") from None
    on_gpu = program.device.type == "cuda"
    chosen = library.load(on_gpu)
    builder.warn_of_unavailable_options(chosen, settings)
    if not kernels.may_specialise(graph, chosen):
        warn(
            "set this engine's DynamicShapesKernelSpecializationStrategy to NONE when you run it: "
            "TensorRT-RTX's specialised kernels get some grouped convolutions wrong"
        )
    with torch.cuda.device(program.device if on_gpu else -1):
        bound = [name for name in names if name is not None]
        *narrower, ranges = program.signature.profiles or [program.signature.ranges]
        translation = translate(graph, ranges, chosen, lowered.settings, bound, narrower)
        return bytes(builder.build(translation))


def convert_method_to_trt_engine(
    module: Any, method_name: str = "forward", inputs: Any = None, **options: Any
) -> bytes:
    """Export one of a module's methods, and return the bytes of its engine file."""
    if (ir := options.pop("ir", "default")) not in ("default", "dynamo"):
        raise OptionError(f"a plain engine needs ir='default' or 'dynamo', not {ir!r}")
    if method_name != "forward":
        method = getattr(module, str(method_name), None)
        if not isinstance(module, nn.Module) or not callable(method):
            raise OptionError(f"{type(module).__name__} has no method {method_name!r} to export")
        module = _Method(module, method)
    return convert_exported_program_to_serialized_trt_engine(module, inputs, **options)


class _Method(nn.Module):
    def __init__(self, model: nn.Module, method: Any) -> None:
        super().__init__()
        self.model, self.forward, self.training = model, method, False


def _names(program: Program, args: Any, kwargs: Any, outputs: Any) -> list[str | None]:
    """A name for each flat input and then each output; None for one that gets no binding."""
    assert program.call is not None
    assert program.out_spec is not None
    names = [re.sub(r"\['?(.*?)'?\]", r"_\1", spec.name) for spec in program.signature.specs]
    usual = program.call.spec.unflatten(names)
    results = graphs.outputs(program.graph)
    try:
        names = list(program.call.flatten(args or usual[0], kwargs or usual[1]))
        if outputs is None:
            names += [f"output{index}" for index in range(len(results))]
        else:
            names += program.out_spec.flatten_up_to(outputs)
    except (InputError, TypeError, ValueError) as error:
        raise OptionError(f"the binding names are not nested as the values are: {error}") from None
    is_bound = [bool(spec.dtype or spec.sizes) for spec in program.signature.specs]
    is_bound += [result is not None for result in results]
    bound = [name for name, keep in zip(names, is_bound, strict=True) if keep]
    for name in bound:
        if not isinstance(name, str) or not re.fullmatch(r"[\w.:-]+", name):
            raise OptionError(f"a binding's name takes letters, digits and _.:- only, not {name!r}")
        if bound.count(name) > 1:
            raise OptionError(f"two bindings are named {name!r}; give their names as arguments")
    return [name if keep else None for name, keep in zip(names, is_bound, strict=True)]


def _lower(c: pipeline.Compilation, names: list[str | None]) -> Graph:
    """The whole lowered graph, with one placeholder or output for each binding."""
    output = c.graph.output_node()
    results = [x for x in graphs.outputs(c.graph) if x is not None]
    values = [*graphs.placeholders(c.graph), *graphs.outputs(c.graph)]
    for name, node in zip(names, values, strict=True):
        example = graphs.value(node)
        if name and not isinstance(example, torch.Tensor):
            raise UnsupportedError(f"{name!r} is a number, and a binding must be a tensor")
        if name and example.is_complex():
            raise UnsupportedError(f"{name!r} is complex, and a binding must be real")
        if name and bound_dtype(example) != example.dtype:
            warn(f"the engine's {name!r} is {bound_dtype(example)}, not {example.dtype}")
    # Copies leave the epilogue no output to make as a view of an input, or of another output.
    with c.graph.inserting_before(output):
        copies = [c.graph.call_function(aten.clone.default, (x,)) for x in results]
    for copy, result in zip(copies, results, strict=True):
        with c.program.fake_mode:
            graphs.inherit(copy, result).meta["val"] = graphs.value(result).clone()
    output.args = (tuple(copies),)
    if c.run(through=pipeline.functionalize).functional.updated:
        raise UnsupportedError("it writes to an input or a buffer")
    graph = graphs.duplicate(c.run(through=pipeline.partition).graph)
    for name, node in zip(names, graphs.placeholders(graph), strict=False):
        if name is None:
            graph.erase_node(node)
    return graph
