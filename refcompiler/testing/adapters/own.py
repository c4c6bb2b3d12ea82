"""The adapter for refcompiler itself."""

import dataclasses
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch

import refcompiler
from refcompiler import pipeline
from refcompiler.conversion import library
from refcompiler.conversion.translate import translate
from refcompiler.export.exported import capture
from refcompiler.ir import graphs
from refcompiler.options.settings import LOADER, Settings
from refcompiler.runtime import assembly
from refcompiler.runtime.build_pool import SIMULATOR_WARNING
from refcompiler.testing.adapters import (
    EXPORT,
    TORCH_COMPILE,
    Adapter,
    Compiled,
    Placement,
    Request,
    marking_dynamic,
)
from refcompiler.testing.adapters.literals import literal
from refcompiler.testing.cases import Dynamic
from refcompiler.testing.outcomes import Refused
from refcompiler.torch_compat import pytree
from refcompiler.torch_compile.backend import graphs_run_by

_DEFAULTS = {"min_block_size": 1, "pass_through_build_failures": True}


class RefCompiler(Adapter):
    name = "refcompiler"
    doors = (EXPORT, TORCH_COMPILE)
    reports_segments = forced_fallback = autocast = True
    options = (
        *(field.name for field in dataclasses.fields(Settings)),
        LOADER,
        "use_python_runtime",
        "use_explicit_typing",
    )
    registered_name = distribution = "refcompiler"
    tf32 = True
    half_accumulation = True

    def configure(self, options: Mapping[str, Any]) -> None:
        Settings.from_options(options)  # to refuse a bad one before any case runs
        self.backend_options = options

    def executor(self, device: torch.device) -> str:
        return "tensorrt" if device.type == "cuda" else "simulator"

    def emulates(self, device: torch.device) -> bool:
        return device.type != "cuda"

    def versions(self, device: torch.device) -> dict[str, str]:
        return {
            "version": refcompiler.__version__,
            "tensorrt": library.load(device.type == "cuda").name,
        }

    def script(self, door: str, options: Mapping[str, Any]) -> str:
        keywords = literal({**_DEFAULTS, **self.backend_options, **options})
        ir = '"torch_compile", ' if door == TORCH_COMPILE else ""
        return f"import refcompiler\n\nreturn refcompiler.compile(model, {ir}**{keywords})"

    def compile(self, request: Request) -> Compiled:
        if request.training:
            raise Refused("refcompiler is for inference only")
        # The run's header and report already name the simulator as the executor.
        warnings.filterwarnings("ignore", SIMULATOR_WARNING)
        options = {**_DEFAULTS, **self.backend_options, **request.options}
        if request.door == TORCH_COMPILE:
            compiled = refcompiler.compile(request.module, "torch_compile", **options)
            return Compiled(marking_dynamic(compiled, request), lambda: _placement(compiled))
        leaves, spec = pytree.tree_flatten((request.args, request.kwargs))
        for index, ranged in request.dynamic_specs().items():
            shapes = {f"{point}_shape": ranged.shape_at(point) for point in Dynamic._fields}
            leaves[index] = refcompiler.Input(
                shapes, dtype=ranged.dtype, tensor_domain=ranged.within
            )
        args, kwargs = pytree.tree_unflatten(leaves, spec)
        compiled = refcompiler.compile(request.module, inputs=args, kwarg_inputs=kwargs, **options)
        return Compiled(compiled, lambda: _placement(compiled))

    def stages(self, exported: torch.export.ExportedProgram) -> Iterator[str]:
        """Compile up to the TensorRT networks, and yield each stage's name as it ends."""
        settings = Settings.from_options({**_DEFAULTS, **self.backend_options})
        program = capture(exported, None, settings.device)
        yield "capture"
        compilation = pipeline.Compilation(program, settings).run(through=pipeline.plan_precisions)
        yield "purifying"  # functionalization, under the name that saved runs have for it
        compilation.run(through=pipeline.partition)
        yield "lowering and partitioning"
        loaded = library.load(program.device.type == "cuda")
        for call in assembly.segment_calls(compilation.partitioned, compilation.summary):
            segment = call.meta[graphs.ATTRIBUTE].graph
            translate(segment, program.signature.ranges, loaded, compilation.settings)
        yield "conversion"


def _placement(compiled: Any) -> Placement:
    summaries = [graph.summary for graph in graphs_run_by(compiled) or []]
    return Placement(
        len(summaries),
        [ops for summary in summaries for ops in summary.segments.values()],
        {op: reason for summary in summaries for op, _, reason in summary.fallbacks},
    )
