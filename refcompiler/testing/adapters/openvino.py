"""OpenVINO's `torch.compile` backend, patched to report its three kinds of silent fallback."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from unittest import mock

os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")  # read on import

import openvino
import torch
from openvino.frontend.pytorch.torchdynamo import backend, execute

from refcompiler.errors import OptionError, first_line
from refcompiler.testing.adapters import Compiled, DynamoBackend, Request
from refcompiler.testing.adapters.literals import literal
from refcompiler.torch_compat import OpOverload

_OPTIONS = ("aot_autograd", "cache_dir", "config", "device", "disabled_ops", "model_caching")
_DEFAULTS = {
    "testing": True,  # otherwise OpenVINO leaves a single-op partition to PyTorch
    # Otherwise OpenVINO computes float32 in bfloat16, on processors that support bfloat16.
    "config": {"EXECUTION_MODE_HINT": "ACCURACY"},
}


class OpenVino(DynamoBackend):
    devices = ("cpu",)
    dynamic_shapes = False  # it traces each graph again, at the example's sizes
    reports_fallbacks = True
    reuses_outputs = True

    def __init__(self) -> None:
        super().__init__("openvino", backend.openvino)

    def configure(self, options: Mapping[str, Any]) -> None:
        if unknown := set(options).difference(_OPTIONS):
            raise OptionError(f"openvino takes {', '.join(_OPTIONS)}; not {sorted(unknown)}")
        self.backend_options = options

    def versions(self, device: torch.device) -> dict[str, str]:
        return {"version": openvino.__version__.partition("-")[0]}

    def script(self, door: str, options: Mapping[str, Any]) -> str:
        given = literal({**_DEFAULTS, **self.backend_options})
        return (
            'import os\n\nos.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")\n'
            "import openvino.torch\n\n"
            f'return torch.compile(model, backend="openvino", options={given})'
        )

    def compile(self, request: Request) -> Compiled:
        execute.req_cache.clear()  # OpenVINO caches every graph that it has ever run
        execute.clear_caches()
        return super().compile(request)

    def compile_graph(
        self, gm: torch.fx.GraphModule, example_inputs: Sequence[Any], fallbacks: dict[str, str]
    ) -> Callable[..., Any]:
        def instead_of_inductor(graph: torch.fx.GraphModule, _: Any) -> Any:
            fallbacks["the graph"] = "OpenVINO could not trace it, and handed it to Inductor"
            return graph.forward

        def partitioned(graph: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
            for node in graph.graph.nodes:
                if isinstance(node.target, OpOverload):
                    fallbacks[str(node.target)] = "not in OpenVINO's list of ops"
            return run_graph(graph, *args, **kwargs)

        def partition(*args: Any, **kwargs: Any) -> Any:
            try:
                return run_partition(*args, **kwargs)
            except Exception as error:  # OpenVINO catches this and runs the partition in eager
                fallbacks["a partition"] = first_line(error)
                raise

        run_graph, run_partition = backend.execute, execute.openvino_execute
        options = {**_DEFAULTS, **self.backend_options}
        with mock.patch.object(backend, "compile_fx", instead_of_inductor):
            compiled = self._backend(gm, example_inputs, options=options)

        def run(*args: Any) -> Any:
            with (
                mock.patch.object(backend, "execute", partitioned),
                mock.patch.object(execute, "openvino_execute", partition),
            ):
                return compiled(*args)

        return run
