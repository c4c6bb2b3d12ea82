"""ExecuTorch's runtime, with the XNNPACK delegate and the kernels of its Python wheel."""

import importlib.metadata
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime
from torch.export import ExportedProgram

from refcompiler.errors import OptionError, first_line
from refcompiler.testing import requirements
from refcompiler.testing.adapters import ExportBackend
from refcompiler.testing.outcomes import Refused
from refcompiler.testing.progress import stage


class ExecuTorch(ExportBackend):
    name = "executorch"
    devices = ("cpu",)
    profiles = (requirements.SPECIAL_VALUES, requirements.DYNAMIC_SHAPES)
    reports_segments = True  # what XNNPACK leaves runs on ExecuTorch's kernels, not on PyTorch's

    def configure(self, options: Mapping[str, Any]) -> None:
        for name, value in options.items():
            if name != "xnnpack" or not isinstance(value, bool):
                raise OptionError(f"executorch takes xnnpack (true or false), not {name}={value!r}")
        self.backend_options = options

    def versions(self, device: torch.device) -> dict[str, str]:
        return {"version": importlib.metadata.version("executorch")}

    def compile_program(self, program: ExportedProgram) -> Callable[..., Sequence[torch.Tensor]]:
        delegates = [XnnpackPartitioner()] if self.backend_options.get("xnnpack", True) else None
        with stage("lower"):
            edge = to_edge_transform_and_lower(program, partitioner=delegates)
        buffer = edge.to_executorch().buffer
        with stage("load"):
            loaded = Runtime.get().load_program(buffer)
            loaded.load_method("forward")

        def run(*tensors: torch.Tensor) -> Sequence[torch.Tensor]:
            return loaded.load_method("forward").execute([x.contiguous() for x in tensors])

        return run
