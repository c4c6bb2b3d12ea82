"""Torch-TensorRT, through its export frontend."""

import contextlib
import inspect
import sys
import unittest
from collections.abc import Mapping
from typing import Any
from unittest import mock

import torch
import torch_tensorrt
from torch.fx import GraphModule
from torch_tensorrt.dynamo import _compiler

from refcompiler.errors import OptionError, first_line
from refcompiler.testing.adapters import EXPORT, Adapter, Compiled, Placement, Request
from refcompiler.testing.adapters.export_shapes import examples_of
from refcompiler.testing.adapters.literals import literal
from refcompiler.testing.adapters.pure_program import tensor_ops
from refcompiler.testing.cases import Dynamic
from refcompiler.testing.outcomes import Refused
from refcompiler.torch_compat import OpOverload, pytree

_DEFAULTS = {"min_block_size": 1, "pass_through_build_failures": True}
_KEYWORDS = inspect.signature(_compiler.compile).parameters


class TorchTensorRT(Adapter):
    name = "torch_tensorrt"
    doors = (EXPORT,)
    devices = ("cuda",)
    reports_segments = forced_fallback = True
    options = (
        *("optimization_level", "max_aux_streams", "workspace_size", "hardware_compatible"),
        *("require_full_compilation", "enable_experimental_decompositions"),
        # use_fp32_acc is not claimed, since Torch-TensorRT does not apply it to convolutions.
        "truncate_double",
    )
    tf32 = half_accumulation = True
    _cudagraphs = False

    def configure(self, options: Mapping[str, Any]) -> None:
        """Accepts `cudagraphs` and the keywords of `torch_tensorrt.dynamo.compile`."""
        if unknown := set(options).difference(["cudagraphs", *_KEYWORDS]):
            raise OptionError(f"Torch-TensorRT has no option {', '.join(sorted(unknown))}")
        self.backend_options = {name: options[name] for name in options if name != "cudagraphs"}
        self._cudagraphs = bool(options.get("cudagraphs"))

    def executor(self, device: torch.device) -> str:
        return "tensorrt"

    def versions(self, device: torch.device) -> dict[str, str]:
        return {
            "version": torch_tensorrt.__version__,
            "tensorrt": sys.modules["tensorrt"].__version__,
        }

    def script(self, door: str, options: Mapping[str, Any]) -> str:
        keywords = {**_DEFAULTS, **self.backend_options, **options}
        return (
            "import torch_tensorrt\n\n"
            f"torch_tensorrt.runtime.set_cudagraphs_mode({self._cudagraphs})\n"
            f"return torch_tensorrt.dynamo.compile(model, arg_inputs=args, **{literal(keywords)})"
        )

    def compile(self, request: Request) -> Compiled:
        options = {**_DEFAULTS, **self.backend_options, **request.options}
        if not all(map(_is_qualified_op, options.get("torch_executed_ops", ()))):
            raise unittest.SkipTest("torch_tensorrt does not claim ops named without an overload")
        torch_tensorrt.runtime.set_cudagraphs_mode(self._cudagraphs)
        program, (args, kwargs) = _export(request)
        segments: list[list[str]] = []
        convert = _compiler.convert_module

        def recording_convert(segment: GraphModule, *rest: Any, **settings: Any) -> Any:
            segments.append(list(tensor_ops(segment)))
            return convert(segment, *rest, **settings)

        with mock.patch.object(_compiler, "convert_module", recording_convert), _no_runtime_cache():
            compiled = _compiler.compile(program, arg_inputs=args, kwarg_inputs=kwargs, **options)
        left = [part for part in compiled.modules() if isinstance(part, GraphModule)]
        fallbacks = {op: "left to PyTorch" for part in left for op in tensor_ops(part)}
        # Export adds this op to write a mutation back, so it does not count as a fallback.
        fallbacks.pop("aten.copy_.default", None)
        return Compiled(compiled, lambda: Placement(1, segments, fallbacks))


def _export(request: Request) -> tuple[torch.export.ExportedProgram, Any]:
    """Returns the exported program, and its (args, kwargs) as Torch-TensorRT takes them."""
    nesting = pytree.tree_structure((request.args, request.kwargs))
    leaves, shapes = examples_of(request)
    described = [None if isinstance(leaf, str) else leaf for leaf in leaves]
    for index, spec in request.dynamic_specs().items():
        points = {f"{point}_shape": spec.shape_at(point) for point in Dynamic._fields}
        described[index] = torch_tensorrt.Input(**points, dtype=spec.dtype)
    args, kwargs = pytree.tree_unflatten(leaves, nesting)
    try:
        program = torch.export.export(request.module, args, kwargs, dynamic_shapes=shapes)
    except Exception as error:
        raise Refused(f"torch.export cannot capture it: {first_line(error)}") from error
    return program, pytree.tree_unflatten(described, nesting)


def _is_qualified_op(op: Any) -> bool:
    return isinstance(op, OpOverload) or str(op).startswith("torch.ops.")


def _no_runtime_cache() -> contextlib.AbstractContextManager[Any]:
    """Disable the runtime kernel cache: one file that every process would load and extend."""
    settings = getattr(torch_tensorrt.runtime, "_runtime_config", None)
    if settings is None:
        return contextlib.nullcontext()
    return mock.patch.object(settings, "RUNTIME_CACHE_PATH", None)
