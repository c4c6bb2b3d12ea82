"""TVM Relax on the CPU: its importer of exported programs, its default pipeline and its VM."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import tvm
from torch.export import ExportedProgram
from tvm import relax
from tvm.relax.frontend.torch import from_exported_program

from refcompiler.errors import first_line
from refcompiler.testing import requirements
from refcompiler.testing.adapters import ExportBackend
from refcompiler.testing.outcomes import Refused
from refcompiler.testing.progress import stage

# The importer has no exception class for what it lacks, but its messages say so in these words.
_DECLINES = re.compile(r"^Unsupported |not (yet )?supported")


class Tvm(ExportBackend):
    name = "tvm"
    devices = ("cpu",)
    profiles = (requirements.SPECIAL_VALUES, requirements.DYNAMIC_SHAPES)
    reports_segments = True  # a program is compiled whole, or refused

    def versions(self, device: torch.device) -> dict[str, str]:
        return {"version": tvm.__version__}

    def decompositions(self) -> Mapping[Any, Callable[..., Any]]:
        return torch.export.default_decompositions()  # as the importer would apply them

    def compile_program(self, program: ExportedProgram) -> Callable[..., Sequence[torch.Tensor]]:
        with stage("import"):
            try:
                module = from_exported_program(program, run_ep_decomposition=False)
            except NotImplementedError as error:
                raise Refused(first_line(error)) from error
            except (AssertionError, ValueError) as error:
                if _DECLINES.search(str(error)):
                    raise Refused(first_line(error)) from error
                raise
        main = relax.VirtualMachine(tvm.compile(module, target="llvm"), tvm.cpu())["main"]

        def run(*tensors: torch.Tensor) -> list[torch.Tensor]:
            # A result may be one of the program's constants, which the caller must not overwrite.
            return [torch.from_dlpack(x).clone() for x in main(*map(_copied_in, tensors))]

        return run


def _copied_in(tensor: torch.Tensor) -> Any:
    """TVM's kernels need its own alignment and strides, even for an empty tensor."""
    copy = tvm.runtime.empty(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))
    torch.from_dlpack(copy).copy_(tensor)
    return copy
