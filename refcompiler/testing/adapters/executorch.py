"""ExecuTorch's runtime, with the XNNPACK delegate and the kernels of its Python wheel."""

import importlib.metadata
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.exir.tensor import dim_order_from_stride
from executorch.runtime import Runtime
from torch.export import ExportedProgram

from refcompiler.errors import OptionError
from refcompiler.testing import requirements
from refcompiler.testing.adapters import ExportBackend
from refcompiler.testing.outcomes import Refused, causes
from refcompiler.testing.progress import stage

# An op outside Core ATen, dtypes that the Edge dialect excludes, no `out=` variant, or no kernel.
# A kernel that rejects its arguments while running gives only a code, so that stays an error.
_DECLINES = re.compile(
    "is not in Core ATen opset|Tensor inputs with mismatched dtypes|^Missing out variants"
    "|^Failed to load method .* 0x:14$"
)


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
        layouts = [_layout_of(example) for example in program.example_inputs[0]]
        delegates = [XnnpackPartitioner()] if self.backend_options.get("xnnpack", True) else None
        try:
            with stage("lower"):
                edge = to_edge_transform_and_lower(program, partitioner=delegates)
            buffer = edge.to_executorch().buffer
            with stage("load"):
                loaded = Runtime.get().load_program(buffer)
                loaded.load_method("forward")
        except Exception as error:
            for cause in causes(error):
                if _DECLINES.search(str(cause)):
                    raise Refused(str(cause).strip()) from error
            raise

        def run(*tensors: torch.Tensor) -> Sequence[torch.Tensor]:
            pairs = zip(tensors, layouts, strict=True)
            inputs = [x.clone(memory_format=layout) for x, layout in pairs]
            # The program owns the method's memory, so this closure holds the program.
            return loaded.load_method("forward").execute(inputs)

        return run


def _layout_of(example: torch.Tensor) -> torch.memory_format:
    """A program records each input's order of dimensions, and the runtime takes only two orders."""
    order = dim_order_from_stride(example.stride()) if 0 not in example.stride() else None
    if order == tuple(range(example.dim())):
        return torch.contiguous_format
    if order == (0, 2, 3, 1):
        return torch.channels_last
    raise Refused(f"an input is neither contiguous nor channels-last: strides {example.stride()}")
