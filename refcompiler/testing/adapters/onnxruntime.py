"""ONNX Runtime's CPU provider, fed by `torch.onnx.export`. A failure may come from either."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from unittest import mock

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read on import

import onnxruntime
import onnxscript
import torch
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel
from torch._export import utils as export_utils
from torch.onnx._internal.exporter._errors import DispatchError
from torch.onnx._internal.exporter._registration import ONNXRegistry
from torch.utils._python_dispatch import _disable_current_modes

from refcompiler.contrib.functional_graph import compile_with
from refcompiler.errors import OptionError, first_line
from refcompiler.testing.adapters import DynamoBackend
from refcompiler.testing.outcomes import Refused, causes

# Cached, because every export would rebuild these op tables, which dominates a small graph's time.
_registry = staticmethod(functools.cache(ONNXRegistry.from_torchlib))
_composite_ops = functools.cache(export_utils._materialize_cpp_cia_ops)
_LEVELS = {
    level: getattr(onnxruntime.GraphOptimizationLevel, f"ORT_{name}")
    for level, name in enumerate(["DISABLE_ALL", "ENABLE_BASIC", "ENABLE_EXTENDED", "ENABLE_ALL"])
}


def backend(
    gm: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    return compile_with(functools.partial(_Session, **options or {}), gm, example_inputs)


class OnnxRuntime(DynamoBackend):
    devices = ("cpu",)
    # The CPU provider has next to no bfloat16 kernels.
    dtypes = (
        *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
        *(torch.float16, torch.float32, torch.float64),
    )
    reports_fallbacks = True  # a graph is exported whole, or refused

    def __init__(self) -> None:
        super().__init__("onnxruntime", backend)

    def configure(self, options: Mapping[str, Any]) -> None:
        for name, value in options.items():
            allowed = {"optimization_level": _LEVELS, "opset_version": range(18, 100)}.get(name)
            if allowed is None or type(value) is not int or value not in allowed:
                raise OptionError(
                    f"onnxruntime takes optimization_level (0 to 3) and opset_version (18 or "
                    f"more), not {name}={value!r}"
                )
        self.backend_options = options

    def versions(self, device: torch.device) -> dict[str, str]:
        return {"version": onnxruntime.__version__, "onnxscript": onnxscript.__version__}

    def script(self, door: str, options: Mapping[str, Any]) -> str:
        opset = self.backend_options.get("opset_version")
        return (
            'import os\n\nos.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")\n'
            "dynamic = dynamic_shapes(args)\n"
            f"return torch.onnx.export(model, args, dynamic_shapes=dynamic, opset_version={opset})"
        )


class _Session:
    """Exports on the first call, since `torch.export` cannot run while Dynamo is compiling."""

    def __init__(
        self,
        graph: torch.fx.GraphModule,
        optimization_level: int = 3,
        opset_version: int | None = None,
    ) -> None:
        self._graph, self._level, self._opset = graph, _LEVELS[optimization_level], opset_version
        self._program: Any = None

    def __call__(self, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        if self._program is None:
            try:
                # AOTAutograd runs the first call under a dispatch mode, which export must not see.
                with _disable_current_modes():
                    self._program = self._export(tensors)
            except Exception as error:
                for cause in causes(error):
                    if isinstance(cause, DispatchError | NoKernel | NotImplementedError):
                        raise Refused(first_line(cause)) from error
                raise
        return self._program(*tensors)

    def _export(self, tensors: tuple[torch.Tensor, ...]) -> Any:
        dynamic = [
            {
                dim: torch.export.Dim.AUTO
                for dim, size in enumerate(node.meta["val"].shape)
                if isinstance(size, torch.SymInt)
            }
            for node in self._graph.graph.find_nodes(op="placeholder")
        ]
        with (
            mock.patch.object(ONNXRegistry, "from_torchlib", _registry),
            mock.patch.object(export_utils, "_materialize_cpp_cia_ops", _composite_ops),
        ):
            program = torch.onnx.export(
                self._graph.eval(),
                tensors,
                dynamic_shapes=dynamic if any(dynamic) else None,
                opset_version=self._opset,
                dynamo=True,
                verbose=False,
            )
        assert program is not None
        program.initialize_inference_session(self._start)
        return program

    def _start(self, model: str | bytes) -> Any:
        settings = onnxruntime.SessionOptions()
        settings.graph_optimization_level = self._level
        settings.intra_op_num_threads = torch.get_num_threads()
        return onnxruntime.InferenceSession(model, settings, providers=["CPUExecutionProvider"])
